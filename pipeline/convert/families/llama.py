"""Llama: one decoder. Other families use it as their language model."""

from typing import Any, ClassVar, Literal, Self

import numpy as np
from pydantic import (
    AliasChoices,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from greenroom.kernels.arrays import Array
from greenroom.pipeline.convert.blocks.attention import CachedAttention
from greenroom.pipeline.convert.writer import GraphWriter, PackageWriter
from greenroom.pipeline.package.layouts.manifest import Section, TokenIds

SEQUENCE = ("batch", "sequence")
_HEAD_MULTIPLE = 16  # what ONNX Runtime's GroupQueryAttention demands of a head that it rotates


class Rope(Section):
    kind: Literal["default", "linear", "llama3"] = Field(
        "default", validation_alias=AliasChoices("rope_type", "type")
    )
    rope_theta: PositiveFloat = 10000
    partial_rotary_factor: float = Field(1, ge=1, le=1)
    factor: PositiveFloat = 1
    low_freq_factor: float = 1
    high_freq_factor: float = 4
    original_max_position_embeddings: int = 8192

    def frequencies(self, head_size: int) -> Array:
        """In float32, as transformers has them: far positions magnify any other rounding."""
        exponents = np.arange(0, head_size, 2, dtype=np.float32) / np.float32(head_size)
        plain: Array = 1 / (self.rope_theta ** exponents.astype(np.float64)).astype(np.float32)
        if self.kind != "llama3":
            return plain / np.float32(self.factor if self.kind == "linear" else 1)
        # Waves that turn often in the original context stay; slow ones stretch; the rest blend.
        turns = plain * self.original_max_position_embeddings / (2 * np.pi)
        kept = np.interp(turns, [self.low_freq_factor, self.high_freq_factor], [0, 1])
        scaled: Array = (plain * (kept + (1 - kept) / self.factor)).astype(np.float32)
        return scaled


class LlamaConfig(Section):
    """The defaults are transformers', which leaves them out when it saves a nested config."""

    norms_heads: ClassVar[bool] = False  # whether each head of Q and K has an RMS norm

    vocab_size: PositiveInt = 32000
    hidden_size: PositiveInt = 4096
    intermediate_size: PositiveInt = 11008
    num_hidden_layers: PositiveInt = 32
    num_attention_heads: PositiveInt = 32
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    hidden_act: Literal["silu"] = "silu"
    max_position_embeddings: int = Field(2048, ge=2, le=1 << 21)
    rms_norm_eps: NonNegativeFloat = 1e-6
    tie_word_embeddings: bool = False
    eos_token_id: TokenIds = Field(default_factory=list)
    rope: Rope

    @model_validator(mode="before")
    @classmethod
    def _gather_rope(cls, config: Any) -> Any:
        """transformers 4 and 5 keep these settings in different places."""
        if not isinstance(config, dict):
            return config
        rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        if isinstance(rope, dict):
            rope = {"rope_theta": config.get("rope_theta"), **rope}
        return config | {"rope": rope}

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.num_attention_heads % self.kv_heads:
            raise ValueError("num_key_value_heads does not divide num_attention_heads")
        if not self.head_size or self.head_size % 2:
            raise ValueError(f"a head of size {self.head_size} cannot be rotated in pairs")
        return self

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def padded_head_size(self) -> int:
        return self.head_size + -self.head_size % _HEAD_MULTIPLE

    def window(self, layer: int) -> int | None:
        return None

    def pad_heads(self, array: Array) -> Array:
        """Zeros after each half of each head, on the last axis. They change no result."""
        halves = array.reshape(-1, self.head_size // 2)
        padding = (self.padded_head_size - self.head_size) // 2
        if not padding:
            return array
        return np.pad(halves, [(0, 0), (0, padding)]).reshape(*array.shape[:-1], -1)


class DecoderWriter:
    """`prefix` is where the checkpoint keeps the language model."""

    def __init__(self, config: LlamaConfig, package: PackageWriter, prefix: str) -> None:
        self.config = config
        self.prefix = prefix
        self.graph = GraphWriter(package)
        self._cache = CachedAttention(
            self.graph, config.num_attention_heads, config.kv_heads, config.padded_head_size
        )

    @property
    def io(self) -> dict[str, Any]:
        return {"logits_output": "logits", **self._cache.io}

    def token_table(self, graph: GraphWriter) -> str:
        shape = (self.config.vocab_size, self.config.hidden_size)
        return graph.stored(f"{self.prefix}.embed_tokens.weight", shape)

    def write(self, hidden: str, filename: str, *, tied: bool) -> dict[str, Any]:
        """Write all that follows the embeddings, and return the manifest's `model` and `tokens`."""
        config, graph = self.config, self.graph
        rotary = self._rotary_tables()
        layers = graph.package.checkpoint.layers(f"{self.prefix}.layers", config.num_hidden_layers)
        for number, layer in enumerate(layers):
            graph.scope = layer
            normed = self._norm(hidden, f"{layer}.input_layernorm")
            attended = self._attention(normed, f"{layer}.self_attn", number, rotary)
            hidden = graph.op("Add", hidden, attended)
            normed = self._norm(hidden, f"{layer}.post_attention_layernorm")
            hidden = graph.op("Add", hidden, self._mlp(normed, f"{layer}.mlp"))

        graph.scope = "lm_head"
        hidden = self._norm(hidden, f"{self.prefix}.norm")
        if tied:
            logits = graph.tied_head(hidden, self.token_table(graph))
        else:
            logits = graph.linear(hidden, "lm_head", config.hidden_size, config.vocab_size)
        graph.finish(logits, "logits", (*SEQUENCE, config.vocab_size))
        graph.save(filename)
        context = config.max_position_embeddings
        return {
            "model": self._cache.describe(context=context, vocab_size=config.vocab_size),
            "tokens": {"eos_token_id": config.eos_token_id},
        }

    def _rotary_tables(self) -> list[str]:
        config = self.config
        positions = np.arange(config.max_position_embeddings, dtype=np.float32)
        angles = config.pad_heads(np.outer(positions, config.rope.frequencies(config.head_size)))
        return [
            self.graph.constant(f"{wave.__name__}_cache", wave(angles, dtype="f8").astype("f4"))
            for wave in (np.cos, np.sin)
        ]

    def _norm(self, x: str, layer: str) -> str:
        weight = self.graph.weight(f"{layer}.weight", (self.config.hidden_size,))
        return self.graph.op("RMSNormalization", x, weight, epsilon=self.config.rms_norm_eps)

    def _attention(self, x: str, layer: str, number: int, rotary: list[str]) -> str:
        config, graph = self.config, self.graph
        hidden, size, pad = config.hidden_size, config.head_size, config.pad_heads
        heads = {"q": config.num_attention_heads, "k": config.kv_heads, "v": config.kv_heads}
        q, k, v = (
            graph.linear(x, f"{layer}.{name}_proj", hidden, count * size, edit_outputs=pad)
            for name, count in heads.items()
        )
        if config.norms_heads:
            q = self._norm_heads(q, f"{layer}.q_norm", heads["q"])
            k = self._norm_heads(k, f"{layer}.k_norm", heads["k"])
        attended = self._cache.attend(
            number, [q, k, v], *rotary, scale=size**-0.5, local_window_size=config.window(number)
        )
        return graph.linear(attended, f"{layer}.o_proj", heads["q"] * size, hidden, edit_inputs=pad)

    def _norm_heads(self, x: str, layer: str, heads: int) -> str:
        config, graph = self.config, self.graph
        # Padding dilutes a head's mean square by this factor; the weight and epsilon undo that.
        filled = config.head_size / config.padded_head_size
        weight = graph.weight(
            f"{layer}.weight",
            (config.head_size,),
            lambda w: config.pad_heads(w.astype(np.float32) * filled**0.5),
        )
        x = graph.op("Reshape", x, graph.ints([0, 0, heads, config.padded_head_size]))
        x = graph.op("RMSNormalization", x, weight, epsilon=config.rms_norm_eps * filled)
        return graph.op("Reshape", x, graph.ints([0, 0, heads * config.padded_head_size]))

    def _mlp(self, x: str, layer: str) -> str:
        graph, hidden, inner = self.graph, self.config.hidden_size, self.config.intermediate_size
        gate = graph.linear(x, f"{layer}.gate_proj", hidden, inner)
        up = graph.linear(x, f"{layer}.up_proj", hidden, inner)
        gated = graph.op("Mul", graph.op("Mul", gate, graph.op("Sigmoid", gate)), up)
        return graph.linear(gated, f"{layer}.down_proj", inner, hidden)


def convert(raw_config: dict[str, Any], package: PackageWriter) -> dict[str, Any]:
    return write_text_model(LlamaConfig.model_validate(raw_config), package)


def write_text_model(config: LlamaConfig, package: PackageWriter) -> dict[str, Any]:
    decoder = DecoderWriter(config, package, "model")
    graph = decoder.graph
    tokens = graph.input("input_ids", np.int64, SEQUENCE)
    hidden = graph.widen(graph.op("Gather", decoder.token_table(graph), tokens))
    manifest = decoder.write(hidden, "model.onnx", tied=config.tie_word_embeddings)
    manifest["model"]["io"] = {"token_input": tokens, **decoder.io}
    return manifest
