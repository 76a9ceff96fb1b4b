"""The structures of `csrc/`, field for field."""

from ctypes import Structure, c_float, c_int32, c_int64, c_void_p
from typing import Any

# number_format
FORMATS = (
    "float32",
    "float16",
    "bfloat16",
    "bfloat16 dot",
    "int16",
    "int8",
    "int4",
    "int8 short",
    "int4 short",
    "int8 amx",
    "int4 amx",
)


def _struct(name: str, /, **fields: Any) -> type[Structure]:
    return type(name, (Structure,), {"_fields_": list(fields.items())})


View = _struct("rows_view", data=c_void_p, stride=c_int64, width=c_int32)
Norm = _struct(
    "row_norm",
    weight=c_void_p,
    bias=c_void_p,
    epsilon=c_float,
    **dict.fromkeys(("size", "centered", "only_weighs"), c_int32),
)
Instruction = _struct("instruction", kernel=c_void_p, args=c_void_p, is_in_head=c_int32)
Table = _struct("int_table", data=c_void_p, width=c_int64)
Cache = _struct(
    "kv_cache",
    keys=c_void_p,
    values=c_void_p,
    tables=Table,
    pages=c_int32,
    heads=c_int32,
    head_size=c_int32,
    format=c_int32,
    length=c_int32,
)
Adapters = _struct("low_rank", packed=c_void_p, low=View, strips=c_int32, format=c_int32)

Linear = _struct(
    "linear_args",
    x=View,
    out=View,
    residual=View,
    norm=Norm,
    panels=c_void_p,
    bias=c_void_p,
    staged=c_void_p,
    format=c_int32,
    gated=c_int32,
    activation=c_int32,
    adapters=Adapters,
)
LowRank = _struct("low_rank_args", x=View, adapters=Adapters)
AppendKV = _struct(
    "append_args",
    **dict.fromkeys(("q", "k", "v", "cos", "sin", "out"), View),
    cache=Cache,
    q_norm=Norm,
    k_norm=Norm,
    interleaved=c_int32,
)
Attend = _struct(
    "attend_args",
    q=View,
    out=View,
    cache=Cache,
    scale=c_float,
    window=c_int32,
    sinks=c_int32,
    is_causal=c_int32,
    softcap=c_float,
    sink_scores=c_void_p,
    parts=c_void_p,
    parts_bytes=c_int64,
)
Normalize = _struct("normalize_args", x=View, out=View, norm=Norm, residual=View)
Map = _struct("map_args", a=View, b=View, c=View, out=View, function=c_int32)
Gather = _struct(
    "gather_args",
    index=View,
    out=View,
    table=c_void_p,
    scales=c_void_p,
    zeros=c_void_p,
    entry_stride=c_int64,
    column_stride=c_int64,
    entries=c_int32,
    format=c_int32,
)
CumSum = _struct("cumsum_args", x=View, out=View)
Feed = _struct("feed_args", out=View, history=Table)
Sample = _struct(
    "sample_args",
    logits=View,
    out=View,
    history=Table,
    masks=Table,
    **dict.fromkeys(("biases", "adjusted", "banned"), c_void_p),
    banned_count=c_int32,
)
Score = _struct("score_args", logits=View, drawn=View, out=View, adjusted=c_void_p)
Rotate = _struct(
    "rotate_args",
    x=View,
    cos=View,
    sin=View,
    out=View,
    norm=Norm,
    head_size=c_int32,
    interleaved=c_int32,
)
Select = _struct("select_args", x=View, out=View, columns=c_void_p)
Unary = _struct("unary_args", x=View, out=View)
Mix = _struct("mix_args", parts=View, weights=View, residual=View, out=View, sums=c_int32)
Convolve = _struct(
    "convolve_args",
    x=View,
    out=View,
    weight=c_void_p,
    bias=c_void_p,
    state=c_void_p,
    taps=c_int32,
    silu=c_int32,
)
DeltaRule = _struct(
    "delta_args",
    **dict.fromkeys(("q", "k", "v", "decay", "beta", "out_gate", "out"), View),
    **dict.fromkeys(("q_norm", "k_norm", "out_norm"), Norm),
    **dict.fromkeys(("gate_bias", "gate_scale", "state"), c_void_p),
    key_size=c_int32,
    scale=c_float,
)
Experts = _struct(
    "experts_args",
    **dict.fromkeys(("x", "choices", "out"), View),
    panels=c_void_p,
    expert_bytes=c_int64,
    **dict.fromkeys(("staged", "tally", "groups", "first_group", "cursors"), c_void_p),
    **dict.fromkeys(("experts", "depth", "format", "gated", "activation"), c_int32),
    bias=c_void_p,
    **dict.fromkeys(("alpha", "beta", "limit"), c_float),
)
Matrix = _struct(
    "matrix_view",
    data=c_void_p,
    **dict.fromkeys(("depth_stride", "column_stride"), c_int64),
    **dict.fromkeys(("depth", "columns", "format"), c_int32),
)
Fit = _struct(
    "fit_args",
    matrix=Matrix,
    bits=c_int32,
    ranges=c_void_p,
    range_count=c_int32,
    **dict.fromkeys(("gains", "importance", "codes", "scales", "zeros"), c_void_p),
)
Ceiling = _struct(
    "ceiling_args",
    data=c_void_p,
    amount=c_int64,
    streams=c_int32,
    instruction=c_int32,
    results=c_void_p,
)
