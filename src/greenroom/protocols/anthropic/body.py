"""The bodies of requests to /v1/messages and /v1/messages/count_tokens."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from greenroom.pipeline.prompt.messages import Message
from greenroom.protocols.chat.media import Link
from greenroom.protocols.chat.request import (
    FEW_PARTS_IN_ALL,
    MESSAGES,
    PARTS,
    ChatRequest,
    Effort,
    TemplateKwargs,
    TokenCount,
    in_turns,
    past_call,
    plainest,
    text_part,
)
from greenroom.protocols.chat.tools import MAX_TOOLS, Function, FunctionName, Toolbox
from greenroom.protocols.errors import Json
from greenroom.protocols.parameters import Closed, Part, Stops, invalid
from greenroom.protocols.sampling import SamplingBody


class TextBlock(Part):
    type: Literal["text"]
    text: str


class Base64Source(Part):
    type: Literal["base64"]
    data: str = Field(description="Its content decides its format.")


class UrlSource(Part):
    type: Literal["url"]
    url: str


class ImageBlock(Part):
    type: Literal["image"]
    source: Base64Source | UrlSource = Field(discriminator="type")
    transformations: None = None


Shown = TextBlock | ImageBlock


class ToolUseBlock(Part):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class ToolResultBlock(Part):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Annotated[list[Annotated[Shown, Field(discriminator="type")]], PARTS] = ""
    is_error: bool | None = None


class ThinkingBlock(Part):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


Block = Annotated[
    Shown | ToolUseBlock | ToolResultBlock | ThinkingBlock, Field(discriminator="type")
]


class InputMessage(Part):
    role: Literal["user", "assistant", "system"]
    content: str | Annotated[list[Block], PARTS]


class CustomTool(FunctionName):
    type: Literal["custom"] | None = None
    description: str | None = None
    input_schema: dict[str, Any]
    strict: bool | None = None
    input_examples: None = None
    defer_loading: Literal[False] | None = None

    def function(self) -> Function:
        shared = self.model_dump(include={"name", "description", "strict"})
        return Function(**shared, parameters=self.input_schema)


class ToolChoice(Closed):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False


class ThinkingConfig(Closed):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: TokenCount | None = None
    display: Literal["summarized", "omitted"] | None = None


class OutputFormat(Closed):
    type: Literal["json_schema"]
    definition: dict[str, Any] = Field(alias="schema")


class OutputConfig(Closed):
    effort: Effort | None = None
    format: OutputFormat | None = None


class CountBody(SamplingBody):
    ignored = SamplingBody.ignored | {
        *("metadata", "service_tier", "cache_control", "inference_geo", "speed", "diagnostics")
    }
    neutral = {  # noqa: RUF012
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
    }

    messages: Annotated[list[InputMessage], MESSAGES, FEW_PARTS_IN_ALL]
    system: str | Annotated[list[TextBlock], PARTS] = ""
    max_tokens: TokenCount | None = None
    stop_sequences: Stops = Field(default=[])
    tools: list[CustomTool] = Field(default=[], max_length=MAX_TOOLS)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = Field(default=None, description="The older spelling.")
    chat_template_kwargs: TemplateKwargs = Field(default={})

    def request(self) -> ChatRequest:
        messages = in_turns(self._messages())
        if not messages:
            raise invalid("messages", "none of them has any content")
        thinking, effort = self.thinking, self.output_config.effort
        variables: Json = {"enable_thinking": thinking.type != "disabled"} if thinking else {}
        variables |= {"reasoning_effort": effort} if effort else {}
        variables["continue_final_message"] = messages[-1]["role"] == "assistant"
        wanted = self.output_config.format or self.output_format
        options = self.options(wanted.definition if wanted else None) | {
            "max_tokens": self.max_tokens,
            "stop": self.stop_sequences,
            "thinking_budget": thinking.budget_tokens if thinking else None,
            "template_options": variables | self.chat_template_kwargs,
        }
        asks = {
            "thinking": thinking and thinking.type == "enabled",
            "output_config.effort": effort not in (None, "high"),  # which is its default
        }
        return ChatRequest(
            messages=messages,
            options=options,
            toolbox=self._toolbox(),
            wants_thinking=next(filter(asks.get, asks), None),
        )

    def _messages(self) -> Iterator[Message]:
        if self.system:
            yield {"role": "system", "content": _content(self.system, "system")}
        for number, message in enumerate(self.messages):
            if isinstance(message.content, str):
                yield {"role": message.role, "content": message.content}
            else:
                yield from _from_blocks(
                    message.role, message.content, f"messages[{number}].content"
                )

    def _toolbox(self) -> Toolbox:
        choice = self.tool_choice
        if (choice.type == "tool") != (choice.name is not None):
            raise invalid("tool_choice.name", "it goes with the type tool, and only with that")
        return Toolbox(
            [tool.function() for tool in self.tools],
            "required" if choice.type in ("any", "tool") else choice.type,
            None if choice.name is None else [choice.name],
            is_parallel=not choice.disable_parallel_tool_use and choice.name is None,
        )


class MessagesBody(CountBody):
    max_tokens: TokenCount


def _from_blocks(role: str, blocks: list[Block], param: str) -> Iterator[Message]:
    """Templates take each result as a message of its own, before the rest of the user's."""
    parts = []
    for number, block in enumerate(blocks):
        at = f"{param}[{number}]"
        if isinstance(block, Shown):
            parts.append(_part(block, at))
        elif role != ("user" if isinstance(block, ToolResultBlock) else "assistant"):
            raise invalid(at, f"a message of the {role} cannot have a {block.type}")
        elif isinstance(block, ToolResultBlock):
            yield _result(block, at)
        elif isinstance(block, ToolUseBlock):
            yield {"role": role, "tool_calls": [past_call(block.id, block.name, block.input)]}
        else:
            yield {"role": role, "reasoning": block.thinking}
    if parts:
        yield {"role": role, "content": plainest(parts)}


def _result(block: ToolResultBlock, param: str) -> Message:
    """No template has a place for `is_error`, so the text tells it."""
    content = _content(block.content, f"{param}.content")
    if block.is_error:
        content = (
            f"Error: {content}" if isinstance(content, str) else [text_part("Error: "), *content]
        )
    return {"role": "tool", "tool_call_id": block.tool_use_id, "content": content}


def _content(given: str | Sequence[Shown], param: str) -> str | list[Json]:
    if isinstance(given, str):
        return given
    return plainest([_part(block, f"{param}[{n}]") for n, block in enumerate(given)])


def _part(block: Shown, param: str) -> Json:
    if isinstance(block, TextBlock):
        return text_part(block.text)
    if isinstance(block.source, UrlSource):
        return Link(block.source.url, param).part("image")
    return Link(block.source.data, param, is_base64=True).part("image")
