"""How Qwen joins a tower to a language model whose positions go by time, height and width."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from pydantic import model_validator

from greenroom.pipeline.convert.blocks.models.language import LanguageModel
from greenroom.pipeline.convert.blocks.models.multimodal import Encoder, Multimodal
from greenroom.pipeline.convert.config import Model, ModelConfig
from greenroom.pipeline.convert.families.qwen.vision import QwenVision
from greenroom.pipeline.convert.families.text import TextConfig
from greenroom.pipeline.convert.writer import PackageWriter


class QwenVl(ModelConfig):
    default_sections: ClassVar[tuple[int, int, int]]

    text_config: TextConfig
    vision_config: QwenVision
    image_token_id: int = 151655
    tie_word_embeddings: bool = False

    @model_validator(mode="after")
    def _check_widths(self) -> Self:
        given, taken = self.vision_config.out_width, self.text_config.hidden_size
        if given != taken:
            raise ValueError(f"its tower gives {given} columns, but its hidden_size is {taken}")
        return self

    @property
    def sections(self) -> tuple[int, int, int]:
        """How many pairs of a head's columns follow time, height and width."""
        return self.text_config.rope.mrope_section or self.default_sections

    def pair_axes(self) -> tuple[int, ...]:
        """By turns, until an axis has its share. transformers does not read `mrope_interleaved`."""
        pairs = range(self.text_config.rotating // 2)
        return tuple(n % 3 if n // 3 < self.sections[n % 3] else 0 for n in pairs)

    def model(self) -> Model:
        text = self.text_config.model()
        text = replace(text, is_tied=text.is_tied or self.tie_word_embeddings)
        return _TowerIfKept(text, self.with_tower(replace(text, pair_axes=self.pair_axes())))

    def with_tower(self, text: LanguageModel) -> Multimodal:
        encoder = Encoder("image", self.image_token_id, text.width, self.vision_config.write)
        return Multimodal(text, [encoder])


@dataclass(frozen=True)
class _TowerIfKept:
    """Models that were tuned on text alone often keep the config of a tower that they dropped."""

    language: LanguageModel
    whole: Multimodal

    def write(self, package: PackageWriter) -> dict[str, Any]:
        return (self.whole if package.checkpoint.has_module("visual") else self.language).write(
            package
        )
