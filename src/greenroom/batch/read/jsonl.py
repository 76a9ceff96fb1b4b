"""JSON Lines: a table, or OpenAI's batch input."""

import json
from collections.abc import Iterator
from itertools import islice
from typing import Any

from greenroom.batch.read.lines import TextFile
from greenroom.batch.rows import Row, with_known_names
from greenroom.pipeline.errors import InputError
from greenroom.pipeline.nesting import is_deeper_than

MAX_DEPTH = 128
_OPENAI_KEYS = ("custom_id", "method", "url", "body")


def holds_requests(file: TextFile) -> bool:
    """Whether it is OpenAI's format. The first lines may be broken, so several are asked."""
    objects = (entry for _, entry, error in islice(_objects(file), 100) if not error)
    return any(_is_request(with_known_names(entry, _OPENAI_KEYS)) for entry in objects)


def read_table(file: TextFile) -> Iterator[Row]:
    for place, entry, error in _objects(file):
        yield Row.of(place, with_known_names(entry), error)


def read_requests(file: TextFile) -> Iterator[Row]:
    for place, entry, error in _objects(file):
        line = with_known_names(entry, _OPENAI_KEYS)
        cells = {"url": line.get("url", "/v1/chat/completions"), "body": line.get("body")}
        yield Row(place, {"custom_id": line.get("custom_id")}, cells, error or _fault(line))


def _is_request(line: dict[str, Any]) -> bool:
    return "body" in line and "prompt" not in line and ("custom_id" in line or "method" in line)


def _fault(line: dict[str, Any]) -> str | None:
    if type(line.get("custom_id")) not in (str, int):
        return "it needs a custom_id, which is a string"
    if str(line.get("method", "POST")).upper() != "POST":
        return "its method must be POST"
    if not isinstance(line.get("url", ""), str):
        return "its url must be a string"
    return None if isinstance(line.get("body"), dict) else "it needs a body, which is an object"


def _objects(file: TextFile) -> Iterator[tuple[str, dict[str, Any], str | None]]:
    """Each line's place, and its object or else what is wrong with it."""
    is_first = True
    for number, text in enumerate(file.lines(), 1):
        line = text.strip().strip("\x1a")  # DOS's end of file
        if not line or line.startswith(("#", "//", "```")):
            continue
        if is_first and (line in ("[", "{") or line.startswith("[{")):
            cause = "this is one JSON document, and JSONL has a whole object on each line"
            raise InputError(f"{file.location}, line {number}: {cause}")
        is_first = False
        try:
            yield f"line {number}", _parsed(line, file), None
        except InputError as error:
            yield f"line {number}", {}, str(error)


def _parsed(line: str, file: TextFile) -> dict[str, Any]:
    if fault := file.fault(line):
        raise InputError(fault)
    try:
        entry = json.loads(line.removesuffix(","), strict=False)
        if is_deeper_than(entry, MAX_DEPTH):
            raise RecursionError
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        raise InputError(f"it is not JSON: {cause} at column {error.colno}") from None
    except RecursionError:
        raise InputError(f"it is nested more than {MAX_DEPTH} deep") from None
    except ValueError:
        raise InputError("it has a number of thousands of digits") from None
    if not isinstance(entry, dict):
        raise InputError("it is not a JSON object")
    return entry
