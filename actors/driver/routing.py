"""Which replica takes a request: the one that holds its prefix, unless that one is much busier."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Protocol, TypeVar

from cachetools import LRUCache

from greenroom.kernels.plan import PAGE_TOKENS
from greenroom.pipeline.decode import sequence

# Much busier means more than this many times the least load, plus this many sequences.
_BUSIER_BY_FACTOR, _BUSIER_BY_SEQUENCES = 1.25, 4


def page_keys(tokens: list[int], content_hashes: list[tuple[int, bytes]]) -> list[bytes]:
    """Those under which a decoder keeps the pages of these tokens, the last being uncomputed."""
    whole = sequence.Sequence(0, tokens, len(tokens), content_hashes)
    return [whole.key(page) for page in range((len(tokens) - 1) // PAGE_TOKENS)]


class Prefixes:
    """A guess at a decoder's cache: the latest pages that it was sent, as many as it can keep."""

    def __init__(self, pages: int) -> None:
        self._keys: LRUCache[bytes, None] = LRUCache(pages)

    def held(self, keys: Sequence[bytes]) -> int:
        return len(list(takewhile(self._keys.__contains__, keys)))

    def add(self, keys: Sequence[bytes]) -> None:
        """As in the decoder, a sequence's last pages are dropped first."""
        for key in reversed(keys[: int(self._keys.maxsize)]):
            self._keys[key] = None


class Candidate(Protocol):
    load: int
    prefixes: Prefixes


C = TypeVar("C", bound=Candidate)


def choose(candidates: Sequence[C], keys: Sequence[bytes]) -> C:
    """Among equals, the first."""
    most = _BUSIER_BY_FACTOR * min(c.load for c in candidates) + _BUSIER_BY_SEQUENCES
    willing = (c for c in candidates if c.load <= most)
    return min(willing, key=lambda c: (-c.prefixes.held(keys), c.load))
