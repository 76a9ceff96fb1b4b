"""Who holds each KV page, and which pages are worth keeping when nobody does."""

import hashlib
from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence

FREED = -1  # in a page table: a page that no layer can see any more


def page_key(previous: bytes, tokens: Sequence[int], media: Iterable[bytes]) -> bytes:
    """Names a page by its prefix, its tokens, and the media that start in it."""
    digest = hashlib.blake2b(previous + array("q", tokens).tobytes(), digest_size=16)
    for content_hash in media:
        digest.update(content_hash)
    return digest.digest()


class PagePool:
    """A page is free, held by sequences, or idle: unheld, but found by its key until evicted."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.holders: Counter[int] = Counter()
        self.free = list(reversed(range(size)))  # a stack, so that touched memory is reused first
        self.idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self.free) + len(self.idle)

    def allocate(self) -> int:
        if self.free:
            page = self.free.pop()
        else:
            page, _ = self.idle.popitem(last=False)
            del self._page_of[self._key_of.pop(page)]
        self.holders[page] = 1
        return page

    def find(self, key: bytes) -> int | None:
        return self._page_of.get(key)

    def hold(self, page: int) -> None:
        self.idle.pop(page, None)
        self.holders[page] += 1

    def release(self, pages: Sequence[int]) -> None:
        # Last first: a page is no use without those before it, so it should be evicted earlier.
        for page in reversed(pages):
            if page == FREED:
                continue
            self.holders[page] -= 1
            if not self.holders[page]:
                del self.holders[page]
                if page in self._key_of:
                    self.idle[page] = None
                else:
                    self.free.append(page)

    def publish(self, page: int, key: bytes) -> None:
        """Offer a full page to other sequences. From now on nobody may write to it."""
        if key not in self._page_of:
            self._page_of[key], self._key_of[page] = page, key

    def is_published(self, page: int) -> bool:
        return page in self._key_of
