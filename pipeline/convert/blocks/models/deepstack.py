"""A language model to whose first layers' results a picture's tokens add further features."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from greenroom.pipeline.convert.blocks.decoder import Decoder
from greenroom.pipeline.convert.blocks.models.features import Features
from greenroom.pipeline.convert.blocks.models.language import EMBEDS, LanguageModel
from greenroom.pipeline.convert.blocks.stack import Layer, Stack
from greenroom.pipeline.convert.writer import GraphWriter


@dataclass(frozen=True, kw_only=True)
class Deepstack(LanguageModel):
    """A row of features is the embedding, and then what each of `depth` layers adds."""

    depth: int

    @property
    def routed(self) -> dict[str, tuple[int, ...]]:
        return dict.fromkeys((EMBEDS, *self._ports), (self.width,))

    def embed(
        self, graph: GraphWriter, tokens: str, features: Sequence[Features]
    ) -> dict[str, str]:
        [whole] = features
        first, *rest = (self._part(graph, whole, number) for number in range(1 + self.depth))
        added = (part.over(graph, graph.number(0), tokens) for part in rest)
        return super().embed(graph, tokens, [first]) | dict(zip(self._ports, added, strict=True))

    def write_layers(self, decoder: Decoder, routed: Mapping[str, str]) -> str:
        first = (
            _Added(layer.norms, layer.mixer, layer.ffn, routed[port])
            for layer, port in zip(self.layers, self._ports, strict=False)
        )
        wired = replace(self, layers=[*first, *self.layers[self.depth :]])
        return LanguageModel.write_layers(wired, decoder, routed)

    @property
    def _ports(self) -> list[str]:
        return [f"deepstack_{layer}" for layer in range(self.depth)]

    def _part(self, graph: GraphWriter, whole: Features, number: int) -> Features:
        bounds = ([number * self.width], [(number + 1) * self.width], [1])
        rows = graph.op("Slice", whole.rows, *map(graph.ints, bounds))
        return replace(whole, rows=rows, width=self.width)


@dataclass(frozen=True)
class _Added(Layer):
    addend: str

    def write(self, stack: Stack, x: str) -> str:
        return stack.graph.op("Add", super().write(stack, x), self.addend)
