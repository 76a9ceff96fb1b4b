"""Whisper: an audio encoder that also computes every layer's cross K and V, and a decoder."""

from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
from pydantic import Field, PositiveInt, model_validator

from greenroom.pipeline.convert.blocks.attention import Attention
from greenroom.pipeline.convert.blocks.decoder import HEAD_MULTIPLE, SEQUENCE, Decoder
from greenroom.pipeline.convert.blocks.ffn import Dense
from greenroom.pipeline.convert.blocks.norms import LayerNorm
from greenroom.pipeline.convert.blocks.products import Product, products
from greenroom.pipeline.convert.blocks.stack import Layer, Norms, Stack
from greenroom.pipeline.convert.blocks.towers.tower import Tower
from greenroom.pipeline.convert.config import LayerCount, ModelConfig
from greenroom.pipeline.convert.writer import GraphWriter, PackageWriter, Shape
from greenroom.pipeline.package.settings import TokenIds, spelled

_ENCODER, _DECODER = "model.encoder", "model.decoder"
_HALVES = {"key": "k_proj", "value": "v_proj"}
_EPSILON = 1e-5
_NORMS = Norms(LayerNorm("self_attn_layer_norm", _EPSILON), LayerNorm("final_layer_norm", _EPSILON))


def _gelu(graph: GraphWriter, x: str) -> str:
    return graph.op("Gelu", x)


@dataclass(frozen=True)
class _CrossAttention:
    heads: int
    kv_shape: Shape

    def write(self, stack: Stack, x: str) -> str:
        graph, width = stack.graph, stack.width
        query, out = products("encoder_attn.{}_proj", "q", "out", has_bias=True)
        q = query.write(stack, x, width, width)
        kv = [graph.input(f"cross_{half}_{stack.number}", "f4", self.kv_shape) for half in _HALVES]
        y = graph.op("com.microsoft.MultiHeadAttention", q, *kv, num_heads=self.heads)
        return out.write(stack, y, width, width)


@dataclass(frozen=True)
class _ListeningLayer(Layer):
    cross: _CrossAttention

    def mix(self, stack: Stack, x: str) -> str:
        norm = LayerNorm("encoder_attn_layer_norm", _EPSILON)
        return stack.add_branch(super().mix(stack, x), norm, self.cross)


class Whisper(ModelConfig):
    """transformers lets a key that all models have replace Whisper's own."""

    vocab_size: PositiveInt = 51865
    num_mel_bins: PositiveInt = 80
    d_model: PositiveInt = spelled(384, "hidden_size", "d_model")
    encoder_layers: LayerCount = spelled(4, "num_hidden_layers", "encoder_layers")
    encoder_attention_heads: PositiveInt = spelled(
        6, "num_attention_heads", "num_key_value_heads", "encoder_attention_heads"
    )
    encoder_ffn_dim: PositiveInt = 1536
    decoder_layers: LayerCount = 4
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
        if self.d_model % (self.decoder_attention_heads * HEAD_MULTIPLE):
            raise ValueError(f"a decoder head's size is not a multiple of {HEAD_MULTIPLE}")
        return self

    def model(self) -> Self:
        return self

    def write(self, package: PackageWriter) -> dict[str, Any]:
        crossing = self._write_encoder(GraphWriter(package))
        decoder = self._write_decoder(GraphWriter(package))
        io = {
            "token_input": "input_ids",
            "position_ids_input": "position_ids",
            "logits_output": "logits",
            **decoder.io,
        }
        pipeline = {
            "models": {
                "encoder": {"filename": "encoder.onnx", "type": "audio_encoder"},
                "decoder": {"filename": "decoder.onnx", "type": "decoder", "io": io},
            },
            "dataflow": [{"from": f"encoder.{port}", "to": f"decoder.{port}"} for port in crossing],
            "strategy": {"kind": "autoregressive", "decoder": "decoder"},
        }
        model = decoder.describe(context=self.max_target_positions, vocab_size=self.vocab_size)
        return {"model": model, "tokens": {"eos_token_id": self.eos_token_id}, "pipeline": pipeline}

    @property
    def _cross_shape(self) -> tuple[str, int, int, int]:
        """Head-major, which MultiHeadAttention reads in place at every step."""
        heads = self.decoder_attention_heads
        return "batch", heads, self.max_source_positions, self.d_model // heads

    def _blocks(self, heads: int, inner: int) -> tuple[Attention, Dense]:
        q, v, out = products("self_attn.{}_proj", "q", "v", "out", has_bias=True)
        qkv = q, Product("self_attn.k_proj"), v
        up, down = products("fc{}", *"12", has_bias=True)
        return Attention(heads, heads, self.d_model // heads, qkv, out), Dense(
            inner, _gelu, up, down
        )

    def _write_encoder(self, graph: GraphWriter) -> list[str]:
        """Returns its outputs."""
        width, length, graph.scope = self.d_model, self.max_source_positions, _ENCODER
        x = graph.input("input_features", np.float32, ("batch", self.num_mel_bins, 2 * length))
        for name, channels, stride in (("conv1", self.num_mel_bins, 1), ("conv2", width, 2)):
            kernel = graph.weight(f"{_ENCODER}.{name}.weight", (width, channels, 3))
            bias = graph.weight(f"{_ENCODER}.{name}.bias", (width,))
            x = _gelu(graph, graph.op("Conv", x, kernel, bias, pads=[1, 1], strides=[stride]))
        positions = graph.weight(f"{_ENCODER}.embed_positions.weight", (length, width))
        x = graph.op("Add", graph.op("Transpose", x, perm=[0, 2, 1]), positions)

        layer = Layer(_NORMS, *self._blocks(self.encoder_attention_heads, self.encoder_ffn_dim))
        x = Tower(graph, width).write(x, f"{_ENCODER}.layers", [layer] * self.encoder_layers)[-1]
        x = graph.layer_norm(x, f"{_ENCODER}.layer_norm", width, _EPSILON)

        _, heads, _, size = self._cross_shape
        ports, in_heads = [], graph.ints([0, 0, heads, size])
        for number in range(self.decoder_layers):
            for half, projection in _HALVES.items():
                name = f"{_DECODER}.layers.{number}.encoder_attn.{projection}"
                y = graph.linear(x, name, width, width, bias=half == "value")
                port = graph.output(f"cross_{half}_{number}", self._cross_shape)
                y = graph.op("Reshape", y, in_heads)
                ports.append(graph.op("Transpose", y, perm=[0, 2, 1, 3], outputs=[port]))
        graph.save("encoder.onnx")
        return ports

    def _write_decoder(self, graph: GraphWriter) -> Decoder:
        width, heads, graph.scope = self.d_model, self.decoder_attention_heads, _DECODER
        table = f"{_DECODER}.embed_tokens.weight", (self.vocab_size, width)
        checkpoint = graph.package.checkpoint
        is_tied = self.tie_word_embeddings and checkpoint.tie(*table, head="proj_out.weight")
        tokens = graph.stored(*table)
        places = graph.stored(
            f"{_DECODER}.embed_positions.weight", (self.max_target_positions, width)
        )
        embeddings = [
            graph.widen(graph.op("Gather", table, graph.input(port, np.int64, SEQUENCE)))
            for port, table in (("input_ids", tokens), ("position_ids", places))
        ]
        x, decoder = graph.op("Add", *embeddings), Decoder(graph, width)

        cross = _CrossAttention(heads, self._cross_shape)
        layer = _ListeningLayer(_NORMS, *self._blocks(heads, self.decoder_ffn_dim), cross)
        x = decoder.write(x, f"{_DECODER}.layers", [layer] * self.decoder_layers)[-1]
        x = graph.layer_norm(x, f"{_DECODER}.layer_norm", width, _EPSILON)
        if is_tied:
            logits = graph.tied_head(x, tokens)
        else:
            logits = graph.linear(x, "proj_out", width, self.vocab_size, bias=False)
        graph.finish(logits, "logits", (*SEQUENCE, self.vocab_size))
        graph.save("decoder.onnx")
        return decoder
