"""One answer as the scheduler sees it: its tokens so far, and the blocks that have seen them."""

import hashlib
from array import array
from dataclasses import dataclass, field
from typing import NamedTuple

from greenroom.kernels.plan import PAGE_TOKENS, CacheGroup
from greenroom.pipeline.package.spans import around


@dataclass(eq=False)
class Sequence:
    id: int
    tokens: list[int]
    prompt_len: int
    media: list[tuple[int, bytes]] = field(default_factory=list)  # first position, content hash
    spans: list[range] = field(default_factory=list)  # of tokens that see each other
    adapter: int = 0  # as a chunk has it. Its hash is among the `media`, at position 0
    longest_short: int = 2**31  # past this length, every position is computed in another way
    is_long: bool = False  # which way its blocks and keys are of
    limit: int = 2**31  # the length at which it ends, if nothing ends it sooner
    waits_for_inputs: bool = False  # of its last token
    unscored: range = range(0)  # prompt positions whose logits are still wanted
    computes_answer: bool = False  # its generated tokens' rows are needed, so no cache spares them
    cached_tokens: int | None = None  # found in the cache when it first started

    # What it has while it runs.
    lane: int = -1
    computed: int = 0  # positions in steps that are committed
    scheduled: int = 0  # and in those that are under way
    pages: dict[CacheGroup, list[int]] = field(default_factory=dict)
    states: dict[int, int] = field(default_factory=dict)  # by how many tokens each block has seen
    marks: tuple[int, ...] = ()  # lengths from which a later request is likely to go on
    latest_snapshot: bytes = b""  # the key of the one that it will give up for its next
    stops: int = 0  # how often it has left the running

    _keys: list[bytes] = field(default_factory=list)

    @property
    def has_outgrown(self) -> bool:
        """Whether it has become long since its blocks were computed."""
        return not self.is_long and len(self.tokens) > self.longest_short

    def become_long(self) -> None:
        self.is_long = True
        self._keys.clear()

    def key(self, page: int) -> bytes:
        """Names all that a page depends on: the page before, its tokens, the media that start.

        One that ends inside a span depends on the rest of that span too.
        """
        while len(self._keys) <= page:
            first = len(self._keys) * PAGE_TOKENS
            end = around(self.spans, first + PAGE_TOKENS).stop
            tokens = array("q", self.tokens[first:end]).tobytes()
            content, salt = b"".join(self._keys[-1:]) + tokens, b"long" * self.is_long
            digest = hashlib.blake2b(content, digest_size=16, salt=salt)
            for start, content_hash in self.media:
                if first <= start < end:
                    digest.update(b"%d:%b" % (start, content_hash))
            self._keys.append(digest.digest())
        return self._keys[page]

    def whole_pages(self, most: int) -> int:
        """The most pages, up to `most`, that do not end inside a span."""
        while span := around(self.spans, most * PAGE_TOKENS):
            most = span.start // PAGE_TOKENS
        return most


class Part(NamedTuple):
    """A sequence's share of one step."""

    sequence: Sequence
    start: int
    end: int
    scored: range  # positions whose logits tell how likely the prompt's next token was
    draws: bool  # its last row gives the sequence's next token
    stops: int
    drafts: tuple[int, ...] = ()  # guessed tokens, which its last rows are fed; each draws too

    @property
    def is_decode(self) -> bool:
        """One generated token, with any drafts."""
        is_one = self.end - self.start == 1 + len(self.drafts)
        return is_one and self.draws and self.start >= self.sequence.prompt_len

    @property
    def is_void(self) -> bool:
        """Its sequence has ended, or was preempted, while it was under way."""
        return self.stops != self.sequence.stops
