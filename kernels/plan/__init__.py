"""A plan: a flat list of operations over token-major float32 rows.

Every operation writes one buffer, `out`, that no other operation writes. Token ids, counts and
truth values are rows too: float32 holds them exactly below 2**24.

Each operation checks its shapes when it is built, so a target can trust them.
"""

from greenroom.kernels.plan.adapters import STRIP, Adapters, Factors, LowRank
from greenroom.kernels.plan.attention import (
    MAX_HEAD_SIZE,
    AppendKV,
    Attend,
    Cache,
    Rotate,
)
from greenroom.kernels.plan.groups import FULL, PAGE_TOKENS, RECURRENT, CacheGroup, pages_for
from greenroom.kernels.plan.operands import (
    WEIGHT_DTYPES,
    Buffer,
    Constant,
    Deferred,
    Norm,
    PlanError,
    Rows,
    Weight,
    format_of,
    require,
)
from greenroom.kernels.plan.products import ACTIVATIONS, Experts, Linear, Swiglu
from greenroom.kernels.plan.recurrent import Convolve, DeltaRule, Gates, Recurrent
from greenroom.kernels.plan.rowwise import (
    MAP_ARITY,
    CumSum,
    Gather,
    Map,
    Mix,
    Normalize,
    NormScale,
    Select,
    Softmax,
    TopK,
)
from greenroom.kernels.plan.sampling import Feed, Sample, Score, Take
from greenroom.kernels.plan.sections import Op, Ops, Plan, RowByRow, reads, redirect, with_weights

__all__ = [
    "ACTIVATIONS",
    "FULL",
    "MAP_ARITY",
    "MAX_HEAD_SIZE",
    "PAGE_TOKENS",
    "RECURRENT",
    "STRIP",
    "WEIGHT_DTYPES",
    "Adapters",
    "AppendKV",
    "Attend",
    "Buffer",
    "Cache",
    "CacheGroup",
    "Constant",
    "Convolve",
    "CumSum",
    "Deferred",
    "DeltaRule",
    "Experts",
    "Factors",
    "Feed",
    "Gates",
    "Gather",
    "Linear",
    "LowRank",
    "Map",
    "Mix",
    "Norm",
    "NormScale",
    "Normalize",
    "Op",
    "Ops",
    "Plan",
    "PlanError",
    "Recurrent",
    "Rotate",
    "RowByRow",
    "Rows",
    "Sample",
    "Score",
    "Select",
    "Softmax",
    "Swiglu",
    "Take",
    "TopK",
    "Weight",
    "format_of",
    "pages_for",
    "reads",
    "redirect",
    "require",
    "with_weights",
]
