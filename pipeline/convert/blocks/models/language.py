"""A language model: a table of tokens, a decoder's layers and a head."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from greenroom.pipeline.convert.blocks.attention import Attention
from greenroom.pipeline.convert.blocks.decoder import SEQUENCE, Decoder
from greenroom.pipeline.convert.blocks.models.features import Features
from greenroom.pipeline.convert.blocks.models.mtp import MtpHead
from greenroom.pipeline.convert.blocks.models.per_layer import PerLayerEmbeddings
from greenroom.pipeline.convert.blocks.norms import Norm
from greenroom.pipeline.convert.blocks.rope import Rotation
from greenroom.pipeline.convert.blocks.stack import Layer
from greenroom.pipeline.convert.checkpoint import Checkpoint
from greenroom.pipeline.convert.writer import GraphWriter, PackageWriter
from greenroom.pipeline.errors import ModelError

logger = logging.getLogger(__name__)

EMBEDS, _HIDDEN = "inputs_embeds", "hidden_states"

# Where checkpoints keep the language model, alone or beside encoders, and its head.
_PREFIXES = (
    "model",
    "model.language_model",
    "model.text_model",
    "language_model.model",
    "language_model",
)
_HEADS = ("lm_head", "language_model.lm_head")

_MOST_TABLED_POSITIONS, _MOST_TABLED_ANGLES = 1 << 17, 1 << 23


@dataclass(frozen=True, kw_only=True)
class LanguageModel:
    """For more than `inputs_embeds` a token, override `routed`, `embed` and `write_layers`."""

    vocab_size: int
    width: int
    context: int
    layers: Sequence[Layer]
    final_norm: Norm
    is_tied: bool
    eos_tokens: list[int]
    embedding_scale: float = 1
    logit_cap: float | None = None
    pair_axes: tuple[int, ...] = ()  # see `Decoder`
    per_layer: PerLayerEmbeddings | None = None
    mtp: MtpHead | None = None  # written if the checkpoint has it

    @property
    def routed(self) -> dict[str, tuple[int, ...]]:
        """What `embed` gives each token, with its shape."""
        return {EMBEDS: (self.width,)}

    def embed(
        self, graph: GraphWriter, tokens: str, features: Sequence[Features]
    ) -> dict[str, str]:
        x = graph.widen(graph.op("Gather", self.token_table(graph), tokens))
        if self.embedding_scale != 1:
            x = graph.op("Mul", x, graph.number(self.embedding_scale))
        for each in features:
            x = each.over(graph, x, tokens)
        return {EMBEDS: x}

    def write_layers(self, decoder: Decoder, routed: Mapping[str, str]) -> str:
        layers = f"{prefix_in(decoder.graph.package.checkpoint)}.layers"
        return decoder.write(routed[EMBEDS], layers, self.layers)[-1]

    def token_table(self, graph: GraphWriter) -> str:
        return graph.stored(*self._table_in(graph.package.checkpoint))

    def write(self, package: PackageWriter) -> dict[str, Any]:
        """As a package of one graph. Returns its manifest."""
        manifest, io = self.write_decoder(package, "model.onnx", embeds_tokens=True)
        manifest["model"]["io"] = {"token_input": io.pop("token_input"), **io}
        return manifest

    def write_decoder(
        self, package: PackageWriter, filename: str, *, embeds_tokens: bool
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Returns the manifest's `model`, `tokens` and any `mtp`, and the graph's `io`."""
        checkpoint = package.checkpoint
        is_tied = self.is_tied and checkpoint.tie(
            *self._table_in(checkpoint), head=f"{checkpoint.find(_HEADS)}.weight"
        )
        graph = GraphWriter(package)
        decoder, x = self.write_trunk(graph, embeds_tokens=embeds_tokens)
        graph.scope = "lm_head"
        x = self.final_norm.write(graph, x, prefix_in(checkpoint), self.width)
        mtp = self._write_mtp(package, embeds_tokens, is_tied)
        io = self._finish(decoder, x, is_tied, gives_hidden=bool(mtp))
        graph.save(filename)
        model = decoder.describe(context=self.context, vocab_size=self.vocab_size)
        return {"model": model, **mtp, "tokens": {"eos_token_id": self.eos_tokens}}, io

    def write_trunk(self, graph: GraphWriter, *, embeds_tokens: bool) -> tuple[Decoder, str]:
        """As far as the last layer's result."""
        decoder, routed = self._begin(graph, embeds_tokens)
        if self.per_layer:
            prefix = prefix_in(graph.package.checkpoint)
            sources = decoder.tokens, routed[EMBEDS], prefix, len(self.layers)
            decoder.layer_inputs = self.per_layer.write(decoder, *sources)
        return decoder, self.write_layers(decoder, routed)

    def _write_mtp(
        self, package: PackageWriter, embeds_tokens: bool, is_tied: bool
    ) -> dict[str, Any]:
        """It only guesses, so the model converts without one that cannot be followed."""
        if not self.mtp or not self.mtp.is_in(package.checkpoint):
            return {}
        decoder, routed = self._begin(GraphWriter(package), embeds_tokens)
        hidden = decoder.graph.input(f"previous_{_HIDDEN}", "f4", (*SEQUENCE, self.width))
        try:
            x = self.mtp.write(decoder, routed[EMBEDS], hidden)
        except ModelError as error:
            logger.warning("the head for multi-token prediction is left out: %s", error)
            return {}
        io = self._finish(decoder, x, is_tied, gives_hidden=True)
        filename = decoder.graph.save("mtp.onnx")
        return {"mtp": {"filename": filename, "hidden_input": hidden, "io": io}}

    def _begin(self, graph: GraphWriter, embeds_tokens: bool) -> tuple[Decoder, dict[str, str]]:
        """A new graph's stack, and what its layers get for each token."""
        decoder = Decoder(graph, self.width, self.pair_axes)
        if embeds_tokens:
            routed = self.embed(graph, decoder.tokens, ())
        else:
            routed = {
                n: graph.input(n, "f4", (*SEQUENCE, *dims)) for n, dims in self.routed.items()
            }
        if rotation := self._tabled_rotation():
            decoder.tabulate(rotation, self.context)
        return decoder, routed

    def _finish(
        self, decoder: Decoder, x: str, is_tied: bool, *, gives_hidden: bool
    ) -> dict[str, Any]:
        """From the final rows to the logits. Returns the graph's `io`."""
        graph = decoder.graph
        if is_tied:
            logits = graph.tied_head(x, self.token_table(graph))
        else:
            head = graph.package.checkpoint.find(_HEADS)
            logits = graph.linear(x, head, self.width, self.vocab_size, bias=False)
        if self.logit_cap:
            cap = graph.number(self.logit_cap)
            logits = graph.op("Mul", graph.op("Tanh", graph.op("Div", logits, cap)), cap)
        if gives_hidden:
            graph.finish(x, _HIDDEN, (*SEQUENCE, self.width))
            decoder.io["hidden_output"] = _HIDDEN
        graph.finish(logits, "logits", (*SEQUENCE, self.vocab_size))
        return {"logits_output": "logits", **decoder.io}

    def _table_in(self, checkpoint: Checkpoint) -> tuple[str, tuple[int, int]]:
        return f"{prefix_in(checkpoint)}.embed_tokens.weight", (self.vocab_size, self.width)

    def _tabled_rotation(self) -> Rotation | None:
        """ONNX Runtime fuses only tables into attention, so a plain model keeps modest ones."""
        mixers = [layer.mixer for layer in self.layers if isinstance(layer.mixer, Attention)]
        rotation = mixers[0].rotation if mixers else None
        if not rotation or rotation.gain != 1 or rotation.long_frequencies or self.pair_axes:
            return None
        is_plain = all((m.rotation, m.head_size) == (rotation, rotation.width) for m in mixers)
        most = min(_MOST_TABLED_POSITIONS, _MOST_TABLED_ANGLES // len(rotation.frequencies))
        return rotation if is_plain and self.context <= most else None


def prefix_in(checkpoint: Checkpoint) -> str:
    return checkpoint.find(_PREFIXES, having="layers")


def own_name(name: str) -> str:
    """Within the language model, wherever that is kept: `layers.0.mlp.up_proj`, or `lm_head`."""
    prefixes = (f"{prefix}." for prefix in _PREFIXES if name.startswith(f"{prefix}."))
    return name.removeprefix(max(prefixes, key=len, default=""))
