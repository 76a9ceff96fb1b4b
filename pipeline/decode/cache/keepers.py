"""Each cache group has a keeper, which gives sequences its blocks and takes them back.

Prefixes are shared by whole pages, so a hit is counted in pages in every kind of group.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from itertools import chain

from greenroom.kernels.plan import FULL, PAGE_TOKENS, RECURRENT, CacheGroup, pages_for
from greenroom.pipeline.decode.cache.pool import FREED, BlockPool
from greenroom.pipeline.decode.sequence import Sequence


class Keeper(ABC):
    def __init__(self, group: CacheGroup, pool: BlockPool, *, shares: bool) -> None:
        self.group, self.pool, self._shares = group, pool, shares

    @abstractmethod
    def longest_hit(self, sequence: Sequence, most: int) -> int:
        """The most pages, up to `most`, after which the sequence could go on from this cache."""

    @abstractmethod
    def cost(self, sequence: Sequence, hit: int) -> int:
        """How many available blocks it will take for its tokens so far."""

    @abstractmethod
    def attach(self, sequence: Sequence, hit: int) -> None: ...

    def extend(self, sequence: Sequence, end: int, spare: int) -> bool:
        """Make room up to `end`, if there is any. What is optional leaves `spare` blocks."""
        return True

    def commit(self, sequence: Sequence, end: int) -> None:  # noqa: B027
        """The positions from `sequence.computed` to `end` are now computed."""

    def rewind(self, sequence: Sequence) -> None:  # noqa: B027
        """What lies past `sequence.computed` is void. Pages stay, to be written over."""

    def release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.pages.pop(self.group))


class PageKeeper(Keeper):
    """Full and windowed KV. A window's pages are freed as it moves on.

    Beside a full group it `is_sparse`: it caches only the pages that a mark, or the end of an
    answer, would see. Otherwise it would soon hold as many as the full group does.
    """

    def __init__(
        self, group: CacheGroup, pool: BlockPool, chunk: int, *, shares: bool, is_sparse: bool
    ) -> None:
        super().__init__(group, pool, shares=shares)
        self._chunk, self._is_sparse = chunk, is_sparse

    def peak(self, length: int) -> int:
        """The most pages that a sequence holds at once, on its way to this length."""
        return min(pages_for(length), self.group.most_pages(length, self._chunk) + self._is_sparse)

    def longest_hit(self, sequence: Sequence, most: int) -> int:
        while True:
            missing = (n for n in self._seen_after(most) if self.pool.find(sequence.key(n)) is None)
            if (page := next(missing, None)) is None:
                return most
            most = page  # every longer hit would see that page

    def cost(self, sequence: Sequence, hit: int) -> int:
        found = (self.pool.find(sequence.key(page)) for page in self._seen_after(hit))
        return self.peak(len(sequence.tokens)) - sum(page in self.pool.holders for page in found)

    def attach(self, sequence: Sequence, hit: int) -> None:
        table = sequence.pages[self.group] = [FREED] * hit
        for page in self._seen_after(hit):
            table[page] = self.pool.hold(sequence.key(page))

    def extend(self, sequence: Sequence, end: int, spare: int) -> bool:
        table = sequence.pages[self.group]
        while len(table) * PAGE_TOKENS < end:
            if not self.pool.available:
                return False
            table.append(self.pool.allocate())
        return True

    def commit(self, sequence: Sequence, end: int) -> None:
        table, start = sequence.pages[self.group], sequence.computed
        for page in range(start // PAGE_TOKENS, end // PAGE_TOKENS) if self._shares else ():
            if not self._is_sparse or any(self._sees(mark, page) for mark in sequence.marks):
                self.pool.publish(table[page], sequence.key(page))
        # A sparse group keeps what the last whole page would see, in case the answer ends here.
        hidden = self.group.hidden_pages(end - end % PAGE_TOKENS if self._is_sparse else end)
        for page in reversed(hidden):
            if table[page] == FREED:
                break
            self.pool.release([table[page]])
            table[page] = FREED

    def release(self, sequence: Sequence) -> None:
        if self._shares and self._is_sparse:
            for page in self._seen_after(sequence.computed // PAGE_TOKENS):
                if (block := sequence.pages[self.group][page]) != FREED:
                    self.pool.publish(block, sequence.key(page))
        super().release(sequence)

    def _sees(self, position: int, page: int) -> bool:
        return page < position // PAGE_TOKENS and page not in self.group.hidden_pages(position)

    def _seen_after(self, pages: int) -> Iterable[int]:
        """Which of the first pages the next token sees. The last counts even if it does not."""
        if hidden := self.group.hidden_pages(pages * PAGE_TOKENS):
            return chain(range(hidden.start), range(min(hidden.stop, pages - 1), pages))
        return range(pages)


class CrossKeeper(Keeper):
    """An encoder's KV. It is written anew whenever a sequence starts, so it limits no hit."""

    def longest_hit(self, sequence: Sequence, most: int) -> int:
        return most

    def cost(self, sequence: Sequence, hit: int) -> int:
        return pages_for(self.group.length)

    def attach(self, sequence: Sequence, hit: int) -> None:
        sequence.pages[self.group] = [self.pool.allocate() for _ in range(self.cost(sequence, hit))]


class StateKeeper(Keeper):
    """Recurrent state. A step reads one block and writes another, so any can stay as a snapshot.

    A sequence leaves one at each of its marks, and one at the last page's end that a step has met.
    """

    def longest_hit(self, sequence: Sequence, most: int) -> int:
        hits = (n for n in range(most, 0, -1) if self.pool.find(sequence.key(n - 1)) is not None)
        return next(hits, 0)

    def cost(self, sequence: Sequence, hit: int) -> int:
        return 2

    def attach(self, sequence: Sequence, hit: int) -> None:
        if hit:
            sequence.states[hit * PAGE_TOKENS] = self.pool.hold(sequence.key(hit - 1))

    def extend(self, sequence: Sequence, end: int, spare: int) -> bool:
        if not self.pool.available:
            return False
        sequence.states[end] = self.pool.allocate()
        for mark in sequence.marks:
            if sequence.scheduled < mark < end and self.pool.available > spare:
                sequence.states[mark] = self.pool.allocate()
        return True

    def commit(self, sequence: Sequence, end: int) -> None:
        for length in sorted(length for length in sequence.states if length <= end):
            if self._shares and length > sequence.computed and length % PAGE_TOKENS == 0:
                self._leave_snapshot(sequence, length)
            if length < end:
                self.pool.release([sequence.states.pop(length)])

    def rewind(self, sequence: Sequence) -> None:
        void = [length for length in sequence.states if length > sequence.computed]
        self.pool.release([sequence.states.pop(length) for length in void])

    def release(self, sequence: Sequence) -> None:
        self.pool.release(list(sequence.states.values()))
        sequence.states.clear()

    def _leave_snapshot(self, sequence: Sequence, length: int) -> None:
        key = sequence.key(length // PAGE_TOKENS - 1)
        self.pool.withdraw(sequence.latest_snapshot)
        is_new = self.pool.publish(sequence.states[length], key)
        sequence.latest_snapshot = key if is_new and length not in sequence.marks else b""


def keepers_for(blocks: Mapping[CacheGroup, int], *, chunk: int, shares: bool) -> list[Keeper]:
    """The state's keeper comes last: it makes room for one step only, so that step must follow."""

    def keeper(group: CacheGroup, size: int) -> Keeper:
        if group == RECURRENT:
            return StateKeeper(group, BlockPool(size), shares=shares)
        if not group.grows:
            return CrossKeeper(group, BlockPool(size), shares=False)
        is_sparse = group != FULL and FULL in blocks
        return PageKeeper(group, BlockPool(size), chunk, shares=shares, is_sparse=is_sparse)

    return [keeper(group, blocks[group]) for group in sorted(blocks, key=RECURRENT.__eq__)]
