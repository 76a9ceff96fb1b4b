"""Alternating updates (AltUp): a token is several streams, and a layer computes on one of them.

Streams are [batch, tokens, streams, width]. Every mixing of them is a MatMul within the token,
which `native` runs as one operation, together with the sum after it.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from greenroom.kernels.arrays import Array
from greenroom.pipeline.convert.blocks.decoder import Decoder
from greenroom.pipeline.convert.blocks.models.language import EMBEDS, LanguageModel, prefix_in
from greenroom.pipeline.convert.blocks.norms import Norm
from greenroom.pipeline.convert.blocks.products import Product
from greenroom.pipeline.convert.blocks.stack import Block, Layer, Stack
from greenroom.pipeline.convert.writer import GraphWriter

_LEAST_MAGNITUDE = 1e-5**0.5


@dataclass(frozen=True, kw_only=True)
class AltUpLayer(Layer):
    """It predicts all streams, computes the active one, and corrects all by what it got wrong.

    Beside its mixer runs a branch of low rank (LAuReL).
    """

    streams: int
    active: int
    laurel_rank: int
    epsilon: float
    per_layer: Block
    scales_correction: bool

    def write(self, stack: Stack, x: str) -> str:
        graph, op, count = stack.graph, stack.graph.op, self.streams
        shares = self._coefficients(stack, _stream(graph, x, self.active), "prediction", count**2)
        shares = op("Reshape", shares, graph.ints([0, 0, count, count]))
        predicted = op("Add", x, op("MatMul", shares, x))
        guess = _stream(graph, predicted, self.active)
        actual = self.feed_forward(stack, self.mix(stack, guess))
        shares = self._coefficients(stack, actual, "correction", count)
        shares = op("Add", shares, _constant(graph, np.ones(count)))
        shares = op("Unsqueeze", shares, graph.ints([3]))
        corrected = op("Add", predicted, _spread(graph, op("Sub", actual, guess), shares))

        y = _stream(graph, corrected, self.active)
        if self.scales_correction:
            scale = graph.weight(f"{stack.layer}.altup.correct_output_scale", (stack.width,))
            y = op("Mul", y, scale)
        but_first = _constant(graph, np.arange(count)[:, np.newaxis] > 0)
        return op("Add", corrected, _spread(graph, self.per_layer.write(stack, y), but_first))

    def mix(self, stack: Stack, x: str) -> str:
        graph, sizes = stack.graph, (stack.width, self.laurel_rank)
        normed = stack.norm(x, self.norms.mixer)
        mixed = self.mixer.write(stack, normed)
        low = Product("laurel.linear_left").write(stack, normed, *sizes)
        low = Product("laurel.linear_right").write(stack, low, *sizes[::-1])
        laurel = stack.norm(low, Norm("laurel.post_laurel_norm", self.epsilon))
        mixed = stack.norm(mixed, self.norms.after_mixer) if self.norms.after_mixer else mixed
        for term in (normed, mixed, laurel):
            x = graph.op("Add", x, term)
        return graph.op("Mul", x, graph.number(0.5**0.5))

    def _coefficients(self, stack: Stack, x: str, kind: str, count: int) -> str:
        x = stack.norm(x, Norm("altup.router_norm", self.epsilon, gain=1 / stack.width))
        x = Product("altup.modality_router").write(stack, x, stack.width, self.streams)
        x = stack.graph.op("Tanh", x)
        return Product(f"altup.{kind}_coefs").write(stack, x, self.streams, count)


@dataclass(frozen=True, kw_only=True)
class AltUpModel(LanguageModel):
    """The embedding is the first stream, and is projected to the others. All end in an average."""

    streams: int

    def write_layers(self, decoder: Decoder, routed: Mapping[str, str]) -> str:
        graph, op, first = decoder.graph, decoder.graph.op, routed[EMBEDS]
        others = self._projected(graph, "altup_projections", [first] * self.streams)
        places = (_constant(graph, place[:, np.newaxis]) for place in np.eye(self.streams))
        x = _spread(graph, first, next(places))
        for other, place in zip(others, places, strict=True):
            x = op("Add", x, _spread(graph, other, place))

        x = super().write_layers(decoder, {EMBEDS: x})
        total, *_ = streams = [_stream(graph, x, number) for number in range(self.streams)]
        for other in self._projected(graph, "altup_unembed_projections", streams):
            total = op("Add", total, other)
        return op("Div", total, graph.number(self.streams))

    def _projected(self, graph: GraphWriter, name: str, streams: list[str]) -> list[str]:
        """Each stream but the first, through its own product, and as large as the first."""
        checkpoint, op = graph.package.checkpoint, graph.op
        products = checkpoint.layers(f"{prefix_in(checkpoint)}.{name}", len(streams) - 1)
        wanted, results = _magnitude(graph, streams[0]), []
        for x, product in zip(streams[1:], products, strict=True):
            y = graph.linear(x, product, self.width, self.width, bias=False)
            own = op("Max", _magnitude(graph, y), graph.number(_LEAST_MAGNITUDE))
            results.append(op("Mul", y, op("Div", wanted, own)))
        return results


def _stream(graph: GraphWriter, streams: str, number: int) -> str:
    return graph.op("Gather", streams, graph.ints(number), axis=2)


def _spread(graph: GraphWriter, x: str, shares: str) -> str:
    """Streams that are `x` times their share, of [..., streams, 1]."""
    return graph.op("MatMul", shares, graph.op("Unsqueeze", x, graph.ints([2])))


def _magnitude(graph: GraphWriter, x: str) -> str:
    return graph.op("Sqrt", graph.op("ReduceMean", graph.op("Mul", x, x), graph.ints([-1])))


def _constant(graph: GraphWriter, numbers: Array) -> str:
    floats = numbers.astype(np.float32)
    return graph.constant(f"float32 {floats.tolist()}", floats)
