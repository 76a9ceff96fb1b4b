"""A conformer's layers, as in the Universal Speech Model: feed-forward, local attention with
relative positions, a causal convolution, and feed-forward again.

Attention is published in blocks of queries. Here each frame gathers the few that it sees instead,
which gives the same numbers for any length.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from greenroom.kernels.arrays import Array
from greenroom.pipeline.convert.blocks.ffn import silu
from greenroom.pipeline.convert.writer import GraphWriter

_EPSILON = 1e-6  # of the norms that no config reaches
_LONGEST_PERIOD = 10_000
_HIDDEN = -1e30


@dataclass(frozen=True)
class ConformerNames:
    """Within a layer."""

    feed_forwards: tuple[str, str]
    attention: str  # holds q_proj, k_proj, v_proj and per_dim_scale
    attention_norms: tuple[str, str]
    attention_output: str
    position_projection: str
    last_norm: str


@dataclass(frozen=True)
class Conformer:
    names: ConformerNames
    product: Callable[[GraphWriter, str, str, int, int], str]  # such as `GraphWriter.linear`
    width: int
    heads: int
    distances: Sequence[int]  # how far behind a frame each of its keys is
    signals: Array  # [distances, width]: how attention is told each distance
    logit_cap: float
    kernel_size: int
    convolution_epsilon: float
    residual_weight: float
    largest_value: float
    key_scale: float = 1


def timing_signals(positions: Iterable[int], width: int) -> Array:
    """float32 [positions, width]: sines, then cosines."""
    decay = np.float32(-math.log(_LONGEST_PERIOD) / max(width // 2 - 1, 1))
    rates = np.exp(np.arange(width // 2, dtype=np.float32) * decay)
    angles = np.outer(np.fromiter(positions, np.float32), rates)
    return np.hstack([np.sin(angles), np.cos(angles)])


class ConformerWriter:
    """Layers work on [items, frames, width]. `is_real` is [items, frames], with padding last."""

    def __init__(self, graph: GraphWriter, conformer: Conformer, is_real: str) -> None:
        self._graph, self._conformer = graph, conformer
        self._head_size = conformer.width // conformer.heads
        count = graph.op("Gather", graph.op("Shape", is_real), graph.ints(1))
        frames = graph.op("Range", graph.ints(0), count, graph.ints(1))
        frames = graph.op("Unsqueeze", frames, graph.ints([1]))
        wanted = graph.op("Sub", frames, graph.ints(list(conformer.distances)))
        last = graph.op("Sub", count, graph.ints(1))
        self._neighbours = graph.op("Min", graph.op("Max", wanted, graph.ints(0)), last)
        exists = graph.op("Equal", wanted, self._neighbours)
        is_seen = graph.op("And", exists, graph.op("Gather", is_real, self._neighbours, axis=1))
        self._is_seen = graph.op("Unsqueeze", is_seen, graph.ints([1, 3]))

    def layer(self, x: str, layer: str) -> str:
        graph, names = self._graph, self._conformer.names
        graph.scope = layer
        first, second = (f"{layer}.{name}" for name in names.feed_forwards)
        before, after = (f"{layer}.{name}" for name in names.attention_norms)
        x = self._feed_forward(x, first)
        x = graph.op("Add", x, self._norm(self._attention(self._norm(x, before), layer), after))
        x = self._feed_forward(self._convolution(x, f"{layer}.lconv1d"), second)
        return self._norm(x, f"{layer}.{names.last_norm}")

    def _feed_forward(self, x: str, module: str) -> str:
        graph, conformer, width = self._graph, self._conformer, self._conformer.width
        y = self._norm(x, f"{module}.pre_layer_norm")
        y = silu(graph, conformer.product(graph, y, f"{module}.ffw_layer_1", width, 4 * width))
        y = conformer.product(graph, y, f"{module}.ffw_layer_2", 4 * width, width)
        y = self._norm(y, f"{module}.post_layer_norm")
        return graph.op("Add", x, graph.op("Mul", y, graph.number(conformer.residual_weight)))

    def _attention(self, x: str, layer: str) -> str:
        graph, conformer, width = self._graph, self._conformer, self._conformer.width
        names, size = conformer.names, self._head_size
        module = f"{layer}.{names.attention}"

        def by_heads(y: str) -> str:
            y = graph.op("Reshape", y, graph.ints([0, 0, conformer.heads, size]))
            return graph.op("Transpose", y, perm=[0, 2, 1, 3])

        def scale(learned: Array) -> Array:
            softplus: Array = np.logaddexp(learned.astype(np.float32), 0)
            return softplus / np.float32(math.sqrt(size) * math.log(2) * conformer.logit_cap)

        q, k, v = (conformer.product(graph, x, f"{module}.{n}_proj", width, width) for n in "qkv")
        q = graph.op("Mul", by_heads(q), graph.stored(f"{module}.per_dim_scale", (size,), scale))
        k = graph.op("Mul", k, graph.number(conformer.key_scale))
        # [items, heads, frames, distances, size]
        k, v = (graph.op("Gather", by_heads(y), self._neighbours, axis=2) for y in (k, v))
        signals = graph.constant("timing signals", conformer.signals[np.newaxis])
        places = graph.linear(signals, f"{layer}.{names.position_projection}", width, width)
        places = graph.op("Transpose", by_heads(places), perm=[0, 1, 3, 2])

        by_place = graph.op("Unsqueeze", graph.op("MatMul", q, places), graph.ints([3]))
        by_content = graph.op("MatMul", k, graph.op("Unsqueeze", q, graph.ints([4])))
        by_content = graph.op("Reshape", by_content, graph.ints([0, 0, 0, 1, -1]))
        scores = graph.op("Tanh", graph.op("Add", by_content, by_place))
        scores = graph.op("Mul", scores, graph.number(conformer.logit_cap))
        scores = graph.op("Where", self._is_seen, scores, graph.number(_HIDDEN))
        y = graph.op("MatMul", graph.op("Softmax", scores), v)
        y = graph.op("Transpose", y, perm=[0, 2, 1, 3, 4])
        y = graph.op("Reshape", y, graph.ints([0, 0, width]))
        return conformer.product(graph, y, f"{layer}.{names.attention_output}", width, width)

    def _convolution(self, x: str, module: str) -> str:
        graph, conformer, width = self._graph, self._conformer, self._conformer.width
        taps, epsilon = conformer.kernel_size, conformer.convolution_epsilon
        y = self._norm(x, f"{module}.pre_layer_norm", epsilon, clip=False)
        y = conformer.product(graph, y, f"{module}.linear_start", width, 2 * width)
        gate = f"{module}/gate"
        y = graph.op("Split", y, outputs=["", gate], axis=-1, num_outputs=2)
        y = graph.op("Transpose", graph.op("Mul", y, graph.op("Sigmoid", gate)), perm=[0, 2, 1])
        kernel = graph.weight(f"{module}.depthwise_conv1d.weight", (width, 1, taps))
        y = graph.op("Conv", y, kernel, group=width, pads=[taps - 1, 0])
        y = self._norm(graph.op("Transpose", y, perm=[0, 2, 1]), f"{module}.conv_norm", epsilon)
        y = conformer.product(graph, silu(graph, y), f"{module}.linear_end", width, width)
        return graph.op("Add", x, y)

    def _norm(self, x: str, module: str, epsilon: float = _EPSILON, *, clip: bool = True) -> str:
        graph, bound = self._graph, self._conformer.largest_value
        if clip:
            x = graph.op("Clip", x, graph.number(-bound), graph.number(bound))
        weight = graph.weight(f"{module}.weight", (self._conformer.width,))
        return graph.op("RMSNormalization", x, weight, epsilon=epsilon)
