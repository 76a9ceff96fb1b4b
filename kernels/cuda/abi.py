"""The structures of `csrc/`, field for field. CuPy passes a one-element array by value."""

from typing import Any

import numpy as np

from greenroom.kernels.arrays import Array

Pointer = np.uint64
Int = np.int32


class Struct:
    def __init__(self, **fields: Any) -> None:
        self.dtype = np.dtype(list(fields.items()), align=True)  # NumPy reads a Struct's `dtype`

    def __call__(self, **values: Any) -> Array:
        """Fields that are not given are zero, which for a pointer means absent."""
        value = np.zeros(1, self.dtype)
        for name, field in values.items():
            value[name] = field
        return value


Step = Struct(records=Pointer, record_bytes=Int, rows=Int, segments=Int, is_in_head=Int)
Table = Struct(data=Pointer, width=Int)
View = Struct(data=Pointer, stride=Int, width=Int)
Norm = Struct(
    weight=Pointer, bias=Pointer, epsilon=np.float32, size=Int, centered=Int, only_weighs=Int
)
Matrix = Struct(data=Pointer, line_bytes=Int, lines=Int, strips=Int)
Linear = Struct(
    x=View,
    out=View,
    bias=View,
    residual=View,
    norm=Norm,
    weights=Matrix,
    pairs=Int,
    gated=Int,
    activation=Int,
    **dict.fromkeys(("alpha", "beta", "limit"), np.float32),
)
LowRank = Struct(packed=Pointer, low=View, strips=Int)
Routing = Struct(choices=View, experts=Int, x_step=Int)
Members = Struct(choices=Pointer, starts=Pointer)
Narrowed = Struct(data=Pointer, scales=Pointer, line_bytes=Int)
DeltaRule = Struct(
    **dict.fromkeys(("q", "k", "v", "decay", "beta", "out_gate", "out"), View),
    **dict.fromkeys(("q_norm", "k_norm", "out_norm"), Norm),
    **dict.fromkeys(("gate_bias", "gate_scale", "states"), Pointer),
    scale=np.float32,
)
Cache = Struct(keys=Pointer, values=Pointer, tables=Table, heads=Int, length=Int)
Rotary = Struct(cos=View, sin=View, interleaved=Int)
Projections = Struct(q=View, k=View, v=View, q_norm=Norm, k_norm=Norm, rotary=Rotary)
Attention = Struct(
    out=View,
    scale=np.float32,
    softcap=np.float32,
    window=Int,
    sinks=Int,
    is_causal=Int,
    sink_scores=Pointer,
)
Sampling = Struct(
    **dict.fromkeys(("logits", "adjusted", "biases", "out"), View),
    **dict.fromkeys(("history", "masks"), Table),
    **dict.fromkeys(("banned", "summaries", "best_bids", "tickets"), Pointer),
)
