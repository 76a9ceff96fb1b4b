"""A conformer's layers, as in the Universal Speech Model: feed-forward, local attention with
relative positions, a causal convolution, and feed-forward again.

Attention is published in blocks of queries, with a term for each distance. Here it is the ordinary
operator, with a range of keys for each frame, and that term comes from rotating some extra columns.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from greenroom.kernels.arrays import Array
from greenroom.pipeline.convert.blocks.ffn import silu
from greenroom.pipeline.convert.blocks.towers.distances import ByDistance
from greenroom.pipeline.convert.blocks.towers.integers import Integers
from greenroom.pipeline.convert.blocks.towers.tower import key_mask
from greenroom.pipeline.convert.writer import GraphWriter

_EPSILON = 1e-6  # of the norms that no config reaches
_LONGEST_PERIOD = 10_000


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
    product: Callable[..., str]  # such as `GraphWriter.linear`
    width: int
    heads: int
    distances: range  # how far behind a frame each of its keys is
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
        self._by_distance = ByDistance(conformer.distances)
        real = Integers(graph, graph.op("Cast", is_real, to=TensorProto.INT64))
        frames = (real * 0 + 1).op("CumSum", 1, exclusive=1)
        last = (frames - conformer.distances[0]).op("Min", real.op("ReduceSum", [1]) - 1)
        self._mask = key_mask(graph, (frames - conformer.distances[-1]).name, last.name)
        self._waves = self._by_distance.write_waves(frames)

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
        names, heads, extra = conformer.names, conformer.heads, self._by_distance.columns
        module, size = f"{layer}.{names.attention}", width // heads

        def widened(array: Array) -> Array:
            """On the last axis, with zeros before each head."""
            padded = np.pad(array.reshape(-1, size), [(0, 0), (extra, 0)])
            return padded.reshape(*array.shape[:-1], -1)

        def constant(name: str, head: Array) -> str:
            return graph.constant(name, np.tile(head, heads).astype(np.float32))

        q, k, v = (
            conformer.product(graph, x, f"{module}.{n}_proj", width, width, edit_outputs=widened)
            for n in "qkv"
        )
        read = graph.package.checkpoint.tensor
        gains = np.logaddexp(read(f"{module}.per_dim_scale", (size,)).astype(float), 0)
        projection = read(f"{layer}.{names.position_projection}.weight", (width, width))
        places = conformer.signals @ projection.astype(np.float32).T
        # [heads, extra, size]: what each head's extra columns are, in terms of its query.
        terms = self._by_distance.terms(places.reshape(-1, heads, size) * gains).swapaxes(0, 1)
        # One product serves all heads. Its last column is zeros, for all that is not extra.
        blocks = np.einsum("hes,hg->hegs", widened(terms), np.eye(heads)).reshape(heads * extra, -1)
        blocks = np.pad(blocks, [(0, 1), (0, 0)]).T.astype(np.float32)
        extras = graph.op("MatMul", q, graph.constant(f"{module} by distance", blocks))
        own = np.arange(heads * extra).reshape(heads, extra)
        spread = np.pad(own, [(0, 0), (0, size)], constant_values=own.size).ravel()

        q = graph.op("Mul", q, constant(f"{module} gains", widened(gains)))
        q = graph.op("Add", q, graph.columns(extras, spread))
        k = graph.op("Mul", k, constant("key gains", widened(np.full(size, conformer.key_scale))))
        k = graph.op("Add", k, constant("key extras", np.pad(self._by_distance.key, (0, size))))
        q, k = (
            graph.op(
                "RotaryEmbedding", y, *self._waves, num_heads=heads, rotary_embedding_dim=extra
            )
            for y in (q, k)
        )
        y = graph.op(
            "Attention",
            *(q, k, v, self._mask),
            q_num_heads=heads,
            kv_num_heads=heads,
            scale=size**-0.5 / math.log(2),
            softcap=float(conformer.logit_cap),
        )
        output = f"{layer}.{names.attention_output}"
        return conformer.product(graph, y, output, width, width, edit_inputs=widened)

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
