"""A caller's JSON schema, as a rule of a grammar and a check of the finished answer."""

import json
import re
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from llguidance import LLMatcher

from greenroom.pipeline.errors import InputError, one_line
from greenroom.pipeline.nesting import is_deeper_than
from greenroom.pipeline.prompt.text.unicode import well_formed
from greenroom.pipeline.schemas.loosening import loosened

MAX_GRAMMAR_CHARS = 1 << 20
MAX_SCHEMA_DEPTH = 64
MAX_CHECK_SECONDS = 10

# As chat templates print JSON. Free white space lets a small model wander until max_tokens.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_REMEMBERED_CHARS = 1 << 15
_VALIDATOR = Path(__file__).with_name("validator.py")
# Where llguidance points into a grammar that we wrote, or quotes it.
_OUR_GRAMMAR = re.compile(
    r"^at \d+\(\d+\): failed to compile JSON schema: |^at 1\(\d+\): |\n *\d+ \| .*", re.S
)


@dataclass(frozen=True)
class Schema:
    rule: str  # in llguidance's Lark
    unenforced: str | None = None  # the schema as JSON, if the rule allows more than it does

    @staticmethod
    def of(schema: Mapping[str, Any]) -> "Schema":
        try:
            if is_deeper_than(dict(schema), MAX_SCHEMA_DEPTH):
                raise ValueError(f"it is nested more than {MAX_SCHEMA_DEPTH} deep")
            text = checked_source(json.dumps(dict(schema), ensure_ascii=False, allow_nan=False))
            return (_compile_once if len(text) < _REMEMBERED_CHARS else _compile)(text)
        except (TypeError, ValueError) as error:
            raise not_valid(str(error)) from None

    def check(self, value: object, subject: str = "the answer") -> None:
        if self.unenforced and (problem := _validate(self.unenforced, json.dumps(value))):
            raise InputError(f"{subject} does not fit its schema: {problem}")

    def check_text(self, text: str) -> None:
        """An answer that was cut short is no JSON, and its `finish_reason` says why."""
        with suppress(json.JSONDecodeError, RecursionError):
            self.check(json.loads(text))


def checked_source(text: str) -> str:
    if len(text) > MAX_GRAMMAR_CHARS:
        raise ValueError(f"it is longer than {MAX_GRAMMAR_CHARS:,} characters")
    return well_formed(text)


def not_valid(problem: str) -> InputError:
    cause = one_line(ValueError(_OUR_GRAMMAR.sub("", problem)))
    return InputError(f"the constraint is not valid: {cause}")


def _compile(text: str) -> Schema:
    schema = json.loads(text)
    rule, _, remarks = _try(schema)
    if all(remark.startswith("Unknown format") for remark in remarks):  # those are annotations
        return Schema(rule)
    rule, has_failed, remarks = _try(loosened(schema))
    if problem := remarks[0] if has_failed else _validate(text):
        raise ValueError(problem)
    return Schema(rule, text)


_compile_once = lru_cache(maxsize=256)(_compile)


def _try(schema: Any) -> tuple[str, bool, list[str]]:
    """Its rule, and either llguidance's error or what that leaves out."""
    if schema is False:
        raise ValueError("no answer fits it")
    options = {**schema.get("x-guidance", _LAYOUT), "lenient": True}
    rule = f"%json {json.dumps(schema | {'x-guidance': options})}"
    return rule, *LLMatcher.validate_grammar_with_warnings(f"start: {rule}")


def _validate(*documents: str) -> str | None:
    """What is wrong with a schema, or with the value that follows it."""
    given = f"[{', '.join(documents)}]".encode()
    try:
        command = [sys.executable, "-P", str(_VALIDATOR)]
        said = subprocess.run(
            command, input=given, capture_output=True, timeout=MAX_CHECK_SECONDS, check=True
        ).stdout
    except subprocess.TimeoutExpired:
        return f"checking it takes more than the limit of {MAX_CHECK_SECONDS} s"
    except subprocess.CalledProcessError as error:
        return f"checking it failed with status {error.returncode}"
    return one_line(ValueError(json.loads(said))) if said else None
