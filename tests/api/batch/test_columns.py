import json
from typing import Literal

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel

from greenroom import InputError
from greenroom.batch.outcome import Outcome
from greenroom.batch.write.cells import as_csv, as_json, common_type, sort_of
from greenroom.batch.write.columns import AnswerColumns, parse_answer


class Item(BaseModel):
    price: float


class Invoice(BaseModel):
    number: int | None
    kind: Literal["bill", "receipt"]
    items: list[Item]
    either: int | str
    text: bool


def test_a_schemas_fields_become_typed_columns_and_none_is_lost():
    value = {"number": 7, "kind": "bill", "items": [{"price": 2}], "either": 1, "text": True}
    outcomes = [Outcome(text="t", finish_reason="stop", value=value), Outcome(error="no")]
    table = AnswerColumns(Invoice.model_json_schema()).appended(
        pa.table({"kind": [1, 2]}), outcomes
    )
    assert table.schema == pa.schema(
        {
            "kind": pa.int64(),
            "text": pa.string(),
            "number": pa.int64(),
            "answer_kind": pa.string(),
            "items": pa.list_(pa.struct({"price": pa.float64()})),
            "either": pa.string(),
            "answer_text": pa.bool_(),
            "finish_reason": pa.string(),
            "error": pa.string(),
        }
    )
    assert [list(row.values()) for row in table.to_pylist()] == [
        [1, "t", 7, "bill", [{"price": 2.0}], "1", True, "stop", None],
        [2, *[None] * 7, "no"],
    ]


def test_a_schema_that_is_no_object_gives_one_column():
    assert AnswerColumns({"type": "array", "items": {"enum": [1, 2]}}).fields == {
        "value": pa.list_(pa.int64())
    }
    assert list(AnswerColumns({"properties": {"next": {"$ref": "#"}}}).fields) == ["next"]


def test_a_number_that_arrow_cannot_hold_is_an_error():
    with pytest.raises(InputError, match="value does not fit the type int64"):
        AnswerColumns({"type": "integer"}).check_types(2**63)


@pytest.mark.parametrize(
    ("text", "reason", "cause"),
    [
        ('{"a": "b', "length", "cut short by the token limit"),
        ("12", "length", "cut short by the token limit"),
        ('{"a": ', "stop", "cut short by a stop string"),
        ("[1e999]", "stop", "too large"),
    ],
)
def test_json_that_is_not_whole_is_an_error(text, reason, cause):
    with pytest.raises(InputError, match=cause):
        parse_answer(text, reason)


def test_json_that_ends_just_at_the_limit_is_whole():
    assert parse_answer('{"a": 1}', "length") == {"a": 1}


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.text("=+-@ \t\r\n\0a1;(\uff1d", max_size=5))
def test_no_text_starts_a_formula_in_csv(text):
    cell = as_csv(text)
    assert cell.replace("'", "") == text.replace("\0", "")
    assert not any(start in cell for start in (";=", ";+", ";-", ";@", "\n=", "\r="))
    if cell.lstrip().startswith(("=", "+", "-", "@", "\uff1d")):
        assert float(cell) < 0


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.text(st.sampled_from("a\n\r\x85\u2028\ud800é\\")))
def test_any_text_is_one_line_of_json(text):
    [line] = as_json(text).encode().decode().splitlines()
    assert json.loads(line) == text.replace("\ud800", "\ufffd")


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        ([1, None, 2**60], pa.int64()),
        ([1, 0.5], pa.float64()),
        ([2**60, 0.5], pa.string()),
        ([True, None], pa.bool_()),
        ([1, "a", [2]], pa.string()),
        ([None], pa.string()),
    ],
)
def test_a_column_of_json_gets_a_type_that_loses_nothing(values, kind):
    assert common_type(map(sort_of, values)) == kind
