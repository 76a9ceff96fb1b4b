"""`structured_outputs`, and the `guided_*` parameters that it replaced."""

import json
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field
from pydantic_core import from_json

from greenroom.pipeline.schemas.schema import MAX_GRAMMAR_CHARS
from greenroom.protocols.errors import Json
from greenroom.protocols.parameters import Closed

MAX_OPTIONS = 10_000


def _parsed(schema: object) -> object:
    if isinstance(schema, str) and len(schema) > MAX_GRAMMAR_CHARS:
        raise ValueError(f"it is longer than {MAX_GRAMMAR_CHARS:,} characters")
    return from_json(schema, allow_inf_nan=False) if isinstance(schema, str) else schema


JsonSchema = Annotated[dict[str, Any], BeforeValidator(_parsed)]  # or its text
Choices = Annotated[list[str], Field(min_length=1, max_length=MAX_OPTIONS, fail_fast=True)]


class StructuredOutputs(Closed):
    json_schema: JsonSchema | None = Field(default=None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = None
    # Each of these may have only the values that ask for what is done anyway.
    disable_fallback: bool | None = None
    disable_any_whitespace: bool | None = None
    disable_additional_properties: Literal[False] | None = None
    whitespace_pattern: None = None
    structural_tag: None = None

    def constraints(self) -> dict[str, Json]:
        """By the parameter that gives it, each as an option of `generate`."""
        options: dict[str, Json] = {
            "json": {"json_schema": self.json_schema},
            "json_object": {"json_schema": {"type": "object"} if self.json_object else None},
            "regex": {"regex": self.regex},
            "choice": {"grammar": one_of(self.choice)},
            "grammar": {"grammar": self.grammar},
        }
        return {f"structured_outputs.{name}": option for name, option in options.items()}


def one_of(choices: list[str] | None) -> str | None:
    if choices is None:
        return None
    spelt = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in choices)
    return "start: CHOICE\nCHOICE: " + spelt.replace("\x7f", r"\u007f")  # Lark takes no bare DEL
