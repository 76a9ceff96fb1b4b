"""The request that every protocol's body becomes, and what their bodies share in making one."""

import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from greenroom.pipeline.prompt.messages import MAX_PROMPT_CHARS, Message
from greenroom.protocols.chat.tools import Toolbox
from greenroom.protocols.errors import Json

MAX_MESSAGES = 16_384
MAX_PARTS = 1024  # and tool calls, in one message
MAX_PARTS_IN_ALL = 32_768

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
TokenCount = Annotated[int, Field(ge=1, lt=2**31)]
TemplateKwargs = Annotated[dict[str, Any], Field(description="Variables for the chat template.")]


@dataclass(frozen=True, kw_only=True)
class ChatRequest:
    messages: list[Message]  # as `generate` takes them, with a `Link` for each medium
    options: Json  # as `generate` takes them
    toolbox: Toolbox


def _count_parts(items: object, depth: int) -> int:
    objects = (item for item in items if isinstance(item, dict)) if isinstance(items, list) else ()
    values = (o.get(key) for o in objects for key in ("content", "tool_calls", "output", "summary"))
    lists = (value for value in values if isinstance(value, list))
    return sum(len(each) + (depth and _count_parts(each, depth - 1)) for each in lists)


def _with_few_enough_parts(messages: object) -> object:
    """Counted first: to validate all that fit in a body would take seconds."""
    if (count := _count_parts(messages, depth=1)) > MAX_PARTS_IN_ALL:
        limit = f"the limit is {MAX_PARTS_IN_ALL:,}"
        raise ValueError(f"there are {count:,} parts and tool calls; {limit}")
    return messages


# Annotations for a body's list of messages, and for a list within a message.
MESSAGES = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
FEW_PARTS_IN_ALL = BeforeValidator(_with_few_enough_parts)
PARTS = Field(max_length=MAX_PARTS, fail_fast=True)


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def plainest(parts: list[Json]) -> str | list[Json]:
    """One text is the same as a string in these protocols, but not to every template."""
    is_plain = len(parts) < 2 and all(part["type"] == "text" for part in parts)
    return "".join(part["text"] for part in parts) if is_plain else parts


def past_call(call_id: str | None, name: str, arguments: str | Json) -> Json:
    """Templates take the arguments as a dict, where OpenAI has a string of JSON.

    Any other string, as that of a call that was cut off, must not end the conversation.
    """
    if isinstance(arguments, str) and len(arguments) <= MAX_PROMPT_CHARS:
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments or "{}")
    arguments = arguments if isinstance(arguments, dict) else {"arguments": arguments}
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return call if call_id is None else {"id": call_id, **call}


def effort_variables(effort: Effort | None) -> Json:
    """Some templates know degrees, and others only on and off."""
    return {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}


def in_turns(messages: Iterable[Message]) -> list[Message]:
    """Neighbours of one role as one message, since many templates insist that roles alternate."""
    turns: list[list[Message]] = []
    for message in messages:
        if not turns or message["role"] == "tool" or message["role"] != turns[-1][0]["role"]:
            turns.append([])
        turns[-1].append(message)
    return [turn[0] if len(turn) == 1 else _as_one(turn) for turn in turns]


def with_system_first(messages: list[Message]) -> list[Message]:
    """Agents send later system messages. Here those at the start are one, and the rest a user's."""
    if all(message["role"] != "system" for message in messages[1:]):
        return messages
    first, *rest = in_turns(messages)
    return in_turns([first, *(m | {"role": "user"} if m["role"] == "system" else m for m in rest)])


def _as_one(turn: list[Message]) -> Message:
    contents = [message["content"] for message in turn if message.get("content")]
    content: str | list[Json]
    if all(isinstance(each, str) for each in contents):
        content = "\n\n".join(contents)
    else:
        lists = ([text_part(each)] if isinstance(each, str) else each for each in contents)
        content = [part for parts in lists for part in (text_part("\n\n"), *parts)][1:]
    optional = {
        "reasoning": "\n\n".join(m["reasoning"] for m in turn if m.get("reasoning")),
        "tool_calls": [call for message in turn for call in message.get("tool_calls", ())],
    }
    return {"role": turn[0]["role"], "content": content} | {k: v for k, v in optional.items() if v}
