"""The decoder seam on a plan. It works on any target."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from greenroom.kernels.arrays import Array
from greenroom.kernels.capture import CapturedStep
from greenroom.kernels.executor import Target
from greenroom.kernels.step import Extent, Segment
from greenroom.kernels.storage import Capacity
from greenroom.pipeline.backends.native.compile.decoder import (
    HIDDEN,
    LOGITS,
    PICKS,
    DecoderPlan,
)
from greenroom.pipeline.backends.native.run.segments import NewPages, Segmenter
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


class NativeDecoder(PipelineDecoderComponent):
    mtp: "NativeDecoder | None"

    def __init__(
        self, lowered: DecoderPlan, target: Target, limits: Limits, *, capture: bool
    ) -> None:
        plan = self._plan = lowered.plan
        self._lowered = lowered
        self.engine = Engine("native", target.device, target.description)
        self.embeds_tokens, self.runs_ahead = lowered.embeds_tokens, target.runs_ahead

        limits = replace(limits, context=min(limits.context, lowered.context))
        sizes = {g: target.block_bytes(plan, g) for g in dict.fromkeys(plan.groups.values())}
        none = dict.fromkeys(sizes, 0)
        capacity = Capacity(limits.rows, limits.wanted, limits.batch, limits.context, none)
        other_bytes = 0 if limits.memory is None else target.footprint(plan, capacity)
        self.limits, self.blocks = count_blocks(limits, sizes, other_bytes)
        self.budget_taken = other_bytes + sum(n * sizes[g] for g, n in self.blocks.items())
        self.executor = target.load(plan, replace(capacity, blocks=self.blocks))

        self.segmenter = Segmenter(lowered, self.limits, self.blocks)
        self._run = CapturedStep(self.executor, capture=capture)
        self._extent = Extent(0)  # of the last step

    @property
    def why_eager(self) -> str | None:  # type: ignore[override]
        return self._run.why_eager

    def stop_capturing(self, reason: str) -> None:
        self._run.fall_back(reason)

    def step(self, chunks: Sequence[Chunk], *, eagerly: bool = False) -> Outcome:
        are_new = [self.segmenter.is_new(chunk.lane) for chunk in chunks]
        segments = self.segmenter(chunks)
        try:
            for chunk, segment, is_new in zip(chunks, segments, are_new, strict=True):
                if is_new and self._plan.prime:
                    self._prime(chunk, segment.new_pages)
            outcome = self.run(segments, eagerly=eagerly)
        except Exception:  # what they were to be sent may not have arrived
            self.segmenter.release(*(chunk.lane for chunk in chunks))
            raise
        wants_queries = any(chunk.wants_queries for chunk in chunks)
        return outcome._replace(queries=self._fetch_queries()) if wants_queries else outcome

    def run(self, segments: Sequence[Segment], *, eagerly: bool = False) -> Outcome:
        """A plan without a head picks nothing. Its results are its `outputs`."""
        extent = self._extent = self.executor.begin(segments)
        was_captured = self._run(extent, eagerly=eagerly)
        fetch, outputs = self.executor.fetch, self._plan.outputs
        count = extent.wanted if self._lowered.hidden_port else extent.rows
        hidden = fetch(outputs[HIDDEN], count) if HIDDEN in outputs else None
        picks = fetch(outputs[PICKS], extent.wanted) if PICKS in outputs else lambda: np.empty(0)
        return Outcome(was_captured, picks, hidden)

    def logits(self) -> Array:
        return self.executor.read(self._plan.outputs[LOGITS], self._extent.wanted).copy()

    def outputs(self) -> Array:
        """The last step's logits or, without a head, all that its rows hand on, side by side."""
        if LOGITS in self._plan.outputs:
            return self.logits()
        read, count = self.executor.read, self._extent.rows
        return np.hstack([read(rows, count) for rows in self._plan.outputs.values()])

    def release(self, lane: int) -> None:
        self.segmenter.release(lane)

    def _fetch_queries(self) -> Callable[[], Tensors]:
        outputs, rows = self._plan.outputs, self._extent.rows
        fetches = {name: self.executor.fetch(outputs[name], rows) for name in self._lowered.queries}
        return lambda: {name: fetched() for name, fetched in fetches.items()}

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
