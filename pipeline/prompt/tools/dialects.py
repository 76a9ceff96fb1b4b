"""The ways in which models write tool calls. A model's chat template tells which is its own."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NoReturn

# The JSON schema of each function's arguments, by its name.
Schemas = Mapping[str, Mapping[str, Any]]


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


# Gives the calls in the text between an opening and its closing, or raises ValueError.
Notation = Callable[[str, Schemas], Iterator[ToolCall]]


@dataclass(frozen=True)
class Dialect:
    opening: str | None  # None: the calls are the whole answer
    closing: str | None = None  # None: they run to the answer's end
    notation: Notation | None = None  # beside JSON, which is read in every dialect
    inner_markers: tuple[str, ...] = ()
    arguments_key: str = "arguments"
    id_length: int | None = None  # if its template insists on one

    @property
    def markers(self) -> list[str]:
        return [*filter(None, (self.opening, self.closing)), *self.inner_markers]

    def parse(self, text: str, schemas: Schemas) -> list[ToolCall] | None:
        """None unless all of it is calls, of functions that there are."""
        for notation in filter(None, (_json_calls, self.notation)):
            with suppress(ValueError, RecursionError):
                calls = list(notation(text.strip(), schemas))
                if calls and all(call.name in schemas for call in calls):
                    return calls
        return None


def dialect_of(template: str) -> Dialect:
    return next((dialect for sign, dialect in _SIGNS.items() if sign in template), BARE)


def _not_json(constant: str) -> NoReturn:
    raise ValueError(constant)


_JSON = json.JSONDecoder(parse_constant=_not_json, strict=False)


def _call(name: object, arguments: object) -> ToolCall:
    arguments = _JSON.decode(arguments) if isinstance(arguments, str) else arguments
    if not (isinstance(name, str) and isinstance(arguments, dict)):
        raise ValueError("not a call")
    json.dumps(arguments, allow_nan=False, ensure_ascii=False).encode()  # 1e999; half a surrogate
    return ToolCall(name, arguments)


def _json_calls(text: str, _: Schemas) -> Iterator[ToolCall]:
    """`{"name": "f", "arguments": {"x": 1}}`, several of those, or a list of them."""
    while text:
        value, end = _JSON.raw_decode(text)
        for item in value if isinstance(value, list) else [value]:
            if not isinstance(item, dict):
                raise ValueError("not a call")
            yield _call(item.get("name"), item.get("arguments", item.get("parameters", {})))
        text = text[end:].lstrip(";, \n")


def _mistral_calls(text: str, _: Schemas) -> Iterator[ToolCall]:
    """`f[ARGS]{"x": 1}[TOOL_CALLS]g[ARGS]{}`"""
    while text:
        head, rest = text.split("[ARGS]", 1)
        arguments, end = _JSON.raw_decode(rest := rest.lstrip())
        yield _call(head.partition("[CALL_ID]")[0].strip(), arguments)
        text = rest[end:].lstrip().removeprefix("[TOOL_CALLS]")


_XML_CALL = re.compile(r"<function=([^>]+)>(.*)</function>", re.S)
_XML_ARGUMENT = re.compile(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", re.S)


def _xml_calls(text: str, schemas: Schemas) -> Iterator[ToolCall]:
    """`<function=f><parameter=x>1</parameter></function>`. Only the schema tells 1 from "1"."""
    if not (call := _XML_CALL.fullmatch(text)) or _XML_ARGUMENT.sub("", call[2]).strip():
        raise ValueError("not a call")
    properties = schemas.get(call[1], {}).get("properties")
    known = properties if isinstance(properties, dict) else {}
    given = _XML_ARGUMENT.findall(call[2])
    yield _call(call[1], {name: _typed(value, known.get(name)) for name, value in given})


def _typed(text: str, schema: object) -> object:
    kinds = _kinds(schema)
    # These templates print true, false and null as Python does.
    spelt = {"True": "true", "False": "false", "None": "null"}.get(text.strip(), text)
    if "string" not in kinds or ("null" in kinds and spelt == "null"):
        with suppress(ValueError):
            return _JSON.decode(spelt)
    return text


def _kinds(schema: object) -> list[object]:
    if not isinstance(schema, dict):
        return []
    own, members = schema.get("type"), schema.get("anyOf", schema.get("oneOf"))
    theirs = [k for member in members for k in _kinds(member)] if isinstance(members, list) else []
    return (own if isinstance(own, list) else [own]) + theirs


_GEMMA_QUOTE = '<|"|>'
_GEMMA_KEY = re.compile(r"([{,])\s*([^\s{}\[\],:][^{}\[\],:]*):")


def _gemma_calls(text: str, _: Schemas) -> Iterator[ToolCall]:
    """`call:f{x:1,y:<|"|>a<|"|>}`: JSON with bare keys, and a token for the quotation mark."""
    if not (call := re.fullmatch(r"call:([^{]+)(\{.*)", text, re.S)):
        raise ValueError("not a call")
    runs = call[2].split(_GEMMA_QUOTE)
    runs[0::2] = [_GEMMA_KEY.sub(r'\1"\2":', run) for run in runs[0::2]]
    runs[1::2] = map(json.dumps, runs[1::2])
    yield _call(call[1].strip(), _JSON.decode("".join(runs)))


BARE = Dialect(None, arguments_key="parameters")
TAGGED = Dialect("<tool_call>", "</tool_call>", _xml_calls)
_SIGNS = {
    "<|tool_call>": Dialect("<|tool_call>", "<tool_call|>", _gemma_calls, (_GEMMA_QUOTE,)),
    "<tool_call>": TAGGED,
    "[TOOL_CALLS]": Dialect(
        "[TOOL_CALLS]", None, _mistral_calls, ("[ARGS]", "[CALL_ID]"), id_length=9
    ),
    "<|tool_call|>": Dialect("<|tool_call|>", "<|/tool_call|>"),
}
