"""A caller's arguments, checked and turned into what the actors need."""

import secrets
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, TypedDict

from pydantic import BaseModel, BeforeValidator, Field, ValidationError

from greenroom.pipeline.decode.sampling.grammar import compile_constraint
from greenroom.pipeline.decode.sampling.settings import Sampling
from greenroom.pipeline.errors import InputError, one_line
from greenroom.pipeline.package.spec import PipelineSpec
from greenroom.pipeline.prompt import messages
from greenroom.pipeline.prompt.builder import Prompt, PromptBuilder
from greenroom.pipeline.prompt.media.audio.source import AudioSource
from greenroom.pipeline.prompt.media.image.documents import PageChoice
from greenroom.pipeline.prompt.media.image.source import ImageSource
from greenroom.pipeline.prompt.media.video.source import VideoSource
from greenroom.pipeline.prompt.processors.base import Resolution
from greenroom.pipeline.prompt.text.detokenizer import Detokenizer
from greenroom.pipeline.prompt.text.template_options import TemplateOptions
from greenroom.pipeline.prompt.text.thinking.base import Thinking
from greenroom.pipeline.prompt.text.thinking.channels import Harmony
from greenroom.pipeline.prompt.text.tokenizer import Tokenizer
from greenroom.pipeline.prompt.text.unicode import well_formed
from greenroom.pipeline.prompt.thoughts import past_thoughts, with_thoughts
from greenroom.pipeline.schemas.schema import Schema

MAX_CHOICES = 128

# Beside `n`, these are for the service.
_OTHER_OPTIONS = ("n", "prompt_logprobs", "min_tokens", "thinking_budget")

Conversation = messages.Conversation


class RequestOptions(TypedDict, total=False):
    """The keywords of `generate` and its kin. None means the default."""

    adapter: str | None
    images: Sequence[ImageSource] | None
    pages: PageChoice | None
    videos: Sequence[VideoSource] | None
    audio: Sequence[AudioSource] | None
    tools: messages.Tools | None
    template_options: Mapping[str, Any] | None
    input_ids: Sequence[int] | None
    tensors: Mapping[str, Any] | None
    detail: Literal["high", "low"] | None
    max_pixels: int | None
    fps: float | None
    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    seed: int | None
    logprobs: int | None
    stop: str | Sequence[str] | None
    stop_tokens: Sequence[int] | None
    ignore_eos: bool | None
    keep_special_tokens: bool | None
    skip_special_tokens: bool | None
    include_stop_str_in_output: bool | None
    json_schema: Mapping[str, Any] | None
    regex: str | None
    grammar: str | None


def _mended(text: object) -> object:
    return well_formed(text) if isinstance(text, str) else text


class _Output(BaseModel):
    n: int = Field(default=1, ge=1, le=MAX_CHOICES)
    stop: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=1024), BeforeValidator(_mended)]],
        BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop),
    ] = Field(default=[], max_length=64)
    ignore_eos: bool = False
    keep_special_tokens: bool = False
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool = False
    json_schema: dict[str, Any] | None = None
    regex: str | None = None
    grammar: str | None = None
    thinking_budget: int | None = Field(default=None, ge=0)


@dataclass(frozen=True)
class Request:
    prompt: Prompt
    choices: list[Sampling]  # one for each answer; they differ in their seeds
    stop: list[str]
    keep_special_tokens: bool
    hidden: Collection[int] = ()  # tokens that the text leaves out
    includes_stop: bool = False  # the text shows the string or the token that ended it
    continues: bool = False  # the answer is more of the prompt's text, not a turn of its own
    thinking: Thinking | None = None  # if thoughts are to be parted from the text
    check: Callable[[str], None] | None = None  # raises if a finished text breaks its schema

    def detokenizer(self, tokenizer: Tokenizer) -> Detokenizer:
        return Detokenizer(
            tokenizer,
            self.stop,
            hidden=self.hidden,
            includes_stop=self.includes_stop,
            continues=self.continues,
            reader=self.thinking.reader(self.prompt.stage) if self.thinking else None,
            min_tokens=self.choices[0].min_tokens,
        )


def build_request(
    spec: PipelineSpec,
    builder: PromptBuilder,
    conversation: Conversation | None,
    options: Mapping[str, Any],
    *,
    only_counts: bool = False,
) -> Request:
    given = {name: value for name, value in options.items() if value is not None}
    if unknown := sorted(given.keys() - {*_OTHER_OPTIONS, *RequestOptions.__annotations__}):
        raise InputError(f"{unknown[0]}: unknown option")
    adapter = spec.adapter(given.get("adapter"))
    builder = builder.for_adapter(adapter)
    builder = builder.for_counting if only_counts else builder
    try:
        output, resolution = _Output.model_validate(given), Resolution.model_validate(given)
        settings = {"seed": secrets.randbits(63), **spec.generation}
        settings |= {name: given[name] for name in given.keys() & Sampling.model_fields.keys()}
        schema = None if output.json_schema is None else Schema.of(output.json_schema)
        settings["grammar"] = compile_constraint(schema, output.regex, output.grammar)
        sampling = Sampling.model_validate(settings)
    except ValidationError as error:
        raise InputError(one_line(error)) from None
    builder.check_vocabulary(list(sampling.logit_bias), "logit_bias")
    builder.check_vocabulary(sampling.stop_tokens, "stop_tokens")
    if output.stop and builder.tokenizer is None:
        raise InputError("stop strings need a tokenizer, and this package has none")

    if sampling.min_tokens > (sampling.max_tokens or sampling.min_tokens):
        raise InputError(f"min_tokens is more than the {sampling.max_tokens} of max_tokens")

    template = TemplateOptions.of(given.get("template_options", {}))
    prompt = _build_prompt(builder, conversation, given, resolution, sampling.max_tokens, template)
    ends = builder.eos_tokens
    stop_tokens = [*sampling.stop_tokens, *(() if output.ignore_eos else ends)]
    grammar = with_thoughts(
        sampling.grammar, output.thinking_budget, builder, prompt.stage, template, ends
    )
    shared = {"stop_tokens": stop_tokens, "grammar": grammar}
    choices = [
        sampling.model_copy(update={"seed": (sampling.seed + i) % 2**64, **shared})
        for i in range(output.n)
    ]
    thinking = None if "input_ids" in given else builder.thinking
    shows_channels = output.skip_special_tokens is False and "tools" not in given
    is_raw = output.keep_special_tokens or (shows_channels and isinstance(thinking, Harmony))
    check = schema.check_text if schema and schema.unenforced else None
    return Request(
        replace(prompt, adapter=adapter),
        choices,
        output.stop,
        output.keep_special_tokens,
        hidden=_hidden_tokens(builder, output),
        includes_stop=output.include_stop_str_in_output,
        continues=template.continues,
        thinking=None if is_raw else thinking,
        check=past_thoughts(thinking, check) if check and thinking and is_raw else check,
    )


def _hidden_tokens(builder: PromptBuilder, output: _Output) -> frozenset[int]:
    tokenizer, skips = builder.tokenizer, output.skip_special_tokens
    if output.keep_special_tokens and skips:
        raise InputError("give only one of keep_special_tokens and skip_special_tokens")
    if tokenizer is None or output.keep_special_tokens or skips is False:
        return frozenset()
    hidden = tokenizer.special_ids if skips else builder.framing
    # A stop string that is such a token could never be seen.
    return hidden.difference(map(tokenizer.added.get, output.stop))


def _build_prompt(
    builder: PromptBuilder,
    conversation: Conversation | None,
    given: Mapping[str, Any],
    resolution: Resolution,
    max_tokens: int | None,
    template: TemplateOptions,
) -> Prompt:
    images, videos, audio = (_listed(given, name) for name in ("images", "videos", "audio"))
    tools = given.get("tools")
    if "input_ids" in given:
        if conversation is not None or images or videos or audio or tools or "pages" in given:
            raise InputError(
                "input_ids stand alone: give no prompt, images, videos, audio or tools with them"
            )
        if given.get("template_options"):
            raise InputError("input_ids pass through no template, so give no template_options")
        prompt = builder.from_ids(given["input_ids"])
    elif conversation is None and not (images or videos or audio):
        raise InputError(
            "there is nothing to answer: give a prompt, images, videos, audio or input_ids"
        )
    else:
        chat = "" if conversation is None else conversation
        prompt = builder.from_chat(
            chat,
            images,
            resolution,
            videos=videos,
            audio=audio,
            pages=given.get("pages"),
            tools=tools,
            max_tokens=max_tokens,
            options=template,
        )

    if not isinstance(tensors := given.get("tensors", {}), Mapping):
        raise InputError("tensors must be a dict keyed by component.input")
    if tensors and prompt.media:
        raise InputError("give either images, videos and audio or tensors, not both")
    prompt = replace(prompt, tensors=builder.checked_tensors(tensors))
    builder.check_placeholders(prompt)
    return replace(prompt, positions=builder.positions(prompt))


def _listed(given: Mapping[str, Any], name: str) -> Sequence[Any]:
    sources = given.get(name, [])
    has_rate = isinstance(sources, tuple) and sources and isinstance(sources[-1], int | float)
    is_single = has_rate or isinstance(sources, str | bytes | bytearray)
    if is_single or not isinstance(sources, Sequence):
        raise InputError(f"{name} must be a list, also for just one")
    return sources
