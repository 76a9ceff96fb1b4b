"""Constrained output, by llguidance."""

import json
from functools import cached_property
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from greenroom.kernels.arrays import Array
from greenroom.pipeline.errors import InputError, ModelError, one_line
from greenroom.pipeline.files import MAX_TOKENIZER_BYTES, read_text
from greenroom.pipeline.nesting import is_deeper_than
from greenroom.pipeline.package.spec import PipelineSpec

MAX_GRAMMAR_CHARS = 1 << 20
MAX_SCHEMA_DEPTH = 64

# As chat templates print JSON. Free white space lets a small model wander until max_tokens.
JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Fixed text would be forced as the tokenizer spells it, which fails where that is an added token.
_NO_FORCING = '%llguidance {"no_forcing": true}'

# What each byte of a bit mask adds to its eight logits.
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
_PENALTIES = np.where(_BITS, 0, -np.inf).astype(np.float32)


def compile_constraint(
    json_schema: dict[str, Any] | None, regex: str | None, grammar: str | None
) -> str | None:
    """The one constraint that was given, in llguidance's form."""
    given = [constraint for constraint in (json_schema, regex, grammar) if constraint is not None]
    if not given:
        return None
    if len(given) > 1:
        raise InputError("give only one of json_schema, regex and grammar")
    try:
        if is_deeper_than(json_schema, MAX_SCHEMA_DEPTH):
            raise ValueError(f"it is nested more than {MAX_SCHEMA_DEPTH} deep")
        text = given[0] if isinstance(given[0], str) else json.dumps(json_schema)
        if len(text) > MAX_GRAMMAR_CHARS:
            raise ValueError(f"it is longer than {MAX_GRAMMAR_CHARS:,} characters")
        if json_schema is not None:
            text = f"start: %json {json.dumps({'x-guidance': JSON_LAYOUT} | json_schema)}"
        elif regex is not None:
            text = json.loads(LLMatcher.grammar_from_regex(regex))["grammars"][0]["lark_grammar"]
        return f"{text}\n{_NO_FORCING}"
    except (TypeError, ValueError) as error:
        raise InputError(f"the constraint is not valid: {one_line(error)}") from None


class Constraint:
    """One answer's progress through its grammar."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    @property
    def is_complete(self) -> bool:
        return self._matcher.is_stopped()

    def mask(self, logits: Array) -> None:
        allowed = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        logits += _PENALTIES.take(allowed, axis=0).ravel()[: len(logits)]

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            problem = one_line(ValueError(self._matcher.get_error()))
            raise InputError(f"the constraint cannot be followed: {problem}")


class Constraints:
    """Starts constraints for one model. The first takes a moment, to index the vocabulary."""

    def __init__(self, spec: PipelineSpec) -> None:
        self._spec = spec

    def start(self, grammar: str) -> Constraint:
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0)
        if matcher.is_error():
            problem = one_line(ValueError(matcher.get_error()))
            raise InputError(f"the constraint is not valid: {problem}")
        return Constraint(matcher)

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        spec = self._spec
        if spec.tokenizer is None:
            raise InputError("constrained output needs a tokenizer, and this package has none")
        text = read_text(spec.tokenizer, limit=MAX_TOKENIZER_BYTES)
        try:
            return LLTokenizer(text, spec.vocab_size, list(spec.eos_tokens) or None)
        except ValueError as error:
            raise ModelError(f"this tokenizer cannot be constrained: {one_line(error)}") from None
