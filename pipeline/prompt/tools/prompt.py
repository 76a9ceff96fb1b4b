"""Tools, calls and results, put so that a chat template drops none of them in silence."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from greenroom.pipeline.errors import InputError, one_line
from greenroom.pipeline.prompt.messages import THOUGHT_KEYS, Message, Tools, text_of, thoughts_of
from greenroom.pipeline.prompt.text.template import ChatTemplate
from greenroom.pipeline.prompt.text.tokenizer import Tokenizer
from greenroom.pipeline.prompt.tools.dialects import TAGGED, Dialect, dialect_of
from greenroom.pipeline.prompt.tools.notations import ToolCall

_EXPLANATION = """You can call these functions:
{functions}

To call one, write a JSON object with its "name" and its "arguments" \
between {opening} and {closing}.

"""


def dialect_for(template: ChatTemplate | None, tokenizer: Tokenizer) -> Dialect:
    """That in which the model will call, after a prompt of `for_template`'s."""
    if template and _offers_tools(template):
        return dialect_of(template.source, tokenizer.added)
    return TAGGED


def for_template(
    template: ChatTemplate, tokenizer: Tokenizer, messages: list[Message], tools: Tools | None
) -> tuple[list[Message], Tools | None]:
    """Guarded, and otherwise unchanged if the template has a place for everything."""
    has_calls = any(message.get("tool_calls") for message in messages)
    would_drop = tools or (has_calls and template.calls_a_turn == 0)
    if would_drop and not _offers_tools(template):
        return tokenizer.guard(_explained(messages, tools or [])), None

    messages, tools = tokenizer.guard(messages), tokenizer.guard(tools)
    dialect = dialect_for(template, tokenizer) if has_calls else TAGGED
    if dialect.has_channels:
        messages = list(map(_with_one_aside, messages))
    if has_calls and template.calls_a_turn == 0:
        messages = [_with_calls_as_text(message, dialect) for message in messages]
    elif has_calls and template.calls_a_turn == 1:
        messages = list(_one_call_a_turn(messages))
    if tools and not template.reads_tools:
        system = [] if messages[0]["role"] == "system" else [{"role": "system", "content": ""}]
        first, *rest = system + messages
        messages = [first | {"tools": _json(list(map(_function, tools)))}, *rest]
    return messages, tools


def _offers_tools(template: ChatTemplate) -> bool:
    return template.reads_tools or template.reads_system_tools


def _explained(messages: list[Message], tools: Tools) -> list[Message]:
    """The same conversation, with its tools, calls and results written out as plain text."""
    plain: list[Message] = []
    for before, message in zip([{}, *messages], messages, strict=False):
        turn = _with_calls_as_text(message, TAGGED)
        if message["role"] == "tool":
            turn = _around("<tool_response>\n", turn, "\n</tool_response>") | {"role": "user"}
        if before.get("role") == "tool" and turn["role"] == "user":  # roles may have to alternate
            turn = _joined(plain.pop(), _around("\n", turn, ""))
        plain.append(turn)
    if not tools:
        return plain
    functions = "\n".join(_json(_function(tool)) for tool in tools)
    explanation = _EXPLANATION.format(
        functions=functions, opening=TAGGED.opening, closing=TAGGED.closing
    )
    return [_around(explanation, plain[0], ""), *plain[1:]]


def _with_calls_as_text(message: Message, dialect: Dialect) -> Message:
    if not (calls := _calls_in(message)):
        return message
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return _around("", rest, dialect.write(list(map(_as_call, calls))))


def _with_one_aside(message: Message) -> Message:
    """Harmony's template takes thoughts or a text before a call, and writes either as analysis."""
    if not (_calls_in(message) and (thoughts := thoughts_of(message)) and text_of(message)):
        return message
    rest = {key: value for key, value in message.items() if key not in THOUGHT_KEYS}
    return _around(f"{thoughts}\n\n", rest, "")


def _one_call_a_turn(messages: list[Message]) -> Iterator[Message]:
    """Each is followed by its own result."""
    waiting = messages[::-1]
    while waiting:
        if len(calls := _calls_in(message := waiting.pop())) < 2:
            yield message
            continue
        results = []
        while waiting and waiting[-1]["role"] == "tool":
            results.append(waiting.pop())
        places = {str(c["id"]): n for n, c in enumerate(calls) if isinstance(c, dict) and "id" in c}
        turns = [[{"role": "assistant", "tool_calls": [call]}] for call in calls]
        turns[0] = [message | turns[0][0]]
        for place, result in enumerate(results):
            in_order = min(place, len(calls) - 1)
            turns[places.get(str(result.get("tool_call_id")), in_order)].append(result)
        yield from (each for turn in turns for each in turn)


def _calls_in(message: Message) -> list[Any]:
    calls = message.get("tool_calls") or []
    return list(calls) if isinstance(calls, list | tuple) else [calls]


def _as_call(entry: object) -> ToolCall:
    """Arguments that are no object, as a model may have written them, are kept as one value."""
    function = json.loads(_json(_function(entry)))
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InputError("a tool call needs the name of its function")
    given = function.get("arguments") or {}
    if isinstance(given, str):
        with suppress(ValueError, RecursionError):
            given = json.loads(given)
    return ToolCall(function["name"], given if isinstance(given, dict) else {"arguments": given})


def _around(before: str, message: Message, after: str) -> Message:
    content = message.get("content") or ""
    if isinstance(content, str):
        return message | {"content": before + content + after}
    return message | {"content": [*_parts(before), *content, *_parts(after)]}


def _joined(first: Message, second: Message) -> Message:
    before, after = first["content"], second["content"]
    are_strings = isinstance(before, str) and isinstance(after, str)
    return first | {"content": before + after if are_strings else _parts(before) + _parts(after)}


def _parts(content: str | list[Message]) -> list[Message]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}] if content else []
    return content


def _function(entry: object) -> object:
    """A tool's or a call's. As in transformers, it may stand without OpenAI's wrapping."""
    return entry.get("function", entry) if isinstance(entry, Mapping) else entry


def _json(value: object) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError) as error:
        raise InputError(f"tools and their calls must be JSON: {one_line(error)}") from None
