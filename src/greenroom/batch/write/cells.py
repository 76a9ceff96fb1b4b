"""Any value, as a cell of JSON, CSV or Arrow."""

import base64
import json
import math
import re
from collections.abc import Iterable
from datetime import date, time
from typing import Any

import pyarrow as pa

from greenroom.pipeline.prompt.text.unicode import well_formed

_INT64 = range(-(1 << 63), 1 << 63)
_EXACT_IN_A_FLOAT = range(-(1 << 53), 1 << 53)
# Spreadsheets skip white space, and some take the full-width forms too.
_FORMULA = re.compile(r"[\t\r]|[\s\ufeff\u200b]*[=+\-@\uff1d\uff0b\uff0d\uff20]")
# One that expects semicolons misses our quotes, and starts a cell after these.
_INNER_FORMULA = re.compile(r"(?<=;)(?= *[=+\-@])|(?<=[\r\n])(?= *=)")
_NUMBER = re.compile(r"-[0-9]+(\.[0-9]+)?")


def as_json(value: Any) -> str:
    text = well_formed(json.dumps(_plain(value), ensure_ascii=False))
    # Many readers of JSONL would end the line at these.
    return re.sub("[\x85\u2028\u2029]", lambda c: f"\\u{ord(c[0]):04x}", text)


def as_text(value: Any) -> str:
    plain = _plain(value)
    return well_formed(plain) if isinstance(plain, str) else as_json(plain)


def as_csv(value: Any, *, is_trusted: bool = False) -> str | float | None:
    """A leading apostrophe keeps a spreadsheet from running text as a formula."""
    if (plain := _plain(value)) is None or type(plain) in (int, float):
        return plain  # type: ignore[no-any-return]
    text = as_text(plain).replace("\0", "")
    if is_trusted or _NUMBER.fullmatch(text):
        return text
    return ("'" if _FORMULA.match(text) else "") + _INNER_FORMULA.sub("'", text)


def as_arrow(value: Any, kind: pa.DataType) -> Any:
    """A value from JSON. A column of strings takes anything, as JSON text."""
    if value is None:
        return None
    if pa.types.is_string(kind):
        return as_text(value)
    if pa.types.is_list(kind):
        return [as_arrow(item, kind.value_type) for item in value]
    if pa.types.is_struct(kind):
        return {field.name: as_arrow(value.get(field.name), field.type) for field in kind}
    if pa.types.is_integer(kind) and int(value) not in _INT64:
        raise OverflowError
    return float(value) if pa.types.is_floating(kind) else value


def sort_of(value: Any) -> str:
    """All that `common_type` needs to know of a value from JSON."""
    if type(value) is int and value not in _EXACT_IN_A_FLOAT:
        return "long" if value in _INT64 else "str"
    return type(value).__name__


def common_type(sorts: Iterable[str]) -> pa.DataType:
    present = set(sorts) - {"NoneType"}
    if present and present <= {"int", "long"}:
        return pa.int64()
    if present and present <= {"int", "float"}:
        return pa.float64()
    return pa.bool_() if present == {"bool"} else pa.string()


def _plain(value: Any) -> Any:
    match value:
        case float() if not math.isfinite(value):
            return None
        case None | str() | int() | float():
            return value
        case dict():
            return {str(key): _plain(item) for key, item in value.items()}
        case list() | tuple():
            return list(map(_plain, value))
        case bytes():
            return base64.b64encode(value).decode()
        case date() | time():
            return value.isoformat()
    return str(value)
