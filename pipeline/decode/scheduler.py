"""Which sequences take part in each step, and on which blocks. It sees no tensor.

Sequences start in order of arrival. When blocks run out the youngest gives up its own, and waits
at the head of the queue, so the oldest always finishes.
"""

import math
from collections import deque
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from itertools import takewhile
from typing import Self

from greenroom.kernels.plan import PAGE_TOKENS, CacheGroup
from greenroom.pipeline.backends.seams import PipelineDecoderComponent
from greenroom.pipeline.decode.cache.keepers import PageKeeper, keepers_for
from greenroom.pipeline.decode.sequence import Part, Sequence
from greenroom.pipeline.errors import InputError, OverloadedError
from greenroom.pipeline.package.spans import around
from greenroom.pipeline.prompt.room import Room

MAX_QUEUED = 512
_REWRITTEN_TAIL = 16  # a template may spell the end of a prompt otherwise in the next turn


@dataclass(frozen=True)
class Policy:
    context: int
    batch: int
    chunk: int  # rows of prompts in one step. Each running answer has one more
    wanted: int  # rows of one step that get logits; at least `batch`
    share_prefixes: bool = True
    span: int = 0  # rows of a span that is longer than `chunk`, and so has a step to itself
    stages: int = 1  # with more, the answers are spread over as many steps, and none is fed back

    @property
    def longest_part(self) -> int:
        return max(self.chunk, self.span)


class Scheduler:
    """`on_release(lane)` tells the back end that a sequence has left.

    A step may be scheduled before the last is committed. The back end runs them in order, so a
    block can be given away while an earlier step still uses it.
    """

    def __init__(
        self, blocks: Mapping[CacheGroup, int], policy: Policy, on_release: Callable[[int], None]
    ) -> None:
        self.policy = policy
        self.shares = policy.share_prefixes and bool(blocks)
        self.keepers = keepers_for(blocks, chunk=policy.longest_part, shares=self.shares)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self.preemptions = 0
        self._on_release = on_release
        self._lanes = list(reversed(range(policy.batch)))

        self._paged = [keeper for keeper in self.keepers if isinstance(keeper, PageKeeper)]
        self.page_pools = [keeper.pool for keeper in self._paged]
        tight = (k.pool.size for k in self._paged if k.peak(policy.context) > k.pool.size)
        self.max_length = min([policy.context, *(size * PAGE_TOKENS for size in tight)])

    @classmethod
    def of(cls, decoder: PipelineDecoderComponent, *, share_prefixes: bool) -> Self:
        limits = decoder.limits
        sizes = limits.context, limits.batch, limits.chunk, limits.wanted
        policy = Policy(*sizes, share_prefixes, limits.span, decoder.stages)
        return cls(decoder.blocks, policy, decoder.release)

    def add(self, sequence: Sequence) -> None:
        Room(self.policy.context, self.max_length).check(len(sequence.tokens))
        self._check_spans(sequence)
        is_resumed = len(sequence.tokens) > sequence.prompt_len  # it was let in once already
        if len(self.waiting) >= MAX_QUEUED and not is_resumed:
            raise OverloadedError(f"the queue is full: {MAX_QUEUED} requests are waiting")
        sequence.limit = min(sequence.limit, self.max_length)
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self._stop(sequence)
        else:
            self.waiting.remove(sequence)

    def schedule(self, resting: Container[Sequence] = ()) -> list[Part]:
        """The next step: a row for each running answer, and prompts' rows while they last.

        It goes from the oldest on, so whoever is preempted has no part in the step yet.
        """
        for outgrown in [sequence for sequence in reversed(self.running) if sequence.has_outgrown]:
            self._send_back(outgrown)
        parts: list[Part] = []
        budget, scored, served = self.policy.chunk, 0, 0
        answers = math.inf if self.policy.stages == 1 else len(self.running) / self.policy.stages
        while True:
            spare_logits = self.policy.wanted - len(self.running) - scored
            if served < len(self.running):
                sequence, served = self.running[served], served + 1
                is_spared = answers <= 0 and _is_decoding(sequence, sequence.scheduled)
                if is_spared or sequence in resting:
                    continue
                rows = self._rows_for(sequence, budget)
                part = self._next_part(sequence, rows, spare_logits)
            elif budget and spare_logits and self._admit():
                continue
            else:
                return parts
            if part and self._make_room(part):
                parts.append(part)
                sequence.scheduled = part.end
                if _is_decoding(sequence, part.start):
                    answers -= 1
                else:
                    budget = max(0, budget - (part.end - part.start))
                scored += max(0, len(part.scored) + part.draws - 1)
            if around(sequence.spans, sequence.scheduled + budget):
                budget = 0  # younger prompts do not pass a span that waits for the next step

    def drafted(self, part: Part, drafts: list[int]) -> Part:
        """A decode that was just scheduled, with as many of these tokens as there is room for."""
        kept = tuple(takewhile(lambda _: self.lengthen(part.sequence), drafts))
        return part._replace(end=part.end + len(kept), drafts=kept)

    def lengthen(self, sequence: Sequence) -> bool:
        """Schedule a row for a guessed token, if that takes no blocks from a running sequence."""
        end = sequence.scheduled + 1
        is_within = end < sequence.limit and end - sequence.computed <= self.policy.chunk
        if not is_within or (end > sequence.longest_short and not sequence.is_long):
            return False
        if all(keeper.extend(sequence, end, len(self.running)) for keeper in self.keepers):
            sequence.scheduled = end
        return sequence.scheduled == end

    def commit(self, part: Part, kept_drafts: int = 0) -> None:
        """Parts come in the order in which they were scheduled, and all their tokens are known."""
        sequence = part.sequence
        if part.drafts:
            self.settle(sequence, part.end - len(part.drafts) + kept_drafts)
        else:
            self._advance(sequence, part.end)
        sequence.unscored = sequence.unscored[len(part.scored) :]

    def settle(self, sequence: Sequence, end: int) -> None:
        """Commit the rows up to `end`, and undo those past it, whose tokens were wrong guesses."""
        self._advance(sequence, end)
        for keeper in self.keepers:
            keeper.rewind(sequence)
        sequence.scheduled = end

    def _advance(self, sequence: Sequence, end: int) -> None:
        for keeper in self.keepers:
            keeper.commit(sequence, end)
        sequence.computed = end

    def _check_spans(self, sequence: Sequence) -> None:
        longest, most = max(map(len, sequence.spans), default=0), self.policy.longest_part
        if longest > most:
            raise InputError(
                f"the prompt has {longest} placeholders in a row, which must share a step, "
                f"but a step holds {most}; raise --prefill-chunk"
            )
        if sequence.spans and sequence.unscored:
            raise InputError("prompt_logprobs cannot be given where a picture's tokens see ahead")

    def _rows_for(self, sequence: Sequence, budget: int) -> int:
        """Those of the budget that split no span. A step's first prompt may overdraw it for one."""
        start = sequence.scheduled
        split = around(sequence.spans, start + budget)
        overdraws = split.start == start and budget == self.policy.chunk
        return (split.stop if overdraws else split.start) - start

    def _next_part(self, sequence: Sequence, budget: int, spare_logits: int) -> Part | None:
        start, length, unscored = sequence.scheduled, len(sequence.tokens), sequence.unscored
        if start == length:  # a step under way is drawing this token, which the next can feed back
            end = start + (self.policy.stages == 1 and length + 1 < sequence.limit)
        else:
            end = length - sequence.waits_for_inputs
        if not _is_decoding(sequence, start):
            end = min(end, start + budget)
        if not sequence.is_long:
            end = min(end, sequence.longest_short)
        if start < sequence.prompt_len:  # generated tokens get their inputs from elsewhere
            end = min(end, sequence.prompt_len)
        first_scored = max(start, unscored.start)
        if first_scored < unscored.stop:
            end = min(end, first_scored + 1 + spare_logits)
        scored = range(first_scored, min(end, unscored.stop))
        return (
            Part(sequence, start, end, scored, end >= length, sequence.stops)
            if end > start
            else None
        )

    def _make_room(self, part: Part) -> bool:
        sequence = part.sequence
        for keeper in self.keepers:
            while not keeper.extend(sequence, part.end, len(self.running)):
                if sequence.scheduled > sequence.computed:
                    return False  # its own last step may be about to free some
                self._send_back(youngest := self.running[-1])
                self.preemptions += 1
                if youngest is sequence:
                    return False
        return True

    def _admit(self) -> bool:
        if not self.waiting or not self._lanes:
            return False
        sequence = self.waiting[0]
        if sequence.has_outgrown:
            sequence.become_long()
        # The last token is always computed, for its logits, and so are those to be scored.
        usable = sequence.unscored.start if sequence.unscored else len(sequence.tokens) - 1
        if sequence.computes_answer:
            usable = min(usable, sequence.prompt_len)
        most = sequence.whole_pages(usable // PAGE_TOKENS) if self.shares else 0
        hit = self._longest_hit(sequence, most)
        # Without pages, nothing would show where two prompts part, so only an equal one waits.
        next_page = hit if self._paged else most - 1
        if hit < most and any(_will_compute(other, sequence, next_page) for other in self.running):
            return False
        for keeper in self.keepers if self.running else ():
            # One spare page for each running sequence, or the newcomer would soon be preempted.
            spare = len(self.running) * keeper.group.grows
            if keeper.cost(sequence, hit) + spare > keeper.pool.available:
                return False

        self.running.append(self.waiting.popleft())
        sequence.marks = self._marks(sequence, most) if self.shares else ()
        for keeper in self.keepers:
            keeper.attach(sequence, hit)
        sequence.lane = self._lanes.pop()
        sequence.computed = sequence.scheduled = hit * PAGE_TOKENS
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
        return True

    def _longest_hit(self, sequence: Sequence, most: int) -> int:
        """The longest that every group can serve."""
        while True:
            hit = most
            for keeper in self.keepers:
                hit = sequence.whole_pages(keeper.longest_hit(sequence, hit))
            if hit == most:
                return hit
            most = hit

    def _marks(self, sequence: Sequence, most: int) -> tuple[int, ...]:
        """The end of its prompt, a little before that, and where it parts from an earlier one."""
        last = sequence.prompt_len - 1
        pages = {last // PAGE_TOKENS, (last - _REWRITTEN_TAIL) // PAGE_TOKENS}
        pages |= {keeper.longest_hit(sequence, most) for keeper in self._paged}
        whole = {sequence.whole_pages(page) for page in pages}
        return tuple(page * PAGE_TOKENS for page in sorted(whole) if page > 0)

    def _send_back(self, sequence: Sequence) -> None:
        """To be computed again, as soon as there is room."""
        self._stop(sequence)
        self.waiting.appendleft(sequence)

    def _stop(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        for keeper in self.keepers:
            keeper.release(sequence)
        self._lanes.append(sequence.lane)
        self._on_release(sequence.lane)
        sequence.computed = sequence.scheduled = 0
        sequence.stops += 1


def _is_decoding(sequence: Sequence, position: int) -> bool:
    return position >= max(sequence.prompt_len, len(sequence.tokens) - 1)


def _will_compute(running: Sequence, waiting: Sequence, page: int) -> bool:
    """Whether waiting a step or so would spare a sequence this page."""
    is_on_its_way = running.computed < running.prompt_len >= (page + 1) * PAGE_TOKENS
    return is_on_its_way and running.key(page) == waiting.key(page)
