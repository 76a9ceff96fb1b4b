"""Idefics3 (SmolVLM): a SigLIP vision encoder, an embedding, and a Llama fed by embeddings."""

from typing import Any, Literal, Self

import numpy as np
from onnx import TensorProto
from pydantic import PositiveInt, model_validator

from greenroom.pipeline.convert.config import ModelConfig
from greenroom.pipeline.convert.families.llama import SEQUENCE, DecoderWriter, LlamaConfig
from greenroom.pipeline.convert.writer import GraphWriter, PackageWriter
from greenroom.pipeline.package.layouts.manifest import Section

_VISION = "model.vision_model"


class VisionConfig(Section):
    hidden_size: PositiveInt = 1152
    intermediate_size: PositiveInt = 3072
    num_hidden_layers: PositiveInt = 12
    num_attention_heads: PositiveInt = 16
    num_channels: Literal[3] = 3
    image_size: PositiveInt = 224
    patch_size: PositiveInt = 32
    hidden_act: Literal["gelu_pytorch_tanh", "gelu"] = "gelu_pytorch_tanh"
    layer_norm_eps: float = 1e-6

    @property
    def patches_across(self) -> int:
        return self.image_size // self.patch_size


class TextConfig(LlamaConfig):
    model_type: Literal["llama"] = "llama"


class Idefics3Config(ModelConfig):
    vision_config: VisionConfig
    text_config: TextConfig
    image_token_id: int = 128257
    scale_factor: PositiveInt = 2
    tie_word_embeddings: bool = False

    @model_validator(mode="after")
    def _check_vision(self) -> Self:
        vision = self.vision_config
        if vision.hidden_size % vision.num_attention_heads:
            raise ValueError("the vision model's num_attention_heads does not divide its width")
        if vision.patches_across % self.scale_factor:
            raise ValueError("scale_factor does not divide a tile's patches into squares")
        if self.image_token_id not in range(self.text_config.vocab_size):
            raise ValueError(f"the image token {self.image_token_id} is outside the vocabulary")
        return self


def convert(config: Idefics3Config, package: PackageWriter) -> dict[str, Any]:
    width, tied = config.text_config.hidden_size, config.tie_word_embeddings
    decoder = DecoderWriter(config.text_config, package, "model.text_model", tied=tied)
    hidden = decoder.graph.input("inputs_embeds", np.float32, (*SEQUENCE, width))
    manifest = decoder.write(hidden, "decoder.onnx")

    no_image = {"presence": "image", "absent": {"kind": "zeros", "shape": [0, width]}}
    embedding_io = {"token_input": "input_ids", "optional_inputs": {"image_features": no_image}}
    decoder_io = {"sequence_source": "inputs_embeds", "inputs_embeds_input": hidden, **decoder.io}
    vision_file = _write_vision(config, GraphWriter(package))
    embedding_file = _write_embedding(config, GraphWriter(package), decoder)
    manifest["pipeline"] = {
        "models": {
            "vision_encoder": {"filename": vision_file, "type": "vision_encoder"},
            "embedding": {"filename": embedding_file, "type": "encoder", "io": embedding_io},
            "decoder": {"filename": "decoder.onnx", "type": "decoder", "io": decoder_io},
        },
        "dataflow": [
            {"from": "vision_encoder.image_features", "to": "embedding.image_features"},
            {"from": "embedding.inputs_embeds", "to": "decoder.inputs_embeds"},
        ],
        "strategy": {"kind": "autoregressive", "decoder": "decoder"},
        "phases": {
            "vision_encoder": {"run_on": "prompt_only", "when_present": "image"},
            "embedding": {"run_on": "every_step"},
            "decoder": {"run_on": "every_step"},
        },
        "vision": {"image_placeholder_token_id": config.image_token_id},
    }
    return manifest


def _write_embedding(config: Idefics3Config, graph: GraphWriter, decoder: DecoderWriter) -> str:
    """The n-th placeholder takes the n-th row of the features."""
    width = config.text_config.hidden_size
    tokens = graph.input("input_ids", np.int64, SEQUENCE)
    features = graph.input("image_features", np.float32, ("image_tokens", width))
    text = graph.widen(graph.op("Gather", decoder.token_table(graph), tokens))
    is_image = graph.op("Equal", tokens, graph.ints(config.image_token_id))
    seen = graph.op("CumSum", graph.op("Cast", is_image, to=TensorProto.INT64), graph.ints(1))
    # Row 0 serves the tokens before the first placeholder, so the table is never empty.
    filler = graph.constant("no_image", np.zeros((1, width), np.float32))
    pictured = graph.op("Gather", graph.op("Concat", filler, features, axis=0), seen)
    merged = graph.op("Where", graph.op("Unsqueeze", is_image, graph.ints([2])), pictured, text)
    graph.finish(merged, "inputs_embeds", (*SEQUENCE, width))
    return graph.save("embedding.onnx")


def _write_vision(config: Idefics3Config, graph: GraphWriter) -> str:
    """Tiles are always whole squares, so there is no patch mask and positions are fixed."""
    vision, factor = config.vision_config, config.scale_factor
    width, patch, across = vision.hidden_size, vision.patch_size, vision.patches_across
    pixels = graph.input("pixel_values", "f4", ("tiles", 3, vision.image_size, vision.image_size))

    embeddings = graph.scope = f"{_VISION}.embeddings"
    kernel = graph.weight(f"{embeddings}.patch_embedding.weight", (width, 3, patch, patch))
    bias = graph.weight(f"{embeddings}.patch_embedding.bias", (width,))
    x = graph.op("Conv", pixels, kernel, bias, strides=[patch, patch])
    x = graph.op("Transpose", graph.op("Reshape", x, graph.ints([0, width, -1])), perm=[0, 2, 1])
    positions = graph.weight(f"{embeddings}.position_embedding.weight", (across**2, width))
    x = graph.op("Add", x, positions)
    checkpoint = graph.package.checkpoint
    for layer in checkpoint.layers(f"{_VISION}.encoder.layers", vision.num_hidden_layers):
        x = _encoder_layer(vision, graph, x, layer)

    # Each square of factor x factor patches becomes one token.
    graph.scope = "model.connector"
    x = _layer_norm(vision, graph, x, f"{_VISION}.post_layernorm")
    x = graph.op("Reshape", x, graph.ints([-1, factor, across // factor, factor * width]))
    x = graph.op("Transpose", x, perm=[0, 2, 1, 3])
    x = graph.op("Reshape", x, graph.ints([-1, factor**2 * width]))
    text_width, projection = config.text_config.hidden_size, "model.connector.modality_projection"
    x = graph.linear(x, f"{projection}.proj", factor**2 * width, text_width, bias=False)
    graph.finish(x, "image_features", ("image_tokens", text_width))
    return graph.save("vision_encoder.onnx")


def _encoder_layer(vision: VisionConfig, graph: GraphWriter, x: str, layer: str) -> str:
    graph.scope = layer
    width, inner, heads = vision.hidden_size, vision.intermediate_size, vision.num_attention_heads
    y = _layer_norm(vision, graph, x, f"{layer}.layer_norm1")
    qkv = [graph.linear(y, f"{layer}.self_attn.{name}_proj", width, width) for name in "qkv"]
    y = graph.op("com.microsoft.MultiHeadAttention", *qkv, num_heads=heads)
    x = graph.op("Add", x, graph.linear(y, f"{layer}.self_attn.out_proj", width, width))

    y = _layer_norm(vision, graph, x, f"{layer}.layer_norm2")
    y = graph.linear(y, f"{layer}.mlp.fc1", width, inner)
    y = graph.op("Gelu", y, approximate="none" if vision.hidden_act == "gelu" else "tanh")
    return graph.op("Add", x, graph.linear(y, f"{layer}.mlp.fc2", inner, width))


def _layer_norm(vision: VisionConfig, graph: GraphWriter, x: str, layer: str) -> str:
    return graph.layer_norm(x, layer, vision.hidden_size, vision.layer_norm_eps)
