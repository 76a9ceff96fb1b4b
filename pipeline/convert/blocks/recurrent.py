"""Mixers that carry a state of fixed size from token to token, in place of KV."""

from dataclasses import dataclass

import numpy as np

from greenroom.pipeline.convert.blocks.decoder import Decoder
from greenroom.pipeline.convert.blocks.heads import Heads
from greenroom.pipeline.convert.blocks.norms import Norm
from greenroom.pipeline.convert.blocks.products import Product, fused
from greenroom.pipeline.convert.blocks.stack import Stack

_L2_EPSILON = 1e-6


@dataclass(frozen=True)
class DeltaRule:
    """A gated delta net: a convolution, linear attention, and a gated norm of each head."""

    name: str
    keys: Heads
    values: Heads
    taps: int
    epsilon: float

    def write(self, stack: Stack, x: str) -> str:
        assert isinstance(stack, Decoder)
        graph, own, keys, values = stack.graph, f"{stack.layer}.{self.name}", self.keys, self.values
        widths = [keys.width, keys.width, values.width]
        outputs = {"qkv": sum(widths), "z": values.width, "a": values.count, "b": values.count}
        qkv, gate, a, b = (
            Product(f"{self.name}.in_proj_{part}").write(stack, x, stack.width, width)
            for part, width in outputs.items()
        )
        qkv = _convolve(stack, qkv, f"{own}.conv1d", sum(widths), self.taps, activation="silu")
        q, k, v = parts = [f"{own}.{part}" for part in "qkv"]
        graph.op("Split", qkv, graph.ints(widths), outputs=parts, axis=-1)
        unit = Norm(None, _L2_EPSILON / keys.size, gain=keys.size**-0.5)
        q, k = (unit.write_heads(graph, y, own, keys) for y in (q, k))

        bias = graph.weight(f"{own}.dt_bias", (values.count,))
        rate = graph.stored(f"{own}.A_log", (values.count,), lambda log: -np.exp(log, dtype="f4"))
        gates = [f"{own}.decay", f"{own}.beta"]
        graph.op("com.microsoft.LinearAttentionGate", a, bias, rate, b, outputs=gates)
        past, present = stack.state("recurrent", (values.count, keys.size, values.size))
        y = graph.op(
            "com.microsoft.LinearAttention",
            *(q, k, v, past, *gates),
            outputs=["", present],
            q_num_heads=keys.count,
            kv_num_heads=values.count,
            update_rule="gated_delta",
            scale=keys.size**-0.5,
        )
        weight = graph.weight(f"{own}.norm.weight", (values.size,))
        y = graph.op("com.microsoft.GatedRMSNorm", y, weight, gate, epsilon=self.epsilon)
        return Product(f"{self.name}.out_proj").write(stack, y, values.width, stack.width)


@dataclass(frozen=True)
class ShortConvolution:
    """A convolution of a few taps, with a gate before it and one after."""

    name: str
    taps: int
    has_bias: bool

    def write(self, stack: Stack, x: str) -> str:
        assert isinstance(stack, Decoder)
        graph, width, own = stack.graph, stack.width, f"{stack.layer}.{self.name}"
        parts = fused(f"{self.name}.in_proj", [width] * 3, has_bias=self.has_bias)
        before, after, y = (part.write(stack, x, width, width) for part in parts)
        y = graph.op("Mul", before, y)
        y = _convolve(stack, y, f"{own}.conv", width, self.taps, has_bias=self.has_bias)
        out = Product(f"{self.name}.out_proj", self.has_bias)
        return out.write(stack, graph.op("Mul", after, y), width, width)


def _convolve(
    decoder: Decoder,
    x: str,
    layer: str,
    channels: int,
    taps: int,
    *,
    has_bias: bool = False,
    activation: str = "none",
) -> str:
    graph = decoder.graph
    weight = graph.weight(f"{layer}.weight", (channels, 1, taps))
    bias = graph.weight(f"{layer}.bias", (channels,)) if has_bias else ""
    past, present = decoder.state("conv", (channels, taps - 1))
    y = graph.op(
        "com.microsoft.CausalConvWithState",
        *(graph.op("Transpose", x, perm=[0, 2, 1]), weight, bias, past),
        outputs=["", present],
        ndim=1,
        activation=activation,
    )
    return graph.op("Transpose", y, perm=[0, 2, 1])
