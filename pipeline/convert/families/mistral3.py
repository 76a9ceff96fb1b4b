"""Mistral 3: Pixtral's patches, joined in squares, for a Mistral or a Ministral 3."""

from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Self

from pydantic import Discriminator, PositiveInt, Tag, model_validator

from greenroom.pipeline.convert.blocks.ffn import ACTIVATIONS, ActivationName
from greenroom.pipeline.convert.blocks.models.multimodal import Encoder, Multimodal
from greenroom.pipeline.convert.blocks.towers.pixtral import Pixtral
from greenroom.pipeline.convert.config import ModelConfig
from greenroom.pipeline.convert.families.mistral import Ministral3, Mistral
from greenroom.pipeline.convert.writer import GraphWriter
from greenroom.pipeline.package.settings import spelled


def model_type(config: Any) -> str:
    return str(config.get("model_type", "mistral")) if isinstance(config, dict) else "mistral"


Text = Annotated[Mistral, Tag("mistral")] | Annotated[Ministral3, Tag("ministral3")]


class Mistral3(ModelConfig):
    vision_config: Pixtral
    text_config: Annotated[Text, Discriminator(model_type)]
    image_token_id: int = spelled(10, "image_token_id", "image_token_index")
    vision_feature_layer: int = -1
    spatial_merge_size: PositiveInt = 2
    projector_hidden_act: ActivationName = "gelu"
    multimodal_projector_bias: bool = False
    tie_word_embeddings: bool = True

    @model_validator(mode="after")
    def _check_layer(self) -> Self:
        layers = self.vision_config.num_hidden_layers
        if not -layers - 1 <= self.vision_feature_layer <= layers:
            raise ValueError(f"vision_feature_layer is not one of the tower's {layers}")
        return self

    def model(self) -> Multimodal:
        text = replace(self.text_config.model(), is_tied=self.tie_word_embeddings)
        return Multimodal(text, [Encoder("image", self.image_token_id, text.width, self._see)])

    def _see(self, graph: GraphWriter) -> str:
        text, vision, op, ints = self.text_config, self.vision_config, graph.op, graph.ints
        side, width, find = (
            self.spatial_merge_size,
            vision.hidden_size,
            graph.package.checkpoint.find,
        )
        projector = graph.scope = find(["multi_modal_projector", "model.multi_modal_projector"])
        layers, across = vision.write(graph, find(["vision_tower", "model.vision_tower"]))
        x = text.norm("norm").write(graph, layers[self.vision_feature_layer], projector, width)

        # A token's row has each channel's square in turn.
        columns = op("Div", across, ints(side))
        x = op("Reshape", x, op("Concat", ints([-1, side]), columns, ints([side, width]), axis=0))
        x = op("Reshape", op("Transpose", x, perm=[0, 2, 4, 1, 3]), ints([-1, width * side**2]))
        x = graph.linear(x, f"{projector}.patch_merger.merging_layer", width * side**2, width)

        linear = partial(graph.linear, bias=self.multimodal_projector_bias)
        x = linear(x, f"{projector}.linear_1", width, text.hidden_size)
        x = ACTIVATIONS[self.projector_hidden_act](graph, x)
        return linear(x, f"{projector}.linear_2", text.hidden_size, text.hidden_size)
