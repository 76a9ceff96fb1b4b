"""The columns that an answer adds to its row."""

import json
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import pyarrow as pa

from greenroom.batch.outcome import Outcome
from greenroom.batch.write.cells import as_arrow, as_text
from greenroom.pipeline.errors import InputError
from greenroom.pipeline.speech.options import SpeechOptions

_SCALARS = {
    "string": pa.string(),
    "integer": pa.int64(),
    "number": pa.float64(),
    "boolean": pa.bool_(),
}
_JSON_NAMES = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
_MAX_TYPED_DEPTH = 4  # below it, and so in a recursive schema, a value is JSON text


class AnswerColumns:
    """`text`, a column for each field of the JSON Schema, `finish_reason` and `error`.

    A recording that is timed has `segments` in place of the fields. A model that `thinks` has
    `reasoning` after them.
    """

    def __init__(
        self,
        schema: Mapping[str, Any] | None,
        speech: SpeechOptions | None = None,
        *,
        thinks: bool = False,
    ) -> None:
        self._schema = schema
        self._thinks = thinks
        self._is_object = schema is not None and bool(self._properties(schema))
        self.fields: dict[str, pa.DataType] = {}
        if speech and speech.is_timed:
            self.fields = {"segments": pa.list_(_segment_type(speech))}
        elif schema is not None:
            parts = self._properties(schema) or {"value": schema}
            self.fields = {name: self._type(part, _MAX_TYPED_DEPTH) for name, part in parts.items()}

    def schema(self, taken: Collection[str]) -> pa.Schema:
        """A name that is `taken` gets the prefix answer_, so that no column is lost."""
        used = set(taken)

        def free(name: str) -> str:
            while name in used:
                name = f"answer_{name}"
            used.add(name)
            return name

        text, *ending = ((free(name), pa.string()) for name in ("text", "finish_reason", "error"))
        fields = [(free(as_text(name)), kind) for name, kind in self.fields.items()]
        thoughts = [(free("reasoning"), pa.string())] * self._thinks
        return pa.schema([text, *fields, *thoughts, *ending])

    def cells(self, outcome: Outcome) -> list[Any]:
        value = outcome.value if outcome.segments is None else outcome.segments
        thoughts = [outcome.reasoning] * self._thinks
        return [outcome.text, *self._values(value), *thoughts, outcome.finish_reason, outcome.error]

    def appended(self, table: pa.Table, outcomes: Sequence[Outcome]) -> pa.Table:
        rows = list(map(self.cells, outcomes))
        for index, field in enumerate(self.schema(table.column_names)):
            cells = [as_arrow(row[index], field.type) for row in rows]
            table = table.append_column(field, pa.array(cells, field.type))
        return table

    def check_types(self, value: Any) -> None:
        """JSON's numbers have no bounds, and Arrow's do."""
        for (name, kind), cell in zip(self.fields.items(), self._values(value), strict=True):
            try:
                pa.scalar(as_arrow(cell, kind), kind)
            except (OverflowError, ValueError, TypeError, AttributeError):
                raise InputError(f"the answer's {name} does not fit the type {kind}") from None

    def _values(self, value: Any) -> list[Any]:
        if not self._is_object:
            return [value for _ in self.fields]
        return [value.get(name) if isinstance(value, dict) else None for name in self.fields]

    def _type(self, part: Any, room: int) -> pa.DataType:
        part = self._resolved(part)
        given = part.get("type", [])
        literals = [part["const"]] if "const" in part else part.get("enum", [])
        names = {given} if isinstance(given, str) else {*given}
        names = (names or {_JSON_NAMES.get(type(literal)) for literal in literals}) - {"null"}
        if names == {"array"} and room and "prefixItems" not in part:
            return pa.list_(self._type(part.get("items"), room - 1))
        if names == {"object"} and room and (properties := self._properties(part)):
            return pa.struct({name: self._type(p, room - 1) for name, p in properties.items()})
        return _SCALARS.get(names.pop(), pa.string()) if len(names) == 1 else pa.string()

    def _properties(self, part: Any) -> Mapping[str, Any]:
        properties: Mapping[str, Any] = self._resolved(part).get("properties", {})
        return properties

    def _resolved(self, part: Any) -> Mapping[str, Any]:
        """Through the references and the "or null" that pydantic writes."""
        for _ in range(16):
            if not isinstance(part, Mapping):
                break
            choices = [each for each in part.get("anyOf", []) if each != {"type": "null"}]
            if len(choices) == 1:
                part = choices[0]
            elif str(reference := part.get("$ref")).startswith("#"):
                part = self._schema
                for step in str(reference).split("/")[1:]:
                    part = part.get(step) if isinstance(part, Mapping) else None
            else:
                return part
        return {}


def _segment_type(speech: SpeechOptions) -> pa.DataType:
    times = dict.fromkeys(("start", "end"), pa.float64())
    fields = cue = times | {"text": pa.string()}
    if speech.word_timestamps:
        word = {"word": pa.string(), **times, "probability": pa.float64()}
        fields = fields | {"words": pa.list_(pa.struct(word))}
    if speech.subtitles:
        fields = fields | {"cues": pa.list_(pa.struct(cue))}
    return pa.struct(fields | ({"channel": pa.int64()} if speech.split_channels else {}))


def parse_answer(text: str, finish_reason: str) -> Any:
    """The grammar keeps it valid, unless the token limit or a stop string ends it early."""
    try:
        value, _ = json.JSONDecoder(parse_float=_finite).raw_decode(text.lstrip())
        if finish_reason != "length" or type(value) not in (int, float):  # 12 may be half of 1234
            return value
    except json.JSONDecodeError:
        pass
    except (ValueError, RecursionError):
        raise InputError("the JSON has a number that is too large, or nests too deep") from None
    cause = "the token limit" if finish_reason == "length" else "a stop string"
    raise InputError(f"the JSON was cut short by {cause}")


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(text)
    return number
