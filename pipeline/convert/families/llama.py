"""Llama: one decoder. Other families use it as their language model."""

from functools import partial
from typing import Any, ClassVar, Literal, Self

import numpy as np
from pydantic import AliasChoices, Field, NonNegativeFloat, PositiveInt, model_validator

from greenroom.kernels.arrays import Array
from greenroom.pipeline.convert.blocks.attention import CachedAttention
from greenroom.pipeline.convert.blocks.rope import ROPE_KEYS, Rope, with_rope_gathered
from greenroom.pipeline.convert.config import ModelConfig
from greenroom.pipeline.convert.writer import GraphWriter, PackageWriter
from greenroom.pipeline.package.layouts.manifest import TokenIds

Projection = Literal["qkv", "o", "mlp"]

SEQUENCE = ("batch", "sequence")
_HEAD_MULTIPLE = 16  # what ONNX Runtime's GroupQueryAttention demands of a head that it rotates


class LlamaConfig(ModelConfig):
    norms_heads: ClassVar[bool] = False  # whether each head of Q and K has an RMS norm

    vocab_size: PositiveInt = 32000
    hidden_size: PositiveInt = 4096
    intermediate_size: PositiveInt = 11008
    num_hidden_layers: PositiveInt = 32
    num_attention_heads: PositiveInt = 32
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    hidden_act: Literal["silu", "swish"] = "silu"
    max_position_embeddings: int = Field(2048, ge=2, le=1 << 21)
    rms_norm_eps: NonNegativeFloat = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False
    sliding_window: PositiveInt | None = None
    attention_chunk_size: PositiveInt | None = None
    tie_word_embeddings: bool = False
    eos_token_id: TokenIds = Field(default_factory=list)
    rope: Rope = Field(validation_alias=AliasChoices(*ROPE_KEYS))

    @model_validator(mode="before")
    @classmethod
    def _gather_rope(cls, config: Any) -> Any:
        return with_rope_gathered(config) if isinstance(config, dict) else config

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

    @property
    def context(self) -> int:
        """transformers cuts a Llama's cache to a window, but not its mask: we end before that."""
        limits = (self.max_position_embeddings, self.sliding_window, self.attention_chunk_size)
        return min(filter(None, limits))

    def has_bias(self, projection: Projection) -> bool:
        return self.mlp_bias if projection == "mlp" else self.attention_bias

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

    def __init__(
        self, config: LlamaConfig, package: PackageWriter, prefix: str, *, tied: bool
    ) -> None:
        self.config = config
        self.prefix = prefix
        self._table = f"{prefix}.embed_tokens.weight", (config.vocab_size, config.hidden_size)
        self._tied = tied and package.checkpoint.tie(*self._table, head="lm_head.weight")
        self.graph = GraphWriter(package)
        self._cache = CachedAttention(
            self.graph, config.num_attention_heads, config.kv_heads, config.padded_head_size
        )

    @property
    def io(self) -> dict[str, Any]:
        return {"logits_output": "logits", **self._cache.io}

    def token_table(self, graph: GraphWriter) -> str:
        return graph.stored(*self._table)

    def write(self, hidden: str, filename: str) -> dict[str, Any]:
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
        if self._tied:
            logits = graph.tied_head(hidden, self.token_table(graph))
        else:
            logits = graph.linear(
                hidden, "lm_head", config.hidden_size, config.vocab_size, bias=False
            )
        graph.finish(logits, "logits", (*SEQUENCE, config.vocab_size))
        graph.save(filename)
        return {
            "model": self._cache.describe(context=config.context, vocab_size=config.vocab_size),
            "tokens": {"eos_token_id": config.eos_token_id},
        }

    def _rotary_tables(self) -> list[str]:
        config = self.config
        positions = np.arange(config.max_position_embeddings, dtype=np.float32)
        frequencies = config.rope.frequencies(config.head_size, len(positions))
        angles = config.pad_heads(np.outer(positions, frequencies))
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
        project = partial(graph.linear, x, bias=config.has_bias("qkv"), edit_outputs=pad)
        q, k, v = (project(f"{layer}.{name}_proj", hidden, n * size) for name, n in heads.items())
        if config.norms_heads:
            q = self._norm_heads(q, f"{layer}.q_norm", heads["q"])
            k = self._norm_heads(k, f"{layer}.k_norm", heads["k"])
        attended = self._cache.attend(
            number, [q, k, v], *rotary, scale=size**-0.5, local_window_size=config.window(number)
        )
        width, bias = heads["q"] * size, config.has_bias("o")
        return graph.linear(attended, f"{layer}.o_proj", width, hidden, bias=bias, edit_inputs=pad)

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
        linear = partial(graph.linear, bias=self.config.has_bias("mlp"))
        gate = linear(x, f"{layer}.gate_proj", hidden, inner)
        up = linear(x, f"{layer}.up_proj", hidden, inner)
        gated = graph.op("Mul", graph.op("Mul", gate, graph.op("Sigmoid", gate)), up)
        return linear(gated, f"{layer}.down_proj", inner, hidden)


def convert(config: LlamaConfig, package: PackageWriter) -> dict[str, Any]:
    decoder = DecoderWriter(config, package, "model", tied=config.tie_word_embeddings)
    graph = decoder.graph
    tokens = graph.input("input_ids", np.int64, SEQUENCE)
    hidden = graph.widen(graph.op("Gather", decoder.token_table(graph), tokens))
    manifest = decoder.write(hidden, "model.onnx")
    manifest["model"]["io"] = {"token_input": tokens, **decoder.io}
    return manifest
