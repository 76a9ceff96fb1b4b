"""Who holds each block of one cache group, and which blocks are worth keeping when nobody does."""

from collections import Counter, OrderedDict
from collections.abc import Sequence

FREED = -1  # in a page table: a page that no layer can see any more


class BlockPool:
    """A block is free, held by sequences, or idle: unheld, but found by its key until evicted."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.holders: Counter[int] = Counter()
        self.free = list(reversed(range(size)))  # a stack, so that touched memory is reused first
        self.idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self.free) + len(self.idle)

    def allocate(self) -> int:
        if not self.free:
            self._evict(next(iter(self.idle)))
        block = self.free.pop()
        self.holders[block] = 1
        return block

    def find(self, key: bytes) -> int | None:
        return self._block_of.get(key)

    def hold(self, key: bytes) -> int:
        block = self._block_of[key]
        self.idle.pop(block, None)
        self.holders[block] += 1
        return block

    def release(self, blocks: Sequence[int]) -> None:
        # Last first: a page is no use without those before it, so it should be evicted earlier.
        for block in reversed(blocks):
            if block == FREED:
                continue
            self.holders[block] -= 1
            if not self.holders[block]:
                del self.holders[block]
                if block in self._key_of:
                    self.idle[block] = None
                else:
                    self.free.append(block)

    def publish(self, block: int, key: bytes) -> bool:
        """Offer a block to other sequences, unless they have its like. Nobody may write to it."""
        if is_new := key not in self._block_of:
            self._block_of[key], self._key_of[block] = block, key
        return is_new

    def withdraw(self, key: bytes) -> None:
        """Free the block that has this key, if it is idle."""
        if (block := self.find(key)) is not None and block in self.idle:
            self._evict(block)

    def is_published(self, block: int) -> bool:
        return block in self._key_of

    def _evict(self, block: int) -> None:
        del self.idle[block], self._block_of[self._key_of.pop(block)]
        self.free.append(block)
