"""The kinds of state that a sequence keeps between steps."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from greenroom.kernels.rounding import ceil_div

PAGE_TOKENS = 32


def pages_for(tokens: int) -> int:
    return ceil_div(tokens, PAGE_TOKENS)


class CacheGroup(NamedTuple):
    """Layers whose state is kept and freed together. One block of it serves them all.

    full       a block is a page of KV, and a token sees every earlier one
    window     likewise, but it sees only the first `sinks` and the latest `window`
    cross      `length` positions of KV, written once from an encoder's frames
    recurrent  a block is the whole state after some token
    """

    kind: Literal["full", "window", "cross", "recurrent"]
    window: int = 0
    sinks: int = 0
    length: int = 0

    @staticmethod
    def seen_through(windows: Iterable[int | None], sinks: int = 0) -> "CacheGroup":
        """For KV that layers with these windows read. None sees everything."""
        sizes = [window or 0 for window in windows]
        return CacheGroup("window", max(sizes), sinks) if sizes and all(sizes) else FULL

    @property
    def grows(self) -> bool:
        """Whether each token adds to it."""
        return self.kind in ("full", "window")

    def most_pages(self, length: int, chunk: int) -> int:
        """How many a sequence needs at once, on its way to this length in chunks of this size."""
        sliding = pages_for(self.sinks) + pages_for(self.window + chunk) + 1
        return min(pages_for(length), sliding) if self.window else pages_for(self.length or length)

    def hidden_pages(self, position: int) -> range:
        """Those that no token from this position on will see."""
        if not self.window:
            return range(0)
        return range(pages_for(self.sinks), (position - self.window + 1) // PAGE_TOKENS)


FULL, RECURRENT = CacheGroup("full"), CacheGroup("recurrent")
