"""A head for multi-token prediction: a layer that guesses the token after the next."""

from dataclasses import dataclass

from greenroom.pipeline.convert.blocks.decoder import Decoder
from greenroom.pipeline.convert.blocks.norms import Norm
from greenroom.pipeline.convert.blocks.stack import Layer
from greenroom.pipeline.convert.checkpoint import Checkpoint
from greenroom.pipeline.errors import ModelError

_PREFIXES = ("mtp", "model.mtp")


@dataclass(frozen=True, kw_only=True)
class MtpHead:
    """It has the model's own token table and logits' matrix."""

    embedding_norm: Norm
    hidden_norm: Norm
    layer: Layer
    final_norm: Norm
    unfollowed: str | None = None  # a setting that makes it another kind of head

    def is_in(self, checkpoint: Checkpoint) -> bool:
        return f"{checkpoint.find(_PREFIXES)}.fc.weight" in checkpoint

    def write(self, decoder: Decoder, embeds: str, hidden: str) -> str:
        """From a token's final row and the next token's embedding, to that one's final row."""
        if self.unfollowed:
            raise ModelError(f"{self.unfollowed} is not supported")
        graph, width = decoder.graph, decoder.width
        graph.scope = prefix = graph.package.checkpoint.find(_PREFIXES)

        def half(x: str, norm: Norm, start: int) -> str:
            """`fc` takes both side by side, so each has half of its matrix."""
            return graph.linear(
                norm.write(graph, x, prefix, width),
                f"{prefix}.fc",
                2 * width,
                width,
                bias=False,
                part=f" from {start}",
                edit_inputs=lambda array: array[..., start : start + width],
            )

        halves = half(embeds, self.embedding_norm, 0), half(hidden, self.hidden_norm, width)
        [x] = decoder.write(graph.op("Add", *halves), f"{prefix}.layers", [self.layer])
        return self.final_norm.write(graph, x, prefix, width)
