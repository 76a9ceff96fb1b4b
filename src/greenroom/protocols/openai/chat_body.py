"""The body of a request to /v1/chat/completions."""

from typing import Annotated, Any, Literal

from pydantic import Field

from greenroom.kernels.draw import MAX_ALTERNATIVES
from greenroom.pipeline.prompt.messages import Message
from greenroom.pipeline.prompt.processors.base import MAX_FPS
from greenroom.protocols.chat.media import Link
from greenroom.protocols.chat.request import (
    FEW_PARTS_IN_ALL,
    MESSAGES,
    PARTS,
    ChatRequest,
    Effort,
    TemplateKwargs,
    TokenCount,
    effort_variables,
    past_call,
    text_part,
)
from greenroom.protocols.chat.tools import MAX_TOOLS, Function, FunctionName, Toolbox
from greenroom.protocols.errors import Json
from greenroom.protocols.openai.generation import GenerationBody
from greenroom.protocols.parameters import Closed, Part, invalid

OPENAI_IGNORED = {"service_tier", "store", "prompt_cache_options", "prompt_cache_retention"}

Detail = Literal["auto", "low", "high", "original"]


class TextPart(Part):
    type: Literal["text"]
    text: str


class RefusalPart(Part):
    type: Literal["refusal"]
    refusal: str


class MediaUrl(Part):
    url: str = Field(description="A data: URL, or one on a host that the operator has listed.")
    detail: Detail | None = None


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


class ChatMessage(Part):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[ContentPart], PARTS] | None = None
    name: str | None = None
    tool_calls: Annotated[list[PastCall], PARTS] | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    function_call: None = None
    audio: None = None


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


class NamedSchema(Closed):
    name: str | None = None
    description: str | None = None
    strict: bool | None = None
    definition: dict[str, Any] = Field(default={}, alias="schema")


class ResponseFormat(Closed):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class ChatBody(GenerationBody):
    ignored = GenerationBody.ignored | OPENAI_IGNORED | {"metadata", "prediction"}
    neutral = {  # noqa: RUF012
        "modalities": ["text"],
        "verbosity": "medium",
        "echo": False,
        "add_special_tokens": False,
    }

    messages: Annotated[list[ChatMessage], MESSAGES, FEW_PARTS_IN_ALL]
    max_completion_tokens: TokenCount | None = None
    max_tokens: TokenCount | None = None
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=MAX_ALTERNATIVES)
    response_format: ResponseFormat | None = None
    tools: list[Tool] = Field(default=[], max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | NamedTool | AllowedToolsChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None

    # Beyond OpenAI's.
    chat_template_kwargs: TemplateKwargs = Field(default={})
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    thinking_token_budget: int | None = Field(default=None, ge=0, lt=2**31)
    include_reasoning: bool = True
    max_pixels: int | None = Field(default=None, ge=1, description="Of an image, once resized.")
    fps: float | None = Field(default=None, gt=0, le=MAX_FPS, description="To take from a video.")

    def request(self) -> ChatRequest:
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "it needs logprobs to be true")
        switches = {"add_generation_prompt", "continue_final_message"}
        variables = effort_variables(self.reasoning_effort)
        variables |= self.model_dump(include=switches, exclude_none=True)
        options = self.options(self._schema()) | {
            "max_tokens": self.max_completion_tokens or self.max_tokens,
            "logprobs": self.top_logprobs if self.logprobs else None,
            "max_pixels": self.max_pixels,
            "fps": self.fps,
            "thinking_budget": self.thinking_token_budget,
            "template_options": variables | self.chat_template_kwargs,
        }
        return ChatRequest(
            messages=[_message(each, f"messages[{n}]") for n, each in enumerate(self.messages)],
            options=options,
            toolbox=self._toolbox(),
        )

    def _toolbox(self) -> Toolbox:
        functions, choice = [tool.function for tool in self.tools], self.tool_choice
        if isinstance(choice, NamedTool):
            return Toolbox(functions, "required", [choice.function.name], is_parallel=False)
        if isinstance(choice, AllowedToolsChoice):
            names = [tool.function.name for tool in choice.allowed_tools.tools]
            return Toolbox(functions, choice.allowed_tools.mode, names, self.parallel_tool_calls)
        return Toolbox(functions, choice, is_parallel=self.parallel_tool_calls)

    def _schema(self) -> Json | None:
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


def role_for_template(role: str) -> str:
    return "system" if role == "developer" else role  # few templates know it by that name


def _message(given: ChatMessage, param: str) -> Message:
    message: Message = {"role": role_for_template(given.role)}
    message |= given.model_dump(include={"name", "tool_call_id"}, exclude_none=True)
    if thoughts := given.reasoning or given.reasoning_content:
        message["reasoning"] = thoughts
    if calls := given.tool_calls:
        message["tool_calls"] = [
            past_call(c.id, c.function.name, c.function.arguments) for c in calls
        ]
    if isinstance(content := given.content, list):
        message["content"] = [_part(p, f"{param}.content[{n}]") for n, p in enumerate(content)]
    elif content is not None:
        message["content"] = content
    elif given.role != "assistant":
        raise invalid(f"{param}.content", "only an assistant's may be missing")
    return message


def _part(part: ContentPart, param: str) -> Json:
    if isinstance(part, TextPart | RefusalPart):
        return text_part(part.text if isinstance(part, TextPart) else part.refusal)
    if isinstance(part, AudioPart):
        return Link(part.input_audio.data, param, is_base64=True).part("audio")
    given = getattr(part, part.type)
    source = given if isinstance(given, MediaUrl) else MediaUrl(url=given)
    return Link(source.url, param, is_low=source.detail == "low").part(
        part.type.removesuffix("_url")
    )
