"""Grammars, in llguidance's Lark, that hold tool calls to their functions' schemas."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from greenroom.pipeline.prompt.text.thinking import channels
from greenroom.pipeline.prompt.tools.dialects import Dialect
from greenroom.pipeline.prompt.tools.notations import Schemas
from greenroom.pipeline.schemas.schema import Schema

_LIST = '"[" call (", " call)* "]"'
_ANY_TEXT = "TEXT: /(?s:.*)/"


def calls_only(schemas: Schemas, *, parallel: bool) -> str:
    """In plain JSON, whatever the model's dialect."""
    start = f"start: call | {_LIST}" if parallel else "start: call"
    return f"{start}\n{_call_rule(schemas, 'arguments')}"


def calls_or_answer(
    schemas: Schemas,
    answer: Mapping[str, Any] | None,
    dialect: Dialect,
    added: Mapping[str, int],
    *,
    parallel: bool,
) -> str:
    """The model chooses. Its answer follows a schema, if there is one, or is any text.

    `added` has the tokenizer's added tokens, which a grammar must name by their ids.
    """

    def spelt(marker: str | None) -> str:
        if marker is None:
            return ""
        return f"<[{added[marker]}]>" if marker in added else json.dumps(marker)

    if dialect.has_channels:
        return _on_channels(schemas, answer, spelt)
    opening, closing = dialect.opening, dialect.closing
    listed = _LIST if parallel else '"[" call "]"'
    rest = f'("\\n" | " ")? (call | {listed}) "\\n"? {spelt(closing)}' if opening else "call"
    more = f'("\\n"? {spelt(opening)} rest)*' if parallel and closing else ""
    rules = [f"calls: rest {more}", f"rest: {rest}", _call_rule(schemas, dialect.arguments_key)]
    if answer is not None:
        rules += [f"start: {spelt(opening)} calls | {Schema.of(answer).rule}"]
    elif opening is None:
        rules += [r"start: calls | /\s*[^\s{\[](?s:.*)/"]
    elif opening in added:
        spelt_out = f"/(?s:.*)/ {json.dumps(opening)} /(?s:.*)/"
        rules += [f"start: TEXT? ({spelt(opening)} calls)?", f"{_ANY_TEXT} & ~({spelt_out})"]
    else:
        rules += ["start: TEXT | head calls", f"head[lazy]: TEXT {spelt(opening)}", _ANY_TEXT]
    return "\n".join(rules)


def _on_channels(
    schemas: Schemas, answer: Mapping[str, Any] | None, spelt: Callable[[str], str]
) -> str:
    """The last message: one call, or the answer."""
    channel, constrain, message = map(
        spelt, (channels.CHANNEL, channels.CONSTRAIN, channels.MESSAGE)
    )

    def call(name: str, schema: Mapping[str, Any]) -> str:
        to = json.dumps(f" to=functions.{name}")
        header = f'({to} {channel} "commentary" | {channel} "commentary" {to})'
        return f'{header} (" "? {constrain} | " ") "json" {message} {arguments_schema(schema).rule}'

    final = "TEXT?" if answer is None else Schema.of(answer).rule
    rules = [
        f'start: call | {channel} "final" {message} {final}',
        "call: " + " | ".join(call(name, schema) for name, schema in schemas.items()),
    ]
    return "\n".join([*rules, _ANY_TEXT])


def _call_rule(schemas: Schemas, key: str) -> str:
    def one(name: str, schema: Mapping[str, Any]) -> str:
        head = f'{{"name": "{name}", "{key}": '
        return f'{json.dumps(head, ensure_ascii=False)} {arguments_schema(schema).rule} "}}"'

    return "call: " + " | ".join(one(name, schema) for name, schema in schemas.items())


def arguments_schema(parameters: Mapping[str, Any]) -> Schema:
    """A function takes only the arguments that it names, unless its schema says otherwise."""
    closed = {"additionalProperties": False} if "properties" in parameters else {}
    return Schema.of({"type": "object", **closed, **parameters})
