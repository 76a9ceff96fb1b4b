"""The rule for each ONNX operator on per-token tensors."""

from functools import partial

from greenroom.pipeline.backends.native.folding import MOVES
from greenroom.pipeline.backends.native.rules import (
    arithmetic,
    attention,
    experts,
    norms,
    quantized,
    recurrent,
    rotary,
    views,
)
from greenroom.pipeline.backends.native.rules.node import Rule

# These have a function of the same name in plan.MAP_ARITY.
_MAPS = ("Add", "Sub", "Mul", "Div", "Max", "Min", "Equal", "Where", "Sigmoid", "Tanh", "Softplus")

_STANDARD: dict[str, Rule] = {
    **dict.fromkeys(MOVES, views.move),
    **{name: partial(arithmetic.elementwise, name.lower()) for name in _MAPS},
    "Identity": lambda _, x: [x],
    "Shape": views.shape_of,
    "Slice": views.slice_of,
    "Cast": arithmetic.cast,
    "CastLike": arithmetic.cast_like,
    "Clip": arithmetic.clip,
    "CumSum": arithmetic.cumsum,
    "Gather": arithmetic.gather,
    "Gelu": arithmetic.gelu,
    "MatMul": arithmetic.matmul,
    "Relu": lambda node, x: arithmetic.clip(node, x, arithmetic.number(0)),
    "Swish": partial(arithmetic.swish, 1),
    "LayerNormalization": partial(norms.norm, True),
    "RMSNormalization": partial(norms.norm, False),
    "SimplifiedLayerNormalization": partial(norms.norm, False),
    "LpNormalization": norms.lp_norm,
    "Pow": norms.square,
    "ReduceMean": norms.mean,
    "ReduceSumSquare": norms.sum_of_squares,
    "Attention": attention.standard,
    "RotaryEmbedding": rotary.standard,
    "ReduceSum": experts.reduce_sum,
    "Softmax": experts.softmax,
    "TopK": experts.top_k,
}

_MICROSOFT: dict[str, Rule] = {
    **dict.fromkeys(("Gelu", "BiasGelu", "FastGelu"), arithmetic.gelu),
    "QuickGelu": partial(arithmetic.swish, 1.702),
    "MatMulNBits": quantized.matmul,
    "GatherBlockQuantized": quantized.gather,
    "SkipLayerNormalization": partial(norms.skip_norm, True),
    "SkipSimplifiedLayerNormalization": partial(norms.skip_norm, False),
    "GatedRMSNorm": norms.gated_norm,
    "Attention": attention.projecting,
    "GroupQueryAttention": attention.group_query,
    "MultiHeadAttention": attention.multi_head,
    "RotaryEmbedding": rotary.microsoft,
    "MRotaryEmbedding": rotary.multi_axis,
    "CausalConvWithState": recurrent.convolution,
    "LinearAttention": recurrent.linear_attention,
    "LinearAttentionGate": recurrent.gates,
    "GatedAdd": experts.gated_add,
    "MoE": experts.mixture,
    "QMoE": experts.quantized_mixture,
}

RULES = _STANDARD | {f"com.microsoft.{name}": rule for name, rule in _MICROSOFT.items()}
