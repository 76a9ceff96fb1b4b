"""Gemma 3: SigLIP's patches, averaged in squares, which see each other in every layer."""

import math
from dataclasses import replace
from typing import Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from greenroom.pipeline.convert.blocks.attention import Attention
from greenroom.pipeline.convert.blocks.models.multimodal import Encoder, Multimodal
from greenroom.pipeline.convert.blocks.norms import Norm
from greenroom.pipeline.convert.blocks.spans import Spans
from greenroom.pipeline.convert.blocks.towers.siglip import Siglip
from greenroom.pipeline.convert.config import LayerCount, ModelConfig
from greenroom.pipeline.convert.families.gemma.common import GemmaText
from greenroom.pipeline.convert.writer import GraphWriter
from greenroom.pipeline.package.settings import spelled

_TOWERS = [f"{root}vision_tower{own}" for root in ("", "model.") for own in (".vision_model", "")]


class Gemma3Text(GemmaText):
    """transformers does not apply `attn_logit_softcapping`, which is left over from Gemma 2."""

    norm_offset = 1

    vocab_size: PositiveInt = 262208
    hidden_size: PositiveInt = 2304
    intermediate_size: PositiveInt = 9216
    num_hidden_layers: LayerCount = 26
    num_key_value_heads: PositiveInt | None = 4
    query_pre_attn_scalar: PositiveFloat = 256
    use_bidirectional_attention: Literal[False] = False

    def mixer(self, layer: int) -> Attention:
        scale = self.query_pre_attn_scalar**-0.5
        return self.attention(has_bias=self.attention_bias, scale=scale, **self.reach(layer))


class Vision(Siglip):
    model_type: Literal["siglip_vision_model"] = "siglip_vision_model"


class Gemma3(ModelConfig):
    text_config: Gemma3Text = Field(default={}, validate_default=True)
    vision_config: Vision = Vision()
    mm_tokens_per_image: PositiveInt = 256
    image_token_id: int = spelled(262144, "image_token_id", "image_token_index")
    tie_word_embeddings: bool = True

    @model_validator(mode="after")
    def _check_squares(self) -> Self:
        if not self._square:
            raise ValueError("mm_tokens_per_image is more than a picture has patches")
        return self

    @property
    def _square(self) -> int:
        """The side, in patches, of what one token averages."""
        return self.vision_config.patches_across // math.isqrt(self.mm_tokens_per_image)

    def model(self) -> Multimodal:
        config, text = self.text_config, self.text_config.model()
        tokens = (self.vision_config.patches_across // self._square) ** 2
        spans = Spans((self.image_token_id,), tokens)
        layers = [
            replace(layer, mixer=replace(config.mixer(number), spans=spans))
            for number, layer in enumerate(text.layers)
        ]
        # transformers caps the logits of the language model alone, and not of this one.
        text = replace(text, layers=layers, is_tied=self.tie_word_embeddings, logit_cap=None)
        return Multimodal(text, [Encoder("image", self.image_token_id, text.width, self._see)])

    def _see(self, graph: GraphWriter) -> str:
        vision, checkpoint, op = self.vision_config, graph.package.checkpoint, graph.op
        width, across, square = vision.hidden_size, vision.patches_across, [self._square] * 2
        graph.scope = checkpoint.find(["multi_modal_projector", "model.multi_modal_projector"])
        x = vision.write(graph, checkpoint.find(_TOWERS, having="encoder"))
        x = op("Reshape", op("Transpose", x, perm=[0, 2, 1]), graph.ints([0, 0, across, across]))
        x = op("AveragePool", x, kernel_shape=square, strides=square)
        x = op("Reshape", op("Transpose", x, perm=[0, 2, 3, 1]), graph.ints([-1, width]))
        norm = Norm("mm_soft_emb_norm", vision.layer_norm_eps, offset=1)
        x = norm.write(graph, x, graph.scope, width)
        shape = width, self.text_config.hidden_size
        return op("MatMul", x, graph.weight(f"{graph.scope}.mm_input_projection_weight", shape))
