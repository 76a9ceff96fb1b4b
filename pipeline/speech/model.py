"""A package as a speech model: what to ask it about a window, and how to read its answer."""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from statistics import fmean

from pydantic import Field, NonNegativeInt, PositiveInt

from greenroom.pipeline.decode.sampling.settings import MAX_TOP_LOGPROBS, Sampling
from greenroom.pipeline.errors import InputError, ModelError
from greenroom.pipeline.files import is_file
from greenroom.pipeline.package.layouts.completion import read_as
from greenroom.pipeline.package.layouts.manifest import Section
from greenroom.pipeline.package.spec import PipelineSpec, Tensors
from greenroom.pipeline.prompt.builder import Media, Prompt
from greenroom.pipeline.prompt.text.tokenizer import Tokenizer
from greenroom.pipeline.request import Request
from greenroom.pipeline.results import Result
from greenroom.pipeline.speech.features import LogMel
from greenroom.pipeline.speech.segments import Segmenter
from greenroom.pipeline.speech.windows import Window

_GENERATION_CONFIG = "generation_config.json"
_OVERRIDING_BIAS = 100
# Faster than speech in any script, so an answer that needs more is repeating itself.
_MAX_TOKENS_PER_SECOND, _SPARE_TOKENS = 30, 16


class ControlTokens(Section):
    """The keys are those of `generation_config.json`."""

    decoder_start_token_id: NonNegativeInt
    no_timestamps_token_id: PositiveInt
    lang_to_id: dict[str, NonNegativeInt] = Field(
        default_factory=dict
    )  # none: it knows only English
    task_to_id: dict[str, NonNegativeInt] = Field(default_factory=dict)
    suppress_tokens: list[NonNegativeInt] = Field(default_factory=list)
    begin_suppress_tokens: list[NonNegativeInt] = Field(default_factory=list)
    max_initial_timestamp_index: NonNegativeInt | None = None

    @property
    def no_speech(self) -> int:
        return self.no_timestamps_token_id - 1

    @property
    def first_timestamp(self) -> int:
        return self.no_timestamps_token_id + 1

    @property
    def highest(self) -> int:
        named = (*self.lang_to_id.values(), *self.task_to_id.values(), self.decoder_start_token_id)
        return max(self.first_timestamp, *named, *self.suppress_tokens, *self.begin_suppress_tokens)


@dataclass(frozen=True)
class Impression:
    """What a model makes of a window before it writes a word."""

    language: str
    no_speech: float  # a probability


class SpeechModel:
    def __init__(self, spec: PipelineSpec) -> None:
        encoder = next((c for c in spec.order if c.modality == "audio"), None)
        if encoder is None or encoder.name not in spec.feeders(spec.decoder_name):
            raise InputError("this model cannot transcribe: no audio encoder feeds its decoder")
        if not (spec.tokenizer and spec.eos_tokens and is_file(spec.folder / _GENERATION_CONFIG)):
            needs = f"a tokenizer, an end-of-text token and its checkpoint's {_GENERATION_CONFIG}"
            raise ModelError(f"to transcribe, {spec.folder} needs {needs}")
        self.tokens = read_as(ControlTokens, spec.folder, _GENERATION_CONFIG)
        self.features = read_as(LogMel, spec.folder, "preprocessor_config.json")
        self._languages = {name.strip("<|>"): t for name, t in self.tokens.lang_to_id.items()}
        self._stop_tokens = list(spec.eos_tokens)
        self._encoder = encoder

        if self.tokens.highest >= spec.vocab_size:
            raise ModelError(f"{_GENERATION_CONFIG} names a token outside the vocabulary")
        if self._languages and "transcribe" not in self.tokens.task_to_id:
            raise ModelError(f"{_GENERATION_CONFIG} has languages, but no task `transcribe`")
        shape = self.features.shape
        if [port.admits(shape) for port in encoder.inputs.values()] != [True]:
            raise ModelError(f"{encoder.name} does not take just features of {list(shape)}")

    def checked_language(self, language: str | None) -> str | None:
        """None leaves it to be detected."""
        known = sorted(self._languages) or ["en"]
        if language is None:
            return None if self._languages else "en"
        if (code := str(language).lower()) not in known:
            raise InputError(f"language: this model has no {language!r}; it has {' '.join(known)}")
        return code

    def probe(self, window: Window) -> Request:
        """Asks for one token, which tells the language and whether anyone speaks at all."""
        sampling = Sampling(
            max_tokens=1,
            logit_bias=dict.fromkeys(self._languages.values(), _OVERRIDING_BIAS),
            logprobs=MAX_TOP_LOGPROBS,
        )
        return self._request(window, [self.tokens.decoder_start_token_id], sampling)

    def impression(self, probed: Result) -> Impression:
        first = (probed.logprobs or [])[0]
        likeliest = dict(zip(first["top_tokens"], first["top_logprobs"], strict=True))
        languages = (code for code, token in self._languages.items() if token == first["token"])
        no_speech = math.exp(likeliest.get(self.tokens.no_speech, -math.inf))
        return Impression(next(languages, "en"), no_speech)

    def segmenter(self, tokenizer: Tokenizer) -> Segmenter:
        # A timestamp counts the encoder's positions, each of which covers two frames.
        step = 2 * self.features.hop_length / self.features.sampling_rate
        decode = partial(tokenizer.compiled.decode, skip_special_tokens=True)
        return Segmenter(self.tokens.first_timestamp, step, decode)

    def transcription(self, window: Window, language: str) -> Request:
        """Any window but a whole recording needs timestamps, to tell where the next begins."""
        tokens = self.tokens
        prompt = [tokens.decoder_start_token_id]
        if self._languages:
            prompt += [self._languages[language], tokens.task_to_id["transcribe"]]
        sampling = Sampling(
            max_tokens=_SPARE_TOKENS + round(window.seconds * _MAX_TOKENS_PER_SECOND),
            logprobs=0,
            stop_tokens=self._stop_tokens,
            suppressed_tokens=tokens.suppress_tokens,
            suppressed_openings=tokens.begin_suppress_tokens,
        )
        if window.is_whole:
            return self._request(window, [*prompt, tokens.no_timestamps_token_id], sampling)

        latest = tokens.max_initial_timestamp_index
        rules = {
            "suppressed_tokens": [*tokens.suppress_tokens, tokens.no_timestamps_token_id],
            "first_timestamp": tokens.first_timestamp,
            "latest_opening": None if latest is None else tokens.first_timestamp + latest,
        }
        return self._request(window, prompt, sampling.model_copy(update=rules))

    def _request(self, window: Window, input_ids: list[int], sampling: Sampling) -> Request:
        def feeds() -> Iterator[Tensors]:
            [(name, port)] = self._encoder.inputs.items()
            yield {name: self.features.of(window.samples).astype(port.dtype, copy=False)}

        digest = hashlib.sha256(b"window:" + window.samples.tobytes()).digest()
        media = Media(self._encoder, digest, start=0, parts=1, feeds=feeds)
        return Request(Prompt(input_ids, [media]), [sampling], stop=[], keep_special_tokens=False)


def confidence(answer: Result) -> float:
    """The geometric mean of its tokens' probabilities."""
    return math.exp(fmean(entry["logprob"] for entry in answer.logprobs or ()))
