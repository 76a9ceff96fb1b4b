"""A message of Anthropic's, which is a list of blocks, and what it is to a chat template."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from greenroom.pipeline.prompt.messages import Message
from greenroom.protocols.anthropic.signatures import thought_in
from greenroom.protocols.chat.media import Link
from greenroom.protocols.chat.request import PARTS, past_call, plainest, text_part
from greenroom.protocols.errors import Json
from greenroom.protocols.parameters import Part, invalid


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


class ToolReference(Part):
    """What a client's search for tools has found."""

    type: Literal["tool_reference"]
    tool_name: str


Shown = TextBlock | ImageBlock
Returned = Annotated[Shown | ToolReference, Field(discriminator="type")]


class ChangedTool(Part):
    type: Literal["tool_reference"]
    name: str


class ToolChangeBlock(Part):
    type: Literal["tool_addition", "tool_removal"]
    tool: ChangedTool


class ToolUseBlock(Part):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class ToolResultBlock(Part):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Annotated[list[Returned], PARTS] | None = None
    is_error: bool | None = None


class ThinkingBlock(Part):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    signature: str | None = None


Block = Annotated[
    Shown | ToolUseBlock | ToolResultBlock | ThinkingBlock | ToolChangeBlock,
    Field(discriminator="type"),
]


class InputMessage(Part):
    role: Literal["user", "assistant", "system"]
    content: str | Annotated[list[Block], PARTS]


def for_template(message: InputMessage, param: str) -> Iterator[Message]:
    """Templates take each result as a message of its own, before the rest of the user's."""
    role, parts = message.role, []
    if isinstance(message.content, str) or not message.content:
        yield {"role": role, "content": message.content or ""}
        return
    for number, block in enumerate(message.content):
        at = f"{param}[{number}]"
        if isinstance(block, Shown):
            parts.append(_part(block, at))
        elif isinstance(block, ToolChangeBlock):
            continue
        elif role != ("user" if isinstance(block, ToolResultBlock) else "assistant"):
            raise invalid(at, f"a message of the {role} cannot have a {block.type}")
        elif isinstance(block, ToolResultBlock):
            yield _result(block, at)
        elif isinstance(block, ToolUseBlock):
            yield {"role": role, "tool_calls": [past_call(block.id, block.name, block.input)]}
        else:
            yield {"role": role, "reasoning": block.thinking or thought_in(block.signature or "")}
    if parts:
        yield {"role": role, "content": plainest(parts)}


def tool_changes(message: InputMessage) -> Iterator[tuple[str, bool]]:
    """The tools that it names, each with whether the model is offered it from then on."""
    for block in () if isinstance(message.content, str) else message.content:
        if isinstance(block, ToolChangeBlock):
            yield block.tool.name, block.type == "tool_addition"
        elif isinstance(block, ToolResultBlock):
            found = (part for part in block.content or () if isinstance(part, ToolReference))
            yield from ((reference.tool_name, True) for reference in found)


def _result(block: ToolResultBlock, param: str) -> Message:
    """No template has a place for `is_error`, so the text tells it."""
    content = content_of(block.content or "", f"{param}.content")
    if block.is_error:
        content = (
            f"Error: {content}" if isinstance(content, str) else [text_part("Error: "), *content]
        )
    return {"role": "tool", "tool_call_id": block.tool_use_id, "content": content}


def content_of(given: str | Sequence[Returned], param: str) -> str | list[Json]:
    if isinstance(given, str):
        return given
    return plainest([_part(block, f"{param}[{n}]") for n, block in enumerate(given)])


def _part(block: Returned, param: str) -> Json:
    if isinstance(block, ToolReference):
        return text_part(f"The function {block.tool_name} can now be called.\n")
    if isinstance(block, TextBlock):
        return text_part(block.text)
    if isinstance(block.source, UrlSource):
        return Link(block.source.url, param).part("image")
    return Link(block.source.data, param, is_base64=True).part("image")
