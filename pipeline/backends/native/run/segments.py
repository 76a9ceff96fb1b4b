"""From the seam's chunks to the kernels' segments, which bring only what a lane still lacks."""

from collections.abc import Mapping, Sequence

import numpy as np

from greenroom.kernels.draw import MAX_ALTERNATIVES
from greenroom.kernels.plan import RECURRENT, CacheGroup, pages_for
from greenroom.kernels.step import FED_BACK, Segment
from greenroom.pipeline.backends.native.compile.decoder import (
    AXES,
    GIVEN_HIDDEN,
    IS_LONG,
    DecoderPlan,
)
from greenroom.pipeline.backends.seams import Chunk, Limits

NewPages = Mapping[CacheGroup, tuple[int, Sequence[int]]]


class Segmenter:
    """The kernels trust what they are told, so this is the last place to stop a wild access."""

    def __init__(
        self, lowered: DecoderPlan, limits: Limits, blocks: Mapping[CacheGroup, int]
    ) -> None:
        self._lowered, self._limits, self._blocks = lowered, limits, blocks
        self._vocabulary = lowered.plan.vocabulary
        self._paged = [group for group in blocks if group != RECURRENT]
        self._sent: dict[int, dict[CacheGroup, int]] = {}  # the pages that each lane's tables have
        self.routed = [n for n in lowered.plan.inputs if n not in (AXES, IS_LONG, GIVEN_HIDDEN)]

    def __call__(self, chunks: Sequence[Chunk]) -> list[Segment]:
        """They stay valid when the sequences move on. If they are lost, release their lanes."""
        limits = self._limits
        rows, wanted = sum(c.end - c.start for c in chunks), sum(len(c.wants) for c in chunks)
        if rows > limits.rows or wanted > limits.wanted or len(chunks) > limits.batch:
            raise ValueError("the step is larger than the decoder's limits")
        try:
            return list(map(self._segment, chunks))
        except Exception:
            self.release(*(chunk.lane for chunk in chunks))
            raise

    def is_new(self, lane: int) -> bool:
        return lane not in self._sent

    def release(self, *lanes: int) -> None:
        for lane in lanes:
            self._sent.pop(lane, None)

    def _segment(self, chunk: Chunk) -> Segment:
        self._check(chunk)
        lane, start, count = chunk.lane, chunk.start, chunk.end - chunk.start
        prefix = chunk.tokens[:start] if self.is_new(lane) else ()
        new_pages = self._new_pages(chunk, self._sent.setdefault(lane, {}))

        tokens = chunk.tokens[start : chunk.end]
        is_supplied = not self._lowered.embeds_tokens or self.routed[0] in chunk.extras
        inputs = {n: chunk.extras[n].reshape(count, -1) for n in self.routed if is_supplied}
        if port := self._lowered.axes_port:
            inputs[AXES] = chunk.extras.get(port, np.arange(start, chunk.end)).reshape(-1, count).T
        if port := self._lowered.is_long_port:
            inputs[IS_LONG] = chunk.extras.get(port, np.zeros(count)).reshape(count, 1)
        if port := self._lowered.hidden_port:
            inputs[GIVEN_HIDDEN] = chunk.extras[port].reshape(count, -1)
        return Segment(
            lane,
            start,
            count,
            tokens if len(tokens) == count else [*tokens, FED_BACK],
            inputs,
            is_supplied,
            keys=self._keys(chunk),
            states=dict(chunk.states),
            wants=chunk.wants,
            new_pages=new_pages,
            prefix=prefix,
            adapter=chunk.adapter,
        )

    def _keys(self, chunk: Chunk) -> list[tuple[int, int]] | None:
        if (port := self._lowered.last_keys_port) not in chunk.extras:
            return None
        lasts = chunk.extras[port].ravel().tolist()
        if not all(own <= last < chunk.end for own, last in enumerate(lasts, chunk.start)):
            raise ValueError("a chunk ends inside a span")
        return [(0, last) for last in lasts]

    def _check(self, chunk: Chunk) -> None:
        start, end, limits = chunk.start, chunk.end, self._limits
        if not (0 <= start < end <= limits.context and 0 <= chunk.lane < limits.batch):
            raise ValueError(f"positions {start} to {end} of lane {chunk.lane} are past the limits")
        if (most := self._lowered.plan.adapter_count) and not 0 <= chunk.adapter <= most:
            raise ValueError(f"there is no adapter {chunk.adapter}")
        for want in chunk.wants:
            is_known = max(want.scored, want.rivals_from) < self._vocabulary
            if (
                not is_known
                or want.alternatives > MAX_ALTERNATIVES
                or len(chunk.wants) > end - start
            ):
                raise ValueError("a chunk wants what its logits cannot give")
        if blocks := self._blocks.get(RECURRENT):
            is_whole = end in chunk.states and (start in chunk.states) == (start > 0)
            if not is_whole or not all(0 <= block < blocks for block in chunk.states.values()):
                raise ValueError("a chunk's state is not in the pool")

    def _new_pages(self, chunk: Chunk, sent: dict[CacheGroup, int]) -> NewPages:
        new_pages = {}
        for group in self._paged:
            first, end = sent.get(group, 0), pages_for(group.length or chunk.end)
            if first < end:
                table, hidden = chunk.pages[group], group.hidden_pages(chunk.start)
                pages = [
                    0 if n in hidden else page for n, page in enumerate(table[first:end], first)
                ]
                if len(table) < end or not 0 <= min(pages) <= max(pages) < self._blocks[group]:
                    raise ValueError("a chunk's pages are not in the pool")
                new_pages[group], sent[group] = (first, pages), end
        return new_pages
