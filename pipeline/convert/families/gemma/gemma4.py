"""Gemma 4: an eye, perhaps an ear, and in the large ones, pictures whose tokens see each other."""

from dataclasses import replace
from functools import partial

from pydantic import Field

from greenroom.pipeline.convert.blocks.models.language import LanguageModel
from greenroom.pipeline.convert.blocks.models.multimodal import Encoder, Multimodal
from greenroom.pipeline.convert.blocks.norms import Norm
from greenroom.pipeline.convert.blocks.spans import Spans
from greenroom.pipeline.convert.config import ModelConfig
from greenroom.pipeline.convert.families.gemma.gemma4_audio import Audio
from greenroom.pipeline.convert.families.gemma.gemma4_text import Gemma4Text
from greenroom.pipeline.convert.families.gemma.gemma4_vision import Vision
from greenroom.pipeline.convert.writer import GraphWriter

_MOST_PICTURE_TOKENS = 1120  # the largest budget that its processor may be given


class Gemma4(ModelConfig):
    text_config: Gemma4Text = Field(default={}, validate_default=True)
    vision_config: Vision | None = None
    audio_config: Audio | None = None
    image_token_id: int = 258880
    audio_token_id: int = 258881
    video_token_id: int = 258884
    tie_word_embeddings: bool = True

    def model(self) -> LanguageModel | Multimodal:
        width, encoders = self.text_config.hidden_size, []
        if self.vision_config:
            see = partial(self._project, self.vision_config, "model.embed_vision")
            encoders.append(Encoder("image", self.image_token_id, width, see))
        if self.audio_config:
            hear = partial(self._project, self.audio_config, "model.embed_audio")
            encoders.append(Encoder("audio", self.audio_token_id, width, hear))
        text = self._language()
        return Multimodal(text, encoders) if encoders else text

    def _language(self) -> LanguageModel:
        config, pictured = self.text_config, (self.image_token_id, self.video_token_id)
        text = replace(config.model(), is_tied=self.tie_word_embeddings)
        if text.per_layer:
            placeholders = (*pictured, self.audio_token_id)
            table = replace(text.per_layer, replaced=placeholders, stand_in=config.pad_token_id)
            text = replace(text, per_layer=table)
        if not (self.vision_config and config.use_bidirectional_attention):
            return text
        spans = Spans(pictured, min(_MOST_PICTURE_TOKENS, text.context))
        layers = [
            replace(layer, mixer=replace(config.mixer(n), spans=spans))
            if config.slides(n)
            else layer
            for n, layer in enumerate(text.layers)
        ]
        return replace(text, layers=layers)

    def _project(self, tower: Vision | Audio, name: str, graph: GraphWriter) -> str:
        x, width = tower.write(graph), self.text_config.hidden_size
        graph.scope = name
        x = Norm(None, tower.rms_norm_eps).write(graph, x, name, tower.width)
        return graph.linear(x, f"{name}.embedding_projection", tower.width, width, bias=False)
