"""The transformer layer, and the stacks of them that decoders and encoders' towers are."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from greenroom.pipeline.convert.blocks.heads import Heads
from greenroom.pipeline.convert.blocks.norms import Norm
from greenroom.pipeline.convert.writer import GraphWriter

if TYPE_CHECKING:
    from greenroom.pipeline.convert.blocks.attention import Attention


class Block(Protocol):
    """A mixer or an FFN. It names its tensors from its layer on, and keeps the stack's width."""

    def write(self, stack: "Stack", x: str, /) -> str: ...


@dataclass(frozen=True)
class Norms:
    mixer: Norm
    ffn: Norm
    after_mixer: Norm | None = None
    after_ffn: Norm | None = None


@dataclass(frozen=True)
class Layer:
    norms: Norms
    mixer: Block
    ffn: Block

    def write(self, stack: "Stack", x: str) -> str:
        return self.feed_forward(stack, self.mix(stack, x))

    def mix(self, stack: "Stack", x: str) -> str:
        return stack.add_branch(x, self.norms.mixer, self.mixer, self.norms.after_mixer)

    def feed_forward(self, stack: "Stack", x: str) -> str:
        return stack.add_branch(x, self.norms.ffn, self.ffn, self.norms.after_ffn)


class Stack(ABC):
    """Writes layers on [batch, tokens, width]. `layer` and `number` tell which is under way."""

    def __init__(self, graph: GraphWriter, width: int) -> None:
        self.graph = graph
        self.width = width
        self.layer, self.number = "", 0
        self.layer_inputs: Sequence[str] = ()  # where a model has one for each layer

    def write(self, x: str, prefix: str, layers: Sequence[Layer]) -> list[str]:
        """Returns each layer's result. The checkpoint has them as `prefix`.0 and so on."""
        results, outer = [], self.graph.scope
        names = self.graph.package.checkpoint.layers(prefix, len(layers))
        for self.number, self.layer in enumerate(names):
            self.graph.scope = self.layer
            results.append(x := layers[self.number].write(self, x))
        self.graph.scope = outer
        return results

    def add_branch(self, x: str, before: Norm, block: Block, after: Norm | None = None) -> str:
        y = block.write(self, self.norm(x, before))
        return self.graph.op("Add", x, self.norm(y, after) if after else y)

    def norm(self, x: str, norm: Norm) -> str:
        return norm.write(self.graph, x, self.layer, self.width)

    def padded(self, heads: Heads) -> Heads:
        """As this stack's attention operator needs them."""
        return heads

    @abstractmethod
    def attend(self, attention: "Attention", q: str, k: str, v: str) -> str:
        """Rotate and attend, on [batch, tokens, heads * padded size]."""
