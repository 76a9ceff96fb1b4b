"""Each of the plan's operations on ragged sizes, for any target to run against the reference.

@pytest.mark.parametrize("case", CASES, ids=str)
def test_kernel(target, case):
    check(target, case)
"""

# ruff: noqa: F401

from support.kernel_cases.attending import (
    ATTENTION,
    PACKED,
    attention,
    full_attention,
    packed_attention,
)
from support.kernel_cases.maker import BF16, F16, F32, QUANTIZED, ROUNDED
from support.kernel_cases.mixture import MIXTURE, experts, mix, softmax, top_k
from support.kernel_cases.products import LINEAR, LOW_RANK, NARROW_LOW_RANK, linear, low_rank
from support.kernel_cases.recurrent import FUSED_DELTA_RULE, RECURRENT, convolve, delta_rule
from support.kernel_cases.rowwise import (
    COLUMNS,
    ROWWISE,
    cumsum,
    elementwise,
    gather,
    norm_scale,
    normalize,
    rotate,
    select,
)
from support.kernel_cases.sampling import SAMPLE, sample

CASES = [*LINEAR, *ATTENTION, *PACKED, *ROWWISE, *COLUMNS, *RECURRENT, *MIXTURE, *SAMPLE]
CASES += LOW_RANK
