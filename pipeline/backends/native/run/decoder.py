"""The decoder seam on a plan. It works on any target."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from greenroom.kernels.arrays import Array
from greenroom.kernels.capture import CapturedStep
from greenroom.kernels.draw import MAX_ALTERNATIVES
from greenroom.kernels.executor import Target
from greenroom.kernels.plan import RECURRENT, CacheGroup, pages_for
from greenroom.kernels.step import FED_BACK, Segment
from greenroom.kernels.storage import Capacity
from greenroom.pipeline.backends.native.compile.decoder import (
    AXES,
    GIVEN_HIDDEN,
    HIDDEN,
    IS_LONG,
    LOGITS,
    PICKS,
    DecoderPlan,
)
from greenroom.pipeline.backends.seams import (
    Chunk,
    Engine,
    Limits,
    Outcome,
    PipelineDecoderComponent,
)
from greenroom.pipeline.backends.sizing import count_blocks
from greenroom.pipeline.errors import InputError
from greenroom.pipeline.package.spec import Tensors

NewPages = dict[CacheGroup, tuple[int, Sequence[int]]]


class NativeDecoder(PipelineDecoderComponent):
    """The kernels trust what they are told, so this is the last place to stop a wild access."""

    mtp: "NativeDecoder | None"

    def __init__(
        self, lowered: DecoderPlan, target: Target, limits: Limits, *, capture: bool
    ) -> None:
        plan = self._plan = lowered.plan
        self._lowered = lowered
        self.engine = Engine("native", target.device, target.description)
        self.embeds_tokens, self.runs_ahead = lowered.embeds_tokens, target.runs_ahead
        self.gives_queries = bool(lowered.queries)

        limits = replace(limits, context=min(limits.context, lowered.context))
        sizes = {g: target.block_bytes(plan, g) for g in dict.fromkeys(plan.groups.values())}
        none = dict.fromkeys(sizes, 0)
        capacity = Capacity(limits.rows, limits.wanted, limits.batch, limits.context, none)
        other_bytes = 0 if limits.memory is None else target.footprint(plan, capacity)
        self.limits, self.blocks = count_blocks(limits, sizes, other_bytes)
        self.budget_taken = other_bytes + sum(n * sizes[g] for g, n in self.blocks.items())
        self.executor = target.load(plan, replace(capacity, blocks=self.blocks))

        self.routed = [name for name in plan.inputs if name not in (AXES, IS_LONG, GIVEN_HIDDEN)]
        self._run = CapturedStep(self.executor, capture=capture)
        self._vocabulary = plan.vocabulary
        self._sent: dict[int, dict[CacheGroup, int]] = {}  # the pages that each lane's tables have
        self._wanted = 0

    @property
    def why_eager(self) -> str | None:  # type: ignore[override]
        return self._run.why_eager

    def stop_capturing(self, reason: str) -> None:
        self._run.fall_back(reason)

    def step(self, chunks: Sequence[Chunk], *, eagerly: bool = False) -> Outcome:
        capacity, self._wanted = self.executor.capacity, sum(len(c.wants) for c in chunks)
        rows = sum(chunk.end - chunk.start for chunk in chunks)
        if rows > capacity.rows or self._wanted > capacity.wanted or len(chunks) > capacity.lanes:
            raise ValueError("the step is larger than the decoder's limits")
        try:
            extent = self.executor.begin(list(map(self._segment, chunks)))
            was_captured = self._run(extent, eagerly=eagerly)
        except Exception:
            for chunk in chunks:  # what they were to be sent may not have arrived
                self.release(chunk.lane)
            raise
        fetch, outputs = self.executor.fetch, self._plan.outputs
        count = self._wanted if self._lowered.hidden_port else rows
        hidden = fetch(outputs[HIDDEN], count) if HIDDEN in outputs else None
        queries = self._fetch_queries(rows) if any(c.wants_queries for c in chunks) else None
        return Outcome(was_captured, fetch(outputs[PICKS], self._wanted), hidden, queries)

    def logits(self) -> Array:
        return self.executor.read(self._plan.outputs[LOGITS], self._wanted).copy()

    def release(self, lane: int) -> None:
        self._sent.pop(lane, None)

    def _fetch_queries(self, rows: int) -> Callable[[], Tensors]:
        outputs = self._plan.outputs
        fetches = {name: self.executor.fetch(outputs[name], rows) for name in self._lowered.queries}
        return lambda: {name: fetched() for name, fetched in fetches.items()}

    def _segment(self, chunk: Chunk) -> Segment:
        self._check(chunk)
        lane, start, count = chunk.lane, chunk.start, chunk.end - chunk.start
        is_new = lane not in self._sent
        new_pages = self._new_pages(chunk, self._sent.setdefault(lane, {}))
        if is_new and self._plan.prime:
            self._prime(chunk, new_pages)

        tokens = chunk.tokens[start : chunk.end]
        is_supplied = not self.embeds_tokens or self.routed[0] in chunk.extras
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
            states=chunk.states,
            wants=chunk.wants,
            new_pages=new_pages,
            prefix=chunk.tokens[:start] if is_new else (),
        )

    def _keys(self, chunk: Chunk) -> list[tuple[int, int]] | None:
        if (port := self._lowered.last_keys_port) not in chunk.extras:
            return None
        lasts = chunk.extras[port].ravel().tolist()
        if not all(own <= last < chunk.end for own, last in enumerate(lasts, chunk.start)):
            raise ValueError("a chunk ends inside a span")
        return [(0, last) for last in lasts]

    def _check(self, chunk: Chunk) -> None:
        start, end, limits = chunk.start, chunk.end, self.limits
        if not (0 <= start < end <= limits.context and 0 <= chunk.lane < limits.batch):
            raise ValueError(f"positions {start} to {end} of lane {chunk.lane} are past the limits")
        for want in chunk.wants:
            is_known = max(want.scored, want.rivals_from) < self._vocabulary
            if (
                not is_known
                or want.alternatives > MAX_ALTERNATIVES
                or len(chunk.wants) > end - start
            ):
                raise ValueError("a chunk wants what its logits cannot give")
        if blocks := self.blocks.get(RECURRENT):
            is_whole = end in chunk.states and (start in chunk.states) == (start > 0)
            if not is_whole or not all(0 <= block < blocks for block in chunk.states.values()):
                raise ValueError("a chunk's state is not in the pool")

    def _new_pages(self, chunk: Chunk, sent: dict[CacheGroup, int]) -> NewPages:
        new_pages: NewPages = {}
        for group in self.executor.tables:
            first, end = sent.get(group, 0), pages_for(group.length or chunk.end)
            if first < end:
                table, hidden = chunk.pages[group], group.hidden_pages(chunk.start)
                pages = [
                    0 if n in hidden else page for n, page in enumerate(table[first:end], first)
                ]
                if len(table) < end or not 0 <= min(pages) <= max(pages) < self.blocks[group]:
                    raise ValueError("a chunk's pages are not in the pool")
                new_pages[group], sent[group] = (first, pages), end
        return new_pages

    def _prime(self, chunk: Chunk, new_pages: NewPages) -> None:
        """Fill a sequence's cross KV from its request's frames."""
        frames, executor = {}, self.executor
        for port, shape in self._lowered.frame_shapes.items():
            if (array := chunk.extras[port]).shape != shape:
                raise InputError(f"{port} is {list(array.shape)}, not {list(shape)}")
            frames[self._plan.frames[port]] = np.moveaxis(array, -2, 0)
        total, most = max(map(len, frames.values())), executor.capacity.rows
        for first in range(0, total, most):
            count = min(most, total - first)
            extent = executor.begin([Segment(chunk.lane, first, count, new_pages=new_pages)])
            for rows, array in frames.items():
                executor.write(rows, array[first : first + count].reshape(count, -1))
            executor.run(self._plan.prime, extent)
