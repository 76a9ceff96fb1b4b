"""A model's own sampling settings, which every layout spells as transformers does."""

from typing import Annotated, Any

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
)

from greenroom.pipeline.package.settings import Section

_FILTERS = {"top_k", "top_p", "min_p"}
_TRANSFORMERS_TOP_K = 50


def _neutral(*values: object) -> BeforeValidator:
    """For a setting that we do not apply: only the values that ask for nothing pass."""

    def check(value: object) -> None:
        if value not in values:
            raise ValueError(f"{value!r} would change the answer, and is not supported")

    return BeforeValidator(check)


class PlainDecoding(Section):
    """transformers' other ways to choose tokens. We apply none, so each must be off."""

    num_beams: Annotated[None, _neutral(1)] = None
    min_length: Annotated[None, _neutral(0, 1)] = None  # it counts the prompt
    min_new_tokens: Annotated[None, _neutral(0)] = None
    no_repeat_ngram_size: Annotated[None, _neutral(0)] = None
    encoder_no_repeat_ngram_size: Annotated[None, _neutral(0)] = None
    encoder_repetition_penalty: Annotated[None, _neutral(1)] = None
    typical_p: Annotated[None, _neutral(1)] = None
    top_h: Annotated[None, _neutral(1)] = None
    epsilon_cutoff: Annotated[None, _neutral(0)] = None
    eta_cutoff: Annotated[None, _neutral(0)] = None
    penalty_alpha: Annotated[None, _neutral(0)] = None
    guidance_scale: Annotated[None, _neutral(1)] = None
    bad_words_ids: Annotated[None, _neutral([])] = None
    force_words_ids: Annotated[None, _neutral([])] = None
    sequence_bias: Annotated[None, _neutral([], {})] = None
    stop_strings: Annotated[None, _neutral([])] = None
    forced_bos_token_id: Annotated[None, _neutral()] = None
    forced_eos_token_id: Annotated[None, _neutral([])] = None
    exponential_decay_length_penalty: Annotated[None, _neutral()] = None
    dola_layers: Annotated[None, _neutral()] = None
    watermarking_config: Annotated[None, _neutral()] = None
    constraints: Annotated[None, _neutral([])] = None
    token_healing: Annotated[None, _neutral(False)] = None


class Generation(PlainDecoding):
    """A manifest's `generation`, transformers' generation_config.json, and GenAI's `search`."""

    unread = "max_length"

    do_sample: bool = False
    temperature: float | None = Field(default=None, ge=0, le=100)
    top_k: int | None = Field(default=None, lt=2**31)
    top_p: float | None = Field(default=None, ge=0, le=1)
    min_p: float | None = Field(default=None, ge=0, le=1)
    repetition_penalty: float | None = Field(default=None, ge=0.01, le=100)
    max_new_tokens: int | None = Field(default=None, ge=1, lt=2**31)
    suppress_tokens: list[NonNegativeInt] | None = None
    begin_suppress_tokens: list[NonNegativeInt] | None = None

    def stated(self) -> dict[str, Any]:
        """As a request's options, with nothing added. A batch's progress is keyed by these."""
        options = self.model_dump(include=_FILTERS | {"repetition_penalty"}, exclude_none=True)
        temperature = 1.0 if self.temperature is None else self.temperature
        return options | {"temperature": temperature if self.do_sample else 0.0}

    def defaults(self) -> dict[str, Any]:
        """What a request gets where it says nothing."""
        options = self.stated()
        if self.top_k == 1:  # a way to spell "greedy", which must not disable a temperature
            options = {name: options[name] for name in options.keys() - _FILTERS}
            options["temperature"] = 0.0
        elif self.top_k is None and self.do_sample:
            options["top_k"] = _TRANSFORMERS_TOP_K
        others = {
            "max_tokens": self.max_new_tokens,
            "suppressed_tokens": self.suppress_tokens,
            "suppressed_openings": self.begin_suppress_tokens,
        }
        is_off = {name for name in _FILTERS if options.get(name, 0) <= 0}
        options = {name: value for name, value in options.items() if name not in is_off}
        return options | {name: value for name, value in others.items() if value}
