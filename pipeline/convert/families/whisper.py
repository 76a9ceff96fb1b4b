"""Whisper: an audio encoder that also computes every layer's cross K and V, and a decoder."""

from collections.abc import Iterator
from typing import Any, Literal, Self

import numpy as np
from pydantic import AliasChoices, Field, PositiveInt, model_validator

from greenroom.pipeline.convert.blocks.attention import CachedAttention
from greenroom.pipeline.convert.config import ModelConfig
from greenroom.pipeline.convert.families.llama import SEQUENCE
from greenroom.pipeline.convert.writer import GraphWriter, PackageWriter
from greenroom.pipeline.package.layouts.manifest import TokenIds

_ENCODER, _DECODER = "model.encoder", "model.decoder"
_HALVES = {"key": "k_proj", "value": "v_proj"}
_HEAD_MULTIPLE = 8  # what ONNX Runtime's GroupQueryAttention demands
_EPSILON = 1e-5


def _overridable(default: int, *names: str) -> Any:
    """transformers lets a key that all models have replace Whisper's own."""
    return Field(default, validation_alias=AliasChoices(*names))


class WhisperConfig(ModelConfig):
    vocab_size: PositiveInt = 51865
    num_mel_bins: PositiveInt = 80
    d_model: PositiveInt = _overridable(384, "hidden_size", "d_model")
    encoder_layers: PositiveInt = _overridable(4, "num_hidden_layers", "encoder_layers")
    encoder_attention_heads: PositiveInt = _overridable(
        6, "num_attention_heads", "num_key_value_heads", "encoder_attention_heads"
    )
    encoder_ffn_dim: PositiveInt = 1536
    decoder_layers: PositiveInt = 4
    decoder_attention_heads: PositiveInt = 6
    decoder_ffn_dim: PositiveInt = 1536
    max_source_positions: PositiveInt = 1500
    max_target_positions: PositiveInt = 448
    activation_function: Literal["gelu"] = "gelu"
    scale_embedding: Literal[False] = False
    tie_word_embeddings: bool = True
    eos_token_id: TokenIds = Field(default_factory=list)

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.d_model % self.encoder_attention_heads:
            raise ValueError("encoder_attention_heads does not divide d_model")
        if self.d_model % (self.decoder_attention_heads * _HEAD_MULTIPLE):
            raise ValueError(f"a decoder head's size is not a multiple of {_HEAD_MULTIPLE}")
        return self

    @property
    def head_size(self) -> int:
        return self.d_model // self.decoder_attention_heads

    @property
    def cross_shape(self) -> tuple[str | int, ...]:
        """Head-major, which MultiHeadAttention reads in place at every step."""
        return ("batch", self.decoder_attention_heads, self.max_source_positions, self.head_size)


class _Stack:
    """The pre-norm blocks that the encoder and the decoder are both made of."""

    def __init__(self, config: WhisperConfig, package: PackageWriter, prefix: str) -> None:
        self.graph = GraphWriter(package)
        self.graph.scope = self._prefix = prefix
        self._width = config.d_model

    def layers(self, count: int) -> Iterator[str]:
        for layer in self.graph.package.checkpoint.layers(f"{self._prefix}.layers", count):
            self.graph.scope = layer
            yield layer
        self.graph.scope = self._prefix

    def norm(self, x: str, layer: str) -> str:
        return self.graph.layer_norm(x, layer, self._width, _EPSILON)

    def project(self, x: str, layer: str) -> str:
        bias = not layer.endswith("k_proj")
        return self.graph.linear(x, layer, self._width, self._width, bias=bias)

    def attention_inputs(self, x: str, attention: str, names: str) -> list[str]:
        normed = self.norm(x, f"{attention}_layer_norm")
        return [self.project(normed, f"{attention}.{name}_proj") for name in names]

    def add_attended(self, x: str, attended: str, attention: str) -> str:
        return self.graph.op("Add", x, self.project(attended, f"{attention}.out_proj"))

    def add_mlp(self, x: str, layer: str, inner: int) -> str:
        graph = self.graph
        y = self.norm(x, f"{layer}.final_layer_norm")
        y = graph.op("Gelu", graph.linear(y, f"{layer}.fc1", self._width, inner))
        return graph.op("Add", x, graph.linear(y, f"{layer}.fc2", inner, self._width))


def convert(config: WhisperConfig, package: PackageWriter) -> dict[str, Any]:
    cross_ports = _write_encoder(config, _Stack(config, package, _ENCODER))
    attention = _write_decoder(config, _Stack(config, package, _DECODER))
    io = {
        "token_input": "input_ids",
        "position_ids_input": "position_ids",
        "logits_output": "logits",
        **attention.io,
    }
    pipeline = {
        "models": {
            "encoder": {"filename": "encoder.onnx", "type": "audio_encoder"},
            "decoder": {"filename": "decoder.onnx", "type": "decoder", "io": io},
        },
        "dataflow": [{"from": f"encoder.{port}", "to": f"decoder.{port}"} for port in cross_ports],
        "strategy": {"kind": "autoregressive", "decoder": "decoder"},
    }
    model = attention.describe(context=config.max_target_positions, vocab_size=config.vocab_size)
    return {"model": model, "tokens": {"eos_token_id": config.eos_token_id}, "pipeline": pipeline}


def _write_encoder(config: WhisperConfig, stack: _Stack) -> list[str]:
    """Returns its outputs."""
    graph, width, length = stack.graph, config.d_model, config.max_source_positions
    x = graph.input("input_features", np.float32, ("batch", config.num_mel_bins, 2 * length))
    for name, channels, stride in (("conv1", config.num_mel_bins, 1), ("conv2", width, 2)):
        kernel = graph.weight(f"{_ENCODER}.{name}.weight", (width, channels, 3))
        bias = graph.weight(f"{_ENCODER}.{name}.bias", (width,))
        x = graph.op("Gelu", graph.op("Conv", x, kernel, bias, pads=[1, 1], strides=[stride]))
    positions = graph.weight(f"{_ENCODER}.embed_positions.weight", (length, width))
    x = graph.op("Add", graph.op("Transpose", x, perm=[0, 2, 1]), positions)

    heads = config.encoder_attention_heads
    for layer in stack.layers(config.encoder_layers):
        qkv = stack.attention_inputs(x, f"{layer}.self_attn", "qkv")
        attended = graph.op("com.microsoft.MultiHeadAttention", *qkv, num_heads=heads)
        x = stack.add_attended(x, attended, f"{layer}.self_attn")
        x = stack.add_mlp(x, layer, config.encoder_ffn_dim)
    x = stack.norm(x, f"{_ENCODER}.layer_norm")

    ports, in_heads = [], graph.ints([0, 0, config.decoder_attention_heads, config.head_size])
    for number in range(config.decoder_layers):
        for half, projection in _HALVES.items():
            y = stack.project(x, f"{_DECODER}.layers.{number}.encoder_attn.{projection}")
            port = graph.output(f"cross_{half}_{number}", config.cross_shape)
            y = graph.op("Reshape", y, in_heads)
            ports.append(graph.op("Transpose", y, perm=[0, 2, 1, 3], outputs=[port]))
    graph.save("encoder.onnx")
    return ports


def _write_decoder(config: WhisperConfig, stack: _Stack) -> CachedAttention:
    graph, width, heads = stack.graph, config.d_model, config.decoder_attention_heads
    table = f"{_DECODER}.embed_tokens.weight", (config.vocab_size, width)
    checkpoint = graph.package.checkpoint
    tied = config.tie_word_embeddings and checkpoint.tie(*table, head="proj_out.weight")
    tokens = graph.stored(*table)
    places = graph.stored(
        f"{_DECODER}.embed_positions.weight", (config.max_target_positions, width)
    )
    embeddings = [
        graph.widen(graph.op("Gather", table, graph.input(port, np.int64, SEQUENCE)))
        for port, table in (("input_ids", tokens), ("position_ids", places))
    ]
    x = graph.op("Add", *embeddings)

    attention = CachedAttention(graph, heads, heads, config.head_size)
    for number, layer in enumerate(stack.layers(config.decoder_layers)):
        qkv = stack.attention_inputs(x, f"{layer}.self_attn", "qkv")
        x = stack.add_attended(x, attention.attend(number, qkv), f"{layer}.self_attn")

        [query] = stack.attention_inputs(x, f"{layer}.encoder_attn", "q")
        cross = [graph.input(f"cross_{h}_{number}", "f4", config.cross_shape) for h in _HALVES]
        attended = graph.op("com.microsoft.MultiHeadAttention", query, *cross, num_heads=heads)
        x = stack.add_attended(x, attended, f"{layer}.encoder_attn")
        x = stack.add_mlp(x, layer, config.decoder_ffn_dim)

    x = stack.norm(x, f"{_DECODER}.layer_norm")
    if tied:
        logits = graph.tied_head(x, tokens)
    else:
        logits = graph.linear(x, "proj_out", width, config.vocab_size, bias=False)
    graph.finish(logits, "logits", (*SEQUENCE, config.vocab_size))
    graph.save("decoder.onnx")
    return attention
