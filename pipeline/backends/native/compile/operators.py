"""The rule for each ONNX operator on per-token tensors."""

from functools import partial

from greenroom.pipeline.backends.native.compile.folding import MOVES
from greenroom.pipeline.backends.native.compile.rules import (
    arithmetic,
    attention,
    experts,
    norms,
    quantized,
    recurrent,
    rotary,
    scaled,
    views,
)
from greenroom.pipeline.backends.native.compile.rules.node import Rule

# These have a function of the same name in plan.MAP_ARITY.
_MAPS = (
    *("Add", "Sub", "Mul", "Div", "Max", "Min", "Equal", "Where"),
    *("Sigmoid", "Tanh", "Softplus", "Cos", "Sin", "Floor", "Log"),
)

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
    "DequantizeLinear": scaled.dequantize,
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
    "Conv": recurrent.stateless_convolution,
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
RULES["greenroom.GeluExperts"] = experts.gelu_mixture

# The fused operators gain attributes from release to release, and a new one may change the result.
# These are the ones that the rules have been written for; a node with any other is declined.
_FUSED = {
    "Attention": """is_causal q_num_heads kv_num_heads scale softcap softmax_precision
        qk_matmul_output_mode left_window_size right_window_size num_heads unidirectional do_rotary
        rotary_embedding_dim qkv_hidden_sizes mask_filter_value past_present_share_buffer""",
    "MultiHeadAttention": "num_heads scale unidirectional mask_filter_value",
    "GroupQueryAttention": """num_heads kv_num_heads scale softcap causal smooth_softmax qk_output
        local_window_size sliding_window_cache do_rotary rotary_interleaved qk_norm_epsilon
        q_norm_epsilon k_norm_epsilon k_quant_type v_quant_type kv_cache_bit_width""",
    "RotaryEmbedding MRotaryEmbedding": """interleaved num_heads rotary_embedding_dim scale
        is_packed_batching mrope_layout mrope_section""",
    "MatMulNBits": "K N bits block_size accuracy_level weight_prepacked",
    "LinearAttention": "q_num_heads kv_num_heads scale update_rule chunk_size state_window",
    "CausalConvWithState": """activation ndim dilation channels_last state_channels_last
        state_length input_channels input_channel_offset state_window state_update_capacity""",
    "MoE QMoE": """k activation_type activation_alpha activation_beta normalize_routing_weights
        use_sparse_mixer swiglu_fusion swiglu_limit swiglu_limit_after_activation quant_type
        block_size accuracy_level weights_prepacked expert_weight_bits fc1_expert_weight_bits
        fc2_expert_weight_bits fc3_expert_weight_bits""",
}
KNOWN_ATTRIBUTES = {op: set(names.split()) for ops, names in _FUSED.items() for op in ops.split()}
