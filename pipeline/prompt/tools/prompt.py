"""Tools for a model whose chat template has no place for them, and would drop them in silence."""

import json
from typing import Any

from greenroom.pipeline.prompt.messages import Message, Tools, check_size
from greenroom.pipeline.prompt.tools.dialects import TAGGED

_EXPLANATION = """You can call these functions:
{functions}

To call one, write a JSON object with its "name" and its "arguments" \
between {opening} and {closing}.

"""


def explain_tools(messages: list[Message], tools: Tools) -> list[Message]:
    """The same conversation, with its tools, calls and results written out as plain text."""
    check_size([message.get("tool_calls") for message in messages], tools)
    plain = [_plain(message) for message in messages]
    if not tools:
        return plain
    functions = "\n".join(_dumps(tool["function"]) for tool in tools)
    explanation = _EXPLANATION.format(
        functions=functions, opening=TAGGED.opening, closing=TAGGED.closing
    )
    return [_around(explanation, plain[0], ""), *plain[1:]]


def _plain(message: Message) -> Message:
    if message["role"] == "tool":
        return _around("<tool_response>\n", message, "\n</tool_response>") | {"role": "user"}
    if calls := message.get("tool_calls"):
        written = "\n".join(_written(call["function"]) for call in calls)
        return _around("", message, written) | {"tool_calls": None}
    return message


def _around(before: str, message: Message, after: str) -> Message:
    content = message.get("content") or ""
    if isinstance(content, str):
        return message | {"content": before + content + after}
    first, last = ([{"type": "text", "text": text}] if text else [] for text in (before, after))
    return message | {"content": [*first, *content, *last]}


def _written(call: dict[str, Any]) -> str:
    return f"{TAGGED.opening}\n{_dumps(call)}\n{TAGGED.closing}"


def _dumps(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
