"""The notations of tool calls. Each reads the text between an opening and its closing.

Text that `is_partial` may go on. Its last call then has the arguments so far, of which the last
may be only the start of a value.
"""

import ast
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NoReturn

from pydantic_core import from_json

from greenroom.pipeline.prompt.text.unicode import without_start_of

# The JSON schema of each function's arguments, by its name.
Schemas = Mapping[str, Mapping[str, Any]]


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


def _not_json(constant: str) -> NoReturn:
    raise ValueError(constant)


_JSON = json.JSONDecoder(parse_constant=_not_json, strict=False)


def _call(name: object, arguments: object) -> ToolCall:
    arguments = _JSON.decode(arguments) if isinstance(arguments, str) else arguments
    if not (isinstance(name, str) and isinstance(arguments, dict)):
        raise ValueError("not a call")
    json.dumps(arguments, allow_nan=False, ensure_ascii=False).encode()  # 1e999; half a surrogate
    return ToolCall(name, arguments)


def _first_value(text: str, is_partial: bool) -> tuple[Any, int]:
    """And where it ends."""
    try:
        return _JSON.raw_decode(text)
    except ValueError:
        if not is_partial:
            raise
    return from_json(text, allow_inf_nan=False, allow_partial="trailing-strings"), len(text)


def json_calls(text: str, _: Schemas, is_partial: bool) -> Iterator[ToolCall]:
    """`{"name": "f", "arguments": {"x": 1}}`, several of those, or a list of them."""
    while text:
        value, end = _first_value(text, is_partial)
        for item in value if isinstance(value, list) else [value]:
            if not isinstance(item, dict):
                raise ValueError("not a call")
            if is_partial and [*item][-1:] not in (["arguments"], ["parameters"]):
                raise ValueError("its name may not be whole")
            yield _call(item.get("name"), item.get("arguments", item.get("parameters", {})))
        text = text[end:].lstrip(";, \n")


def mistral_calls(text: str, _: Schemas, is_partial: bool) -> Iterator[ToolCall]:
    """`f[ARGS]{"x": 1}[TOOL_CALLS]g[ARGS]{}`"""
    while text:
        head, rest = text.split("[ARGS]", 1)
        arguments, end = _first_value(rest := rest.lstrip(), is_partial)
        yield _call(head.partition("[CALL_ID]")[0].strip(), arguments)
        text = rest[end:].lstrip().removeprefix("[TOOL_CALLS]")


_XML_CALL = re.compile(r"<function=([^>]+)>(.*)</function>", re.S)
_XML_ARGUMENT = re.compile(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", re.S)


def xml_calls(text: str, schemas: Schemas, is_partial: bool) -> Iterator[ToolCall]:
    """`<function=f><parameter=x>1</parameter></function>`. Only the schema tells 1 from "1"."""
    text = _closed_xml(text, schemas) if is_partial else text
    if not (call := _XML_CALL.fullmatch(text)) or _XML_ARGUMENT.sub("", call[2]).strip():
        raise ValueError("not a call")
    known = _properties(schemas, call[1])
    given = _XML_ARGUMENT.findall(call[2])
    yield _call(call[1], {name: _typed(value, known.get(name)) for name, value in given})


def _closed_xml(text: str, schemas: Schemas) -> str:
    """Of the values under way, only a string's start is the start of what it will be."""
    name = text.removeprefix("<function=").partition(">")[0]
    done, ending, rest = text.rpartition("</parameter>")
    done, rest = (done + ending, rest) if ending else (f"<function={name}>", rest.split(">", 1)[-1])
    begun = re.match(r"\s*<parameter=([^>]+)>", rest)
    if begun and _kinds(_properties(schemas, name).get(begun[1])) == ["string"]:
        done += without_start_of("</parameter>", rest) + "</parameter>"
    return f"{done}</function>" if text.startswith(f"<function={name}>") else text


def _properties(schemas: Schemas, name: str) -> Mapping[str, Any]:
    properties = schemas.get(name, {}).get("properties")
    return properties if isinstance(properties, dict) else {}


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


GEMMA_QUOTE = '<|"|>'
_GEMMA_KEY = re.compile(r"([{,])\s*([^\s{}\[\],:][^{}\[\],:]*):")
_GEMMA_NONE = re.compile(r"(?<=[:,\[])None(?=[,\]}])")  # as its template prints null


def gemma_calls(text: str, _: Schemas, is_partial: bool) -> Iterator[ToolCall]:
    """`call:f{x:1,y:<|"|>a<|"|>}`: JSON with bare keys, and a token for the quotation mark."""
    if not (call := re.fullmatch(r"call:([^{]+)(\{.*)", text, re.S)):
        raise ValueError("not a call")
    runs = (without_start_of(GEMMA_QUOTE, call[2]) if is_partial else call[2]).split(GEMMA_QUOTE)
    runs[0::2] = [_GEMMA_NONE.sub("null", _GEMMA_KEY.sub(r'\1"\2":', run)) for run in runs[0::2]]
    runs[1::2] = map(json.dumps, runs[1::2])
    if is_partial and len(runs) % 2 == 0:
        runs[-1] = runs[-1][:-1]  # the string is still open
    spelt = "".join(runs)
    yield _call(
        call[1].strip(), _first_value(spelt, True)[0] if is_partial else _JSON.decode(spelt)
    )


_PYTHON_STRING = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_PYTHON_WORD = re.compile(
    rf"(?P<string>{_PYTHON_STRING})|(?P<word>[\w.-]++)(?P<is_name>\s*[(=])?", re.S
)
_PYTHON_OPEN_QUOTE = re.compile(rf"""(?:[^'"]|{_PYTHON_STRING})*+(.?).*""", re.S)
_PYTHON_CONSTANTS = {"true": "True", "false": "False", "null": "None"}


def python_calls(text: str, _: Schemas, is_partial: bool) -> Iterator[ToolCall]:
    """`[f(x=1, y='a'), g()]`. Nothing is run: the values must be literals."""
    names: dict[str, str] = {}
    if is_partial:
        text += _PYTHON_OPEN_QUOTE.sub(r"\1", text, count=1) + ")]"

    def as_python(token: re.Match[str]) -> str:
        """A name may be `get-time` or `from`, a string may span lines, and JSON may be mixed in."""
        if token["string"]:
            return token["string"].replace("\n", r"\n").replace("\r", r"\r")
        if not token["is_name"]:
            return _PYTHON_CONSTANTS.get(token["word"], token["word"])
        names[alias := f"_{len(names)}"] = token["word"]
        return alias + token["is_name"]

    try:
        whole = ast.parse(_PYTHON_WORD.sub(as_python, text), mode="eval").body
        for call in whole.elts if isinstance(whole, ast.List) else [whole]:
            if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)) or call.args:
                raise ValueError("not a call")
            given = {names[str(each.arg)]: ast.literal_eval(each.value) for each in call.keywords}
            yield _call(names[call.func.id], json.dumps(given))
    except (SyntaxError, TypeError, KeyError, MemoryError) as error:
        raise ValueError("not a call") from error
