"""Tools for a model whose chat template has no place for them, and would drop them in silence."""

import json
from collections.abc import Mapping

from greenroom.pipeline.errors import InputError, one_line
from greenroom.pipeline.prompt.messages import Message, Tools
from greenroom.pipeline.prompt.tools.dialects import TAGGED

_EXPLANATION = """You can call these functions:
{functions}

To call one, write a JSON object with its "name" and its "arguments" \
between {opening} and {closing}.

"""


def explain_tools(messages: list[Message], tools: Tools) -> list[Message]:
    """The same conversation, with its tools, calls and results written out as plain text."""
    plain = [_plain(message) for message in messages]
    if not tools:
        return plain
    functions = "\n".join(map(_function, tools))
    explanation = _EXPLANATION.format(
        functions=functions, opening=TAGGED.opening, closing=TAGGED.closing
    )
    return [_around(explanation, plain[0], ""), *plain[1:]]


def _plain(message: Message) -> Message:
    if message["role"] == "tool":
        return _around("<tool_response>\n", message, "\n</tool_response>") | {"role": "user"}
    if calls := message.get("tool_calls"):
        listed = calls if isinstance(calls, list | tuple) else [calls]
        written = (f"{TAGGED.opening}\n{_function(call)}\n{TAGGED.closing}" for call in listed)
        rest = {key: value for key, value in message.items() if key != "tool_calls"}
        return _around("", rest, "\n".join(written))
    return message


def _around(before: str, message: Message, after: str) -> Message:
    content = message.get("content") or ""
    if isinstance(content, str):
        return message | {"content": before + content + after}
    first, last = ([{"type": "text", "text": text}] if text else [] for text in (before, after))
    return message | {"content": [*first, *content, *last]}


def _function(entry: object) -> str:
    """A tool's or a call's. As in transformers, it may stand without OpenAI's wrapping."""
    function = entry.get("function", entry) if isinstance(entry, Mapping) else entry
    try:
        return json.dumps(function, ensure_ascii=False)
    except (TypeError, ValueError) as error:
        raise InputError(f"tools and their calls must be JSON: {one_line(error)}") from None
