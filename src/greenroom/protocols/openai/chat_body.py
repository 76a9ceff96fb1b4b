"""The body of a request to /v1/chat/completions."""

import json
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, field_validator

from greenroom.kernels.draw import MAX_ALTERNATIVES
from greenroom.pipeline.prompt.messages import MAX_PROMPT_CHARS
from greenroom.pipeline.prompt.processors.base import MAX_FPS
from greenroom.protocols.errors import Json
from greenroom.protocols.parameters import GenerationBody, Part, invalid

MAX_MESSAGES = 16_384
MAX_TOOLS = 128
MAX_PARTS = 1024  # and tool calls, in one message
MAX_PARTS_IN_ALL = 32_768

_MANY = Field(max_length=MAX_PARTS, fail_fast=True)
TokenCount = Annotated[int, Field(ge=1, lt=2**31)]


class TextPart(Part):
    type: Literal["text"]
    text: str


class RefusalPart(Part):
    type: Literal["refusal"]
    refusal: str


class MediaUrl(Part):
    url: str = Field(description="A data: URL, or one on a host that the operator has listed.")
    detail: Literal["auto", "low", "high", "original"] | None = None


class ImagePart(Part):
    type: Literal["image_url"]
    image_url: MediaUrl | str


class VideoPart(Part):
    type: Literal["video_url"]
    video_url: MediaUrl | str


class AudioUrlPart(Part):
    type: Literal["audio_url"]
    audio_url: MediaUrl | str


class InputAudio(Part):
    data: str = Field(description="In base64. Its content decides its format.")


class AudioPart(Part):
    type: Literal["input_audio"]
    input_audio: InputAudio


MediaPart = ImagePart | VideoPart | AudioPart | AudioUrlPart
ContentPart = Annotated[TextPart | RefusalPart | MediaPart, Field(discriminator="type")]


class CalledFunction(Part):
    name: str
    arguments: str | dict[str, Any]


class PastCall(Part):
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction

    def for_template(self) -> Json:
        """Templates take the arguments as a dict, where OpenAI has a string of JSON."""
        call = self.model_dump(exclude_none=True)
        if (
            isinstance(arguments := self.function.arguments, str)
            and len(arguments) <= MAX_PROMPT_CHARS
        ):
            with suppress(ValueError, RecursionError):
                call["function"]["arguments"] = json.loads(arguments or "{}")
        return call


class ChatMessage(Part):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[ContentPart], _MANY] | None = None
    name: str | None = None
    tool_calls: Annotated[list[PastCall], _MANY] | None = None
    tool_call_id: str | None = None
    function_call: None = None
    audio: None = None


class FunctionName(Part):
    name: str = Field(pattern=r"^[\w.-]{1,128}$")


class Function(FunctionName):
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Part):
    type: Literal["function"]
    function: Function


class NamedTool(Part):
    type: Literal["function"]
    function: FunctionName


class AllowedTools(Part):
    mode: Literal["auto", "required"]
    tools: list[NamedTool] = Field(min_length=1, max_length=MAX_TOOLS)


class AllowedToolsChoice(Part):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class NamedSchema(Part):
    model_config = ConfigDict(extra="forbid")  # a schema in the wrong place must not go unnoticed

    name: str | None = None
    description: str | None = None
    strict: bool | None = None
    definition: dict[str, Any] = Field(default={}, alias="schema")


class ResponseFormat(Part):
    model_config = ConfigDict(extra="forbid")

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class ChatBody(GenerationBody):
    ignored = GenerationBody.ignored | {
        *("metadata", "prediction", "service_tier", "store"),
        *("prompt_cache_options", "prompt_cache_retention"),
    }
    neutral = {"modalities": ["text"], "verbosity": "medium"}  # noqa: RUF012

    messages: list[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    max_completion_tokens: TokenCount | None = None
    max_tokens: TokenCount | None = None
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=MAX_ALTERNATIVES)
    response_format: ResponseFormat | None = None
    tools: list[Tool] = Field(default=[], max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | NamedTool | AllowedToolsChoice = "auto"
    parallel_tool_calls: bool = True
    max_pixels: int | None = Field(default=None, ge=1, description="Of an image, once resized.")
    fps: float | None = Field(default=None, gt=0, le=MAX_FPS, description="To take from a video.")

    @field_validator("messages", mode="before")
    @classmethod
    def _has_few_enough_parts(cls, messages: object) -> object:
        """Counted first: to validate all that fit in a body would take seconds."""
        if isinstance(messages, list):
            objects = (message for message in messages if isinstance(message, dict))
            values = (message.get(key) for message in objects for key in ("content", "tool_calls"))
            count = sum(len(value) for value in values if isinstance(value, list))
            if count > MAX_PARTS_IN_ALL:
                limit = f"the limit is {MAX_PARTS_IN_ALL:,}"
                raise ValueError(f"there are {count:,} parts and tool calls; {limit}")
        return messages

    def check(self) -> None:
        """What no field can tell by itself."""
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "it needs logprobs to be true")
        for number, message in enumerate(self.messages):
            if message.content is None and message.role != "assistant":
                raise invalid(f"messages[{number}].content", "only an assistant's may be missing")

    def answer_schema(self) -> Json | None:
        wanted = self.response_format
        if wanted and wanted.json_schema and wanted.type != "json_schema":
            raise invalid("response_format.json_schema", "it needs the type json_schema")
        if wanted is None or wanted.type == "text":
            return None
        if wanted.type == "json_object":
            return {"type": "object"}
        if wanted.json_schema is None:
            raise invalid("response_format.json_schema", "it is required with this type")
        return wanted.json_schema.definition
