"""Schemas as pydantic and zod write them. The jsonschema package judges the answers."""

import enum
import json
from decimal import Decimal
from pathlib import Path
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest

from greenroom.pipeline.schemas import schema as schemas

Colour = enum.Enum("Colour", {"red": "red", "blue": "blue"})
UNIQUE = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}


def model_of(kind):
    config = pydantic.ConfigDict(extra="forbid")
    return pydantic.create_model("It", x=(kind, ...), __config__=config).model_json_schema()


def holding(schema):
    closed = {"required": ["x"], "additionalProperties": False}
    return {"type": "object", "properties": {"x": schema}, **closed}


def answering(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def calling(schema, choice="required"):
    function = {"name": "f", "parameters": schema, "strict": True}
    return {"tools": [{"type": "function", "function": function}], "tool_choice": choice}


ORDINARY = {
    "set": model_of(set[Colour]),
    "set of literals": model_of(frozenset[Literal["a", "b", "c"]]),
    "enum keys": model_of(dict[Colour, bool]),
    "path": model_of(Path),
    "uuid4": model_of(pydantic.UUID4),
    "decimal": model_of(Decimal),
    "record": holding(
        {
            "type": "object",
            "propertyNames": {"pattern": "^k$"},
            "additionalProperties": {"const": 1},
        }
    ),
    "optional": holding({"anyOf": [{"not": {}}, {"type": "boolean"}]}),
    "look-ahead": holding({"type": "string", "pattern": r"^(?!\.)(?!.*\.\.)[a(?=]{2}@b\b$"}),
    "a field named as a keyword": holding({"const": {"not": {}}, "uniqueItems": False}),
}


@pytest.mark.parametrize("schema", ORDINARY.values(), ids=ORDINARY)
def test_an_ordinary_schema_gets_answers_that_fit_it(coder, schema):
    closing = {str(ord(mark)): 4 for mark in '"}'}
    settings = {"n": 3, "seed": 0, "temperature": 1, "max_tokens": 400, "logit_bias": closing}
    for choice in coder.chat(**settings, **answering(schema)).choices:
        jsonschema.validate(json.loads(choice.message.content), schema)


def test_what_no_grammar_holds_is_checked_on_the_answer(coder):
    with coder.model.saying('{"x": [1, 2]}'):
        assert coder.chat(max_tokens=99, **answering(holding(UNIQUE))).choices[0].message.content
    with coder.model.saying('{"x": [1, 1]}'):
        assert coder.chat(**answering(holding(UNIQUE))).choices[0].finish_reason == "length"
        with pytest.raises(openai.APIError, match=r"the answer does not fit .* x: .*non-unique"):
            list(coder.chat(max_tokens=99, stream=True, **answering(holding(UNIQUE))))


@pytest.mark.parametrize("choice", ["required", "auto"])
def test_and_on_a_call(coder, choice):
    call = '{"name": "f", "arguments": {"x": [1, 1]}}'
    parts = [call] if choice == "required" else ["<tool_call>", call, "</tool_call>"]
    with coder.model.saying(*parts), pytest.raises(openai.APIError, match=r"call of f .* x: "):
        coder.chat(max_tokens=99, **calling(holding(UNIQUE), choice))


@pytest.mark.parametrize("form", [answering, calling])
@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "nonsense"}, "Invalid type: nonsense"),
        ({"type": "string", "pattern": "("}, "unclosed group"),
        ({"type": "array", "uniqueItems": 3}, "properties.x.uniqueItems"),
        ({"not": {"$ref": "file:///schema.json"}}, "schema.json"),
    ],
)
def test_a_wrong_schema_is_refused_in_its_own_terms(coder, form, schema, cause):
    with pytest.raises(openai.BadRequestError, match=cause) as refusal:
        coder.chat(**form(holding(schema)))
    assert not any(ours in refusal.value.message for ours in ("%json", "guidance", "start:"))


def test_a_check_that_would_never_end_is_stopped(monkeypatch):
    levels = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(60)}
    endless = {"contains": {"$ref": "#/$defs/d0"}, "$defs": levels | {"d60": {"minimum": 0}}}
    monkeypatch.setattr(schemas, "MAX_CHECK_SECONDS", 0.3)
    with pytest.raises(ValueError, match="takes more than the limit"):
        schemas.Schema.of(endless).check([1])
