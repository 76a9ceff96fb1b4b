"""Gemma 3n: MobileNetV5 and a conformer, each of which also has some tokens of its own.

An encoder's results are *soft* tokens. Its *hard* ones, such as the end of a picture, are the last
of the vocabulary, and go from a table of its own through the same projection.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from greenroom.kernels.arrays import Array
from greenroom.pipeline.convert.blocks.models.altup import AltUpModel
from greenroom.pipeline.convert.blocks.models.features import Features
from greenroom.pipeline.convert.blocks.models.language import EMBEDS
from greenroom.pipeline.convert.blocks.models.multimodal import Encoder, Multimodal
from greenroom.pipeline.convert.blocks.norms import Norm
from greenroom.pipeline.convert.blocks.towers.mobilenet import MobileNet
from greenroom.pipeline.convert.checkpoint import Checkpoint
from greenroom.pipeline.convert.config import Config, ModelConfig
from greenroom.pipeline.convert.families.gemma.gemma3n_audio import Ear
from greenroom.pipeline.convert.families.gemma.gemma3n_text import Gemma3nText
from greenroom.pipeline.convert.writer import GraphWriter

_VISION, _AUDIO = "model.embed_vision", "model.embed_audio"


class Embedder(Config):
    hidden_size: PositiveInt
    rms_norm_eps: float = 1e-6
    vocab_offset: NonNegativeInt
    vocab_size: PositiveInt = 128

    def write_soft(self, graph: GraphWriter, x: str, name: str, width: int) -> str:
        graph.scope = name
        x = Norm("soft_embedding_norm", self.rms_norm_eps).write(graph, x, name, self.hidden_size)
        x = graph.linear(x, f"{name}.embedding_projection", self.hidden_size, width)
        return Norm(None, self.rms_norm_eps).write(graph, x, name, width)

    def hard(self, checkpoint: Checkpoint, name: str, width: int, tokens: range) -> Array:
        """[tokens, width]"""

        def read(part: str, *shape: int) -> Array:
            return checkpoint.tensor(f"{name}.{part}.weight", shape).astype(np.float32)

        def unit(x: Array) -> Array:
            squares: Array = np.mean(x * x, axis=1, keepdims=True)
            return x / np.sqrt(squares + self.rms_norm_eps)

        table = read("embedding", self.vocab_size, self.hidden_size)
        rows = unit(table[[token - self.vocab_offset for token in tokens]])
        rows *= read("hard_embedding_norm", self.hidden_size)
        return unit(rows @ read("embedding_projection", width, self.hidden_size).T)


class Vision(MobileNet, Embedder):
    vocab_offset: NonNegativeInt = 262144


class Audio(Ear, Embedder):
    vocab_offset: NonNegativeInt = 262272


@dataclass(frozen=True, kw_only=True)
class Language(AltUpModel):
    hard_tokens: Sequence[tuple[str, Embedder, range]]  # one after another, up to the last token

    def embed(
        self, graph: GraphWriter, tokens: str, features: Sequence[Features]
    ) -> dict[str, str]:
        op, x = graph.op, super().embed(graph, tokens, ())[EMBEDS]
        checkpoint, parts = graph.package.checkpoint, self.hard_tokens
        rows = np.vstack(
            [each.hard(checkpoint, name, self.width, ids) for name, each, ids in parts]
        )
        # Row 0 serves the text's tokens, which do not take it.
        table = graph.constant("hard tokens", np.pad(rows, [(1, 0), (0, 0)]))
        last_of_text = graph.ints(self.vocab_size - len(rows) - 1)
        entry = op("Max", op("Sub", tokens, last_of_text), graph.ints(0))
        is_text = op("Unsqueeze", op("Equal", entry, graph.ints(0)), graph.ints([2]))
        x = op("Where", is_text, x, op("Gather", table, entry))
        for each in features:
            x = each.over(graph, x, tokens)
        return {EMBEDS: x}


class Gemma3n(ModelConfig):
    text_config: Gemma3nText = Field(default={}, validate_default=True)
    vision_config: Vision = Vision()
    audio_config: Audio = Audio()
    vision_soft_tokens_per_image: PositiveInt = 256
    audio_soft_tokens_per_image: int = Field(188, ge=1, le=4096)
    image_token_id: int = 262145
    audio_token_id: int = 262273
    tie_word_embeddings: bool = True

    @model_validator(mode="after")
    def _check_tokens(self) -> Self:
        if self.vision_config.tokens != self.vision_soft_tokens_per_image:
            raise ValueError("vision_soft_tokens_per_image is not what the vision model gives")
        for _, embedder, tokens in self._hard_tokens:
            if len(tokens) > embedder.vocab_size:
                raise ValueError(f"{len(tokens)} tokens follow a vocab_offset, over its vocab_size")
        return self

    @property
    def _hard_tokens(self) -> list[tuple[str, Embedder, range]]:
        vision, audio, end = self.vision_config, self.audio_config, self.text_config.vocab_size
        return [
            (_VISION, vision, range(vision.vocab_offset, min(audio.vocab_offset, end))),
            (_AUDIO, audio, range(audio.vocab_offset, end)),
        ]

    def model(self) -> Multimodal:
        plain = replace(self.text_config.model(), is_tied=self.tie_word_embeddings)
        text = Language(**vars(plain), hard_tokens=self._hard_tokens)
        encoders = [Encoder("image", self.image_token_id, text.width, self._see)]
        if self.audio_config.vocab_offset < text.vocab_size:  # or else no token can pad a sound
            encoders.append(Encoder("audio", self.audio_token_id, text.width, self._hear))
        return Multimodal(text, encoders)

    def _see(self, graph: GraphWriter) -> str:
        vision, towers = self.vision_config, ["model.vision_tower.timm_model", "model.vision_tower"]
        x = vision.write(graph, graph.package.checkpoint.find(towers, having="blocks"))
        x = graph.op("Mul", x, graph.number(vision.hidden_size**0.5))
        return vision.write_soft(graph, x, _VISION, self.text_config.hidden_size)

    def _hear(self, graph: GraphWriter) -> str:
        """Every sound takes as many tokens. The vocabulary's last one fills those after its end."""
        audio, op, ints = self.audio_config, graph.op, graph.ints
        width, end = self.text_config.hidden_size, self.text_config.vocab_size
        x, is_real = audio.write(graph, "model.audio_tower")
        last = audio.hard(graph.package.checkpoint, _AUDIO, width, range(end - 1, end))
        padding = graph.constant("audio padding", last)
        x = audio.write_soft(graph, x, _AUDIO, width)
        x = op("Where", op("Unsqueeze", is_real, ints([2])), x, padding)
        spare = op("Sub", ints([self.audio_soft_tokens_per_image]), op("Shape", x, start=1, end=2))
        shape = op("Concat", op("Shape", x, end=1), spare, ints([width]), axis=0)
        x = op("Concat", x, op("Expand", padding, shape), axis=1)
        return op("Reshape", x, ints([-1, width]))
