"""Constrained output, by llguidance."""

import json
import re
from functools import cached_property

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.gbnf_to_lark import gbnf_to_lark

from greenroom.kernels.arrays import Array
from greenroom.kernels.draw import mask_words
from greenroom.pipeline.errors import InputError, ModelError, one_line
from greenroom.pipeline.package.spec import PipelineSpec
from greenroom.pipeline.prompt.text.vocabulary import whole_tokenizer_json
from greenroom.pipeline.schemas.schema import Schema, checked_source, not_valid

MAX_GBNF_RULES, MAX_GBNF_CHARS = 256, 1 << 16  # reading takes time in proportion to their product

# Fixed text would be forced as the tokenizer spells it, which fails where that is an added token.
_NO_FORCING = '%llguidance {"no_forcing": true}'
_GBNF_START = re.compile(r"^[ \t]*root\s*::=", re.M)
_MOST_SPELLINGS = 24


def compile_constraint(schema: Schema | None, regex: str | None, grammar: str | None) -> str | None:
    """The one constraint that was given, in llguidance's form."""
    given = [constraint for constraint in (schema, regex, grammar) if constraint is not None]
    if not given:
        return None
    if len(given) > 1:
        raise InputError("give only one of json_schema, regex and grammar")
    if isinstance(source := given[0], Schema):
        return f"start: {source.rule}\n{_NO_FORCING}"
    try:
        text = checked_source(source)
        if regex is not None:
            text = json.loads(LLMatcher.grammar_from_regex(text))["grammars"][0]["lark_grammar"]
        elif _GBNF_START.search(text):
            text = _from_gbnf(text)
    except ValueError as error:
        raise not_valid(str(error)) from None
    return f"{text}\n{_NO_FORCING}"


def _from_gbnf(text: str) -> str:
    if len(text) > MAX_GBNF_CHARS or text.count("::=") > MAX_GBNF_RULES:
        limits = f"{MAX_GBNF_RULES} rules and {MAX_GBNF_CHARS:,} characters"
        raise ValueError(f"in GBNF, the limits are {limits}; Lark may be longer")
    try:
        return gbnf_to_lark(text)
    except Exception as error:  # it raises nothing more specific
        raise ValueError(str(error)) from None


class Constraint:
    """One answer's progress through its grammar."""

    def __init__(self, matcher: LLMatcher, tokenizer: LLTokenizer) -> None:
        self._matcher, self._tokenizer = matcher, tokenizer
        self._allowed: Array | None = None

    @property
    def is_complete(self) -> bool:
        return self._matcher.is_stopped()

    def allowed(self) -> Array:
        """As `Want.allowed` has it."""
        if self._allowed is None:
            mask = self._matcher.compute_bitmask()
            self._check()
            self._allowed = np.frombuffer(mask, np.uint32, mask_words(self._tokenizer.vocab_size))
        return self._allowed

    def forced(self) -> int | None:
        """Where every allowed token is a start of one text, the longest of them."""
        if self.is_complete or np.count_nonzero(mask := self.allowed()) > _MOST_SPELLINGS:
            return None
        words = np.flatnonzero(mask)
        bits = np.unpackbits(mask[words, None].view(np.uint8), axis=1, bitorder="little")
        tokens = (32 * words[:, None] + np.arange(32))[bits.astype(bool)][: _MOST_SPELLINGS + 1]
        texts = {self._tokenizer.decode_bytes([token]): token for token in tokens.tolist()}
        longest = max(texts, key=len, default=b"")
        is_forced = len(tokens) <= _MOST_SPELLINGS and all(map(longest.startswith, texts))
        return texts.get(longest) if is_forced else None

    def accept(self, token: int) -> None:
        self._allowed = None
        self._matcher.consume_token(token)
        self._check()

    def fork(self) -> "Constraint":
        """llguidance can also roll tokens back, but not in every grammar."""
        other = Constraint(self._matcher.deep_copy(), self._tokenizer)
        other._allowed = self._allowed
        return other

    def _check(self) -> None:
        if self._matcher.is_error():
            problem = one_line(ValueError(self._matcher.get_error().replace("<non-verbose/>", "")))
            raise InputError(f"the constraint cannot be followed: {problem}")


class Constraints:
    """Starts constraints for one model. The first takes a moment, to index the vocabulary."""

    def __init__(self, spec: PipelineSpec) -> None:
        self._spec = spec

    def start(self, grammar: str) -> Constraint:
        terse = LLParserLimits(verbose_errors=False)  # or an error quotes the whole grammar
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=terse)
        if matcher.is_error():
            raise not_valid(matcher.get_error())
        return Constraint(matcher, self._tokenizer)

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        spec = self._spec
        if spec.tokenizer is None:
            raise InputError("constrained output needs a tokenizer, and this package has none")
        text = whole_tokenizer_json(spec.tokenizer, spec.vocab_size)
        try:
            return LLTokenizer(text, spec.vocab_size, list(spec.eos_tokens) or None)
        except ValueError as error:
            raise ModelError(f"this tokenizer cannot be constrained: {one_line(error)}") from None
