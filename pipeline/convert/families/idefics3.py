"""Idefics3 (SmolVLM) and SmolVLM2: SigLIP's patches, joined in squares, for a Llama."""

from dataclasses import replace
from typing import Literal, Self

from pydantic import PositiveInt, model_validator

from greenroom.pipeline.convert.blocks.models.multimodal import Encoder, Multimodal
from greenroom.pipeline.convert.blocks.towers.siglip import Siglip
from greenroom.pipeline.convert.config import ModelConfig
from greenroom.pipeline.convert.families.llama import Llama
from greenroom.pipeline.convert.writer import GraphWriter


class Vision(Siglip):
    hidden_size: PositiveInt = 1152
    num_attention_heads: PositiveInt = 16
    patch_size: PositiveInt = 32


class Text(Llama):
    model_type: Literal["llama"] = "llama"


class Idefics3(ModelConfig):
    vision_config: Vision
    text_config: Text
    image_token_id: int = 128257
    scale_factor: PositiveInt = 2
    tie_word_embeddings: bool = False

    @model_validator(mode="after")
    def _check_squares(self) -> Self:
        if self.vision_config.patches_across % self.scale_factor:
            raise ValueError("scale_factor does not divide a tile's patches into squares")
        return self

    def model(self) -> Multimodal:
        text = replace(self.text_config.model(), is_tied=self.tie_word_embeddings)
        return Multimodal(text, [Encoder("image", self.image_token_id, text.width, self._see)])

    def _see(self, graph: GraphWriter) -> str:
        """Tiles are always whole squares, so there is no patch mask and positions are fixed."""
        vision, factor = self.vision_config, self.scale_factor
        line, graph.scope = factor * vision.hidden_size, "model.connector"
        x = vision.write(graph, "model.vision_model")
        x = graph.op("Reshape", x, graph.ints([-1, factor, vision.patches_across // factor, line]))
        x = graph.op("Transpose", x, perm=[0, 2, 1, 3])
        x = graph.op("Reshape", x, graph.ints([-1, factor * line]))
        projection = "model.connector.modality_projection.proj"
        return graph.linear(x, projection, factor * line, self.text_config.hidden_size, bias=False)
