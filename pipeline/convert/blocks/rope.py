"""Rotary positions: their settings, and the frequencies that follow from them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
from pydantic import AliasChoices, Field, PositiveFloat, PositiveInt, model_validator

from greenroom.kernels.arrays import Array
from greenroom.pipeline.convert.writer import GraphWriter
from greenroom.pipeline.package.settings import Section

ROPE_KEYS = ("rope_scaling", "rope_parameters")  # the first that is set hides all of the other
_ORIGINAL = "original_max_position_embeddings"
_NEEDED = {
    "linear": ["factor"],
    "llama3": ["factor", "low_freq_factor", "high_freq_factor"],
    "longrope": ["short_factor", "long_factor"],
}


@dataclass(frozen=True)
class Rotation:
    """Column n of a head turns with column n + pairs. Those past `width` stay."""

    frequencies: tuple[float, ...]
    gain: float = 1  # of cos and sin
    # For every position of a sequence that is longer than `longest_short`.
    long_frequencies: tuple[float, ...] = ()
    longest_short: int = 0

    @property
    def width(self) -> int:
        return 2 * len(self.frequencies)

    def write_waves(self, graph: GraphWriter, positions: str, is_long: str = "") -> list[str]:
        """cos and sin, from float positions whose last axis has one for each pair, or for all."""
        name = f"{positions} frequencies in {graph.scope}"
        frequencies = graph.constant(name, np.array(self.frequencies, np.float32))
        if is_long:
            long = graph.constant(f"long {name}", np.array(self.long_frequencies, np.float32))
            frequencies = graph.op("Where", is_long, long, frequencies)
        angles = graph.op("Mul", positions, frequencies)
        waves = [graph.op(wave, angles) for wave in ("Cos", "Sin")]
        return [graph.op("Mul", w, graph.number(self.gain)) if self.gain != 1 else w for w in waves]


@dataclass(frozen=True)
class QueryGain:
    """Queries grow with the logarithm of how many whole periods lie before them."""

    rate: float
    period: int

    def write(self, graph: GraphWriter, positions: str) -> str:
        op, one = graph.op, graph.number(1)
        periods = op("Floor", op("Div", positions, graph.number(self.period)))
        return op(
            "Add", op("Mul", op("Log", op("Add", periods, one)), graph.number(self.rate)), one
        )


class Rope(Section):
    kind: Literal["default", "mrope", "linear", "llama3", "yarn", "longrope", "proportional"] = (
        Field("default", validation_alias=AliasChoices("rope_type", "type"))
    )
    rope_theta: PositiveFloat = 10000
    partial_rotary_factor: float = Field(1, gt=0, le=1)
    mrope_section: tuple[int, int, int] | None = None
    factor: PositiveFloat | None = None
    original_max_position_embeddings: PositiveInt | None = None
    # llama3
    low_freq_factor: float = 1
    high_freq_factor: float = 4
    # longrope
    short_factor: tuple[PositiveFloat, ...] = ()
    long_factor: tuple[PositiveFloat, ...] = ()
    # yarn, and the first for longrope too
    attention_factor: float | None = None
    beta_fast: PositiveFloat = 32
    beta_slow: PositiveFloat = 1
    mscale: float = 0
    mscale_all_dim: float = 0
    truncate: bool = True

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name in _NEEDED.get(self.kind, ()):
            if name not in self.model_fields_set:
                raise ValueError(f"{self.kind} scaling needs a {name}")
        if self.low_freq_factor > self.high_freq_factor:
            raise ValueError("low_freq_factor is above high_freq_factor")
        if self.kind == "yarn" and self.rope_theta == 1:
            raise ValueError("a rope_theta of 1 cannot be scaled by YaRN")
        if self.kind == "longrope" and self.original_max_position_embeddings == 1:
            raise ValueError(f"an {_ORIGINAL} of 1 cannot be scaled by LongRoPE")
        return self

    @property
    def is_scaled(self) -> bool:
        return self.kind not in ("default", "mrope", "proportional")

    def rotation(self, width: int, context: int) -> Rotation:
        """Of a head's first `width` columns.

        In float32, as transformers has it: far positions magnify any other rounding.
        """
        exponents = np.arange(0, width, 2, dtype=np.float32) / np.float32(width)
        periods = (self.rope_theta ** exponents.astype(np.float64)).astype(np.float32)
        plain: Array = 1 / periods
        original = self.original_max_position_embeddings or context
        factor, gain = self.factor or context / original, 1.0
        # Waves that turn often in the original context stay; slow ones stretch; the rest blend.
        match self.kind:
            case "linear":
                scaled = plain / np.float32(factor)
            case "proportional":  # only the fastest pairs turn
                turns = np.arange(len(plain)) < self.partial_rotary_factor * width // 2
                scaled = plain * turns / np.float32(self.factor or 1)
            case "llama3":
                turns = plain * original / (2 * np.pi)
                kept = np.interp(turns, [self.low_freq_factor, self.high_freq_factor], [0, 1])
                scaled = plain * (kept + (1 - kept) / factor)
            case "yarn":
                kept = np.interp(np.arange(len(plain)), self._blended(width, original), [1, 0])
                scaled, gain = plain * (kept + (1 - kept) / factor), self._yarn_gain(factor)
            case "longrope":
                short, long = (
                    tuple((1 / (np.array(factors, np.float32) * periods)).tolist())
                    for factors in (self.short_factor, self.long_factor)
                )
                gain = math.sqrt(1 + math.log(max(factor, 1), original))
                gain = gain if self.attention_factor is None else self.attention_factor
                return Rotation(short, gain, long if original < context else (), original)
            case _:
                scaled = plain
        return Rotation(tuple(scaled.astype(np.float32).tolist()), gain)

    def _blended(self, width: int, original: int) -> tuple[float, float]:
        """The pairs whose waves turn `beta_fast` and `beta_slow` times in the original context."""
        first, last = (
            width / 2 * math.log(original / (math.tau * turns), self.rope_theta)
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, width - 1)
        return first, last if last != first else last + 0.001

    def _yarn_gain(self, factor: float) -> float:
        if self.attention_factor is not None:
            return self.attention_factor
        growth = math.log(max(factor, 1)) / 10
        if self.mscale and self.mscale_all_dim:
            return (1 + growth * self.mscale) / (1 + growth * self.mscale_all_dim)
        return 1 + growth


def with_rope_gathered(config: dict[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """With all its rotary settings under one of `ROPE_KEYS`, ranked as in transformers."""

    def set_in(section: dict[str, Any], *names: str) -> dict[str, Any]:
        return {name: section[name] for name in names if section.get(name) is not None}

    key = next(filter(config.get, ROPE_KEYS), ROPE_KEYS[-1])
    rope = config.get(key) or {}
    if isinstance(rope, dict):
        if nested := [name for name, value in rope.items() if isinstance(value, dict)]:
            raise ValueError(f"{key} differs by type of layer: {', '.join(nested)}")
        fallbacks = set_in(config, "rope_theta", "partial_rotary_factor")
        rope = {**defaults, **fallbacks, **set_in(rope, *rope), **set_in(config, _ORIGINAL)}
    return {name: config[name] for name in config.keys() - ROPE_KEYS} | {key: rope}
