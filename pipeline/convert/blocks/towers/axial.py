"""The config of a tower that rotates by each patch's row and column."""

from typing import Any, ClassVar, Literal

from pydantic import AliasChoices, Field, model_validator

from greenroom.pipeline.convert.blocks.rope import ROPE_KEYS, Rope, with_rope_gathered
from greenroom.pipeline.convert.config import Config
from greenroom.pipeline.package.settings import spelled


class _AxialRope(Rope):
    kind: Literal["default", "axial"] = spelled("axial", "rope_type", "type")  # type: ignore[assignment]


class AxialConfig(Config):
    rope_defaults: ClassVar[dict[str, Any]] = {}

    rope: _AxialRope = Field(validation_alias=AliasChoices(*ROPE_KEYS))

    @model_validator(mode="before")
    @classmethod
    def _gather_rope(cls, config: Any) -> Any:
        return with_rope_gathered(config, cls.rope_defaults) if isinstance(config, dict) else config
