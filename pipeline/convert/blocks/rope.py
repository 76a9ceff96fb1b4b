"""Rotary positions: their settings, and the frequencies that follow from them."""

from typing import Any, Literal, Self

import numpy as np
from pydantic import AliasChoices, Field, PositiveFloat, PositiveInt, model_validator

from greenroom.kernels.arrays import Array
from greenroom.pipeline.package.layouts.manifest import Section

ROPE_KEYS = ("rope_scaling", "rope_parameters")  # the first that is set hides all of the other
_ORIGINAL = "original_max_position_embeddings"
_NEEDED = {"linear": ["factor"], "llama3": ["factor", "low_freq_factor", "high_freq_factor"]}


class Rope(Section):
    kind: Literal["default", "linear", "llama3"] = Field(
        "default", validation_alias=AliasChoices("rope_type", "type")
    )
    rope_theta: PositiveFloat = 10000
    partial_rotary_factor: float = 1  # unless it scales, transformers rotates a whole head anyway
    factor: PositiveFloat = 1
    low_freq_factor: float = 1
    high_freq_factor: float = 4
    original_max_position_embeddings: PositiveInt | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name in _NEEDED.get(self.kind, ()):
            if name not in self.model_fields_set:
                raise ValueError(f"{self.kind} scaling needs a {name}")
        if self.kind != "default" and self.partial_rotary_factor != 1:
            raise ValueError(f"partial_rotary_factor {self.partial_rotary_factor} cannot be scaled")
        if self.low_freq_factor > self.high_freq_factor:
            raise ValueError("low_freq_factor is above high_freq_factor")
        return self

    def frequencies(self, head_size: int, context: int) -> Array:
        """In float32, as transformers has them: far positions magnify any other rounding."""
        exponents = np.arange(0, head_size, 2, dtype=np.float32) / np.float32(head_size)
        plain: Array = 1 / (self.rope_theta ** exponents.astype(np.float64)).astype(np.float32)
        if self.kind != "llama3":
            return plain / np.float32(self.factor if self.kind == "linear" else 1)
        # Waves that turn often in the original context stay; slow ones stretch; the rest blend.
        turns = plain * (self.original_max_position_embeddings or context) / (2 * np.pi)
        kept = np.interp(turns, [self.low_freq_factor, self.high_freq_factor], [0, 1])
        scaled: Array = (plain * (kept + (1 - kept) / self.factor)).astype(np.float32)
        return scaled


def with_rope_gathered(config: dict[str, Any]) -> dict[str, Any]:
    """With all its rotary settings under one of `ROPE_KEYS`, ranked as in transformers."""

    def set_in(section: dict[str, Any], *names: str) -> dict[str, Any]:
        return {name: section[name] for name in names if section.get(name) is not None}

    key = next(filter(config.get, ROPE_KEYS), ROPE_KEYS[-1])
    rope = config.get(key) or {}
    if isinstance(rope, dict):
        if nested := [name for name, value in rope.items() if isinstance(value, dict)]:
            raise ValueError(f"{key} differs by type of layer: {', '.join(nested)}")
        fallbacks = set_in(config, "rope_theta", "partial_rotary_factor")
        rope = fallbacks | set_in(rope, *rope) | set_in(config, _ORIGINAL)
    return {name: config[name] for name in config.keys() - ROPE_KEYS} | {key: rope}
