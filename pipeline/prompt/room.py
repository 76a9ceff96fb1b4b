"""How many tokens a prompt and its answer may have together."""

import re
from dataclasses import dataclass

from greenroom.pipeline.errors import InputError

MAX_COUNTED_TOKENS = 1 << 19  # of a prompt that is only measured, if the context is shorter

_USUAL_ANSWER_TOKENS = 1024
_TOO_LONG = re.compile(r"the prompt has (at least )?\d+ tokens, but")


def is_too_long(error: InputError) -> bool:
    """By its words, as these are all that is left of one that a decoder has raised."""
    return bool(_TOO_LONG.match(str(error)))


@dataclass(frozen=True)
class Room:
    context: int
    pool: int  # the longest sequence that the KV pages hold
    tolerated: int = 0  # a prompt up to this length passes all the same

    @property
    def tokens(self) -> int:
        return min(self.context, self.pool)

    def check(self, length: int, *, is_partial: bool = False) -> None:
        """There must be room for the prompt and one token of the answer."""
        if length <= self.tolerated:
            return
        problem = f"the prompt has {'at least ' * is_partial}{length} tokens, but"
        if length >= self.context:
            raise InputError(f"{problem} the context holds {self.context}")
        if length >= self.pool:
            raise InputError(f"{problem} the KV page pool holds {self.pool}; raise --kv-pages")

    def for_answer(self, max_tokens: int | None, taken: int = 0) -> int:
        """What a prompt that can be shortened, down to `taken`, should leave free.

        Many clients send the whole context as `max_tokens`, which tells nothing of the answer.
        """
        free = self.tokens - taken
        if max_tokens is None or max_tokens >= free:
            max_tokens = min(_USUAL_ANSWER_TOKENS, self.tokens // 8)
        return max(1, min(max_tokens, free // 2))
