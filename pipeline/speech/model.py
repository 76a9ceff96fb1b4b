"""A package as a speech model: what to ask it about a window, and how to read its answer."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from greenroom.pipeline.decode.sampling.settings import Sampling
from greenroom.pipeline.errors import InputError, ModelError
from greenroom.pipeline.files import is_file
from greenroom.pipeline.package.spec import PipelineSpec, Tensors
from greenroom.pipeline.prompt.builder import Media, Prompt
from greenroom.pipeline.prompt.text.tokenizer import Tokenizer
from greenroom.pipeline.request import Request
from greenroom.pipeline.results import Result
from greenroom.pipeline.speech.config import GENERATION_CONFIG, SpeechConfig
from greenroom.pipeline.speech.features import LogMel
from greenroom.pipeline.speech.languages import language_code
from greenroom.pipeline.speech.options import SpeechOptions
from greenroom.pipeline.speech.segments import Segmenter
from greenroom.pipeline.speech.timing import Timer
from greenroom.pipeline.speech.windows import Window

_OVERRIDING_BIAS = 100.0
# Faster than speech in any script, so an answer that needs more is repeating itself.
_MAX_TOKENS_PER_SECOND, _SPARE_TOKENS = 30, 16
_LAST_WORD = 0.5  # seconds; less speech than this may be only the end of one


@dataclass(frozen=True)
class Brief:
    """What a prompt tells the model about a recording."""

    language: str | None  # None until it has been detected
    task: list[int]  # the tokens after the language
    names_language: bool = True
    prompt: list[int] = field(default_factory=list)  # the tokens before the start token
    is_aligned: bool = False


class SpeechModel:
    def __init__(self, spec: PipelineSpec) -> None:
        encoder = next((c for c in spec.order if c.modality == "audio"), None)
        if encoder is None or encoder.name not in spec.feeders(spec.decoder_name):
            raise InputError("this model cannot transcribe: no audio encoder feeds its decoder")
        if not (spec.tokenizer and spec.eos_tokens and is_file(spec.folder / GENERATION_CONFIG)):
            needs = f"a tokenizer, an end-of-text token and its checkpoint's {GENERATION_CONFIG}"
            raise ModelError(f"to transcribe, {spec.folder} needs {needs}")
        self.config = SpeechConfig.read(spec.folder)
        self.features = LogMel.read(spec.folder)
        self.stop_tokens = list(spec.eos_tokens)
        self._languages = {
            name.strip("<|>").lower(): t for name, t in self.config.lang_to_id.items()
        }
        self._codes = {token: code for code, token in self._languages.items()}
        self._encoder = encoder
        self._spec = spec
        # A timestamp counts the encoder's positions, each of which covers two frames.
        self._step = 2 * self.features.frame_seconds

        if self.config.highest_token >= spec.vocab_size:
            raise ModelError(f"{GENERATION_CONFIG} names a token outside the vocabulary")
        shape = self.features.shape
        if [port.admits(shape) for port in encoder.inputs.values()] != [True]:
            raise ModelError(f"{encoder.name} does not take just features of {list(shape)}")
        try:
            self._default = self._default_brief()
        except InputError as error:
            raise ModelError(f"{GENERATION_CONFIG}: {error}") from None

    def brief(self, options: SpeechOptions) -> Brief:
        """Raises all that the model can tell is wrong with the options."""
        alignment = self._spec.io.alignment
        if options.word_timestamps and isinstance(alignment, str):
            raise InputError(f"word_timestamps: this model cannot time its words, as {alignment}")
        is_aligned = options.needs_words and not isinstance(alignment, str)
        prompt = self._prompt(options.prompt)
        return replace(self._opening(options), prompt=prompt, is_aligned=is_aligned)

    def translates(self, options: SpeechOptions) -> bool:
        return self.config.task_to_id.get("translate") in self._opening(options).task

    @property
    def encoded_bytes(self) -> int:
        """Of one window, as far as the encoder's outputs state their sizes."""
        ports = self._encoder.outputs.values()
        return sum(p.dtype.itemsize * math.prod(filter(None, p.shape or ())) for p in ports)

    def prompt_about(self, window: Window, input_ids: Iterable[int] = ()) -> Prompt:
        def feeds() -> Iterator[Tensors]:
            [(name, port)] = self._encoder.inputs.items()
            features = self.features.of(window.loudness.levelled(window.samples))
            yield {name: features.astype(port.dtype, copy=False)}

        media = Media(self._encoder, window.digest, start=0, parts=1, feeds=feeds)
        return Prompt([*input_ids], [media])

    def language_probe(self, window: Window) -> Request:
        return self._probe(window, self._codes)

    def language(self, probed: Result) -> str:
        return self._codes[probed.tokens[0]]

    def no_speech_probe(self, window: Window) -> Request:
        return self._probe(window, [self.config.no_speech])

    def no_speech(self, probed: Result) -> float:
        """The probability that nobody speaks."""
        return math.exp((probed.logprobs or [])[0]["logprob"])

    @cached_property
    def segmenter(self) -> Segmenter:
        decode = partial(self._tokenizer.compiled.decode, skip_special_tokens=True)
        return Segmenter(self.config.first_timestamp, self._step, decode)

    @cached_property
    def timer(self) -> Timer:
        def spelling(token: int) -> bytes:
            is_text = token < self.config.first_timestamp and token not in tokenizer.special_ids
            return tokenizer.spelling(token) if is_text else b""

        tokenizer = self._tokenizer
        return Timer(spelling, self._step)

    def transcription(self, window: Window, brief: Brief, temperature: float) -> Request:
        """Any window but a whole recording needs timestamps, to tell where the next begins."""
        config = self.config
        prompt = [config.decoder_start_token_id, *brief.task]
        if brief.names_language and brief.language:
            prompt.insert(1, self._languages[brief.language])
        prompt = brief.prompt + prompt
        frames = max(1, math.ceil(window.seconds / self.features.frame_seconds) // 2)
        plausible = _SPARE_TOKENS + round(window.seconds * _MAX_TOKENS_PER_SECOND)
        sampling = Sampling(
            max_tokens=min(plausible, config.max_new_tokens or config.max_length or plausible),
            temperature=temperature,
            seed=round(100 * temperature),  # each try draws anew, and every run draws the same
            top_k=config.top_k,
            top_p=config.top_p,
            min_p=config.min_p,
            repetition_penalty=config.repetition_penalty,
            logprobs=0,
            scores_adjusted=True,
            stop_tokens=self.stop_tokens,
            suppressed_tokens=config.suppress_tokens,
            suppressed_openings=config.begin_suppress_tokens,
            aligned_frames=frames if brief.is_aligned else None,
        )
        if window.is_whole:
            return self._request(window, [*prompt, config.no_timestamps_token_id], sampling)

        latest = config.max_initial_timestamp_index
        # A model leaves its last sentence to the next window, but here that begins after it.
        speech_until = self.segmenter.timestamp(window.voice.end - _LAST_WORD)
        rules = {
            "speech_until": speech_until,
            "suppressed_tokens": [*config.suppress_tokens, config.no_timestamps_token_id],
            "first_timestamp": config.first_timestamp,
            "latest_opening": None if latest is None else config.first_timestamp + latest,
        }
        return self._request(window, prompt, sampling.model_copy(update=rules))

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        assert self._spec.tokenizer
        return Tokenizer(self._spec.tokenizer)

    def _opening(self, options: SpeechOptions) -> Brief:
        """A caller's language or task overrides the config's, and with it all its forced tokens."""
        config, default = self.config, self._default
        code = self._code(options.language) if options.language else None
        if options.task and options.task not in (config.task_to_id or ["transcribe"]):
            raise InputError(f"task: this model cannot {options.task}")
        if not self._languages or not (options.language or options.task):
            return default
        if code is None and not options.task:
            return replace(default, language=None)
        if not options.language and config.language:
            code = default.language
        return Brief(code, [config.task_to_id[options.task or config.task or "transcribe"]])

    def _prompt(self, text: str) -> list[int]:
        """The model takes it for what was said before. Half the context is kept for the answer."""
        if not text.strip():
            return []
        parts = re.split(r"(?<=<\|)(?=\d)", f" {text.strip()}")  # a timestamp stays text too
        tokens = [token for part in parts for token in self._tokenizer.encode(part)]
        if len(tokens) > (most := self._spec.context // 2 - 1):
            raise InputError(f"prompt: it has {len(tokens)} tokens, and the limit is {most}")
        return [self.config.earlier_text, *tokens]

    def _default_brief(self) -> Brief:
        config = self.config
        code = self._code(config.language) if config.language else None
        forced = [token for token in config.forced if token != config.no_timestamps_token_id]
        tokens = [token for token in forced if token is not None]
        if not self._languages:
            return Brief("en", tokens, names_language=False)
        if config.language or config.task:
            return Brief(code, [config.task_to_id[config.task or "transcribe"]])
        if tokens and tokens[0] in self._codes:
            return Brief(self._codes[tokens[0]], tokens[1:])
        return Brief(None, tokens, names_language=config.forced[:1] in ([], [None]))

    def _code(self, language: str) -> str | None:
        """A model may have a code of its own, which is then no tag to be shortened."""
        known = sorted(self._languages) or ["en"]
        for code in (language.lower(), language_code(language)):
            if code in known:
                return code
        if code != "auto":
            problem = f"this model has no {language[:40]!r}; it has {' '.join(known)}"
            raise InputError(f"language: {problem}")
        return None

    def _probe(self, window: Window, tokens: Iterable[int]) -> Request:
        """Asks for the likeliest of these as a first token. The bias leaves its logprob alone."""
        bias = dict.fromkeys(tokens, _OVERRIDING_BIAS)
        sampling = Sampling(max_tokens=1, logit_bias=bias, logprobs=0)
        return self._request(window, [self.config.decoder_start_token_id], sampling)

    def _request(self, window: Window, input_ids: list[int], sampling: Sampling) -> Request:
        prompt = self.prompt_about(window, input_ids)
        return Request(prompt, [sampling], stop=[], keep_special_tokens=False)
