"""The decoder seam on several stages.

The last stage lives here, beside the loop, so that masks, biases, logits and the final rows never
travel. A step is sent through the others at once, and through the last when its picks are needed.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

from greenroom.kernels.arrays import Array
from greenroom.kernels.step import Segment, extent_of
from greenroom.pipeline.backends.native.compile.decoder import HIDDEN, DecoderPlan
from greenroom.pipeline.backends.native.run.loader import DecoderLoader
from greenroom.pipeline.backends.native.run.mtp import bytes_beside
from greenroom.pipeline.backends.native.run.segments import Segmenter
from greenroom.pipeline.backends.seams import Chunk, Outcome, PipelineDecoderComponent
from greenroom.pipeline.backends.stages.demands import Room
from greenroom.pipeline.backends.stages.fitting import Fitting
from greenroom.pipeline.backends.stages.stage import Division, Loaded, Stage, Upstream
from greenroom.pipeline.errors import FaultError, one_line


@dataclass(eq=False)
class _Passage:
    """A step on its way through the stages."""

    segments: Sequence[Segment]
    crossing: Callable[[], Array]
    outcome: Outcome | None = None  # once the last stage has it


class StagedDecoder(PipelineDecoderComponent):
    """Block numbers mean the same in every stage, so one scheduler serves them all."""

    def __init__(
        self,
        loader: DecoderLoader,
        upstream: Upstream,
        lowered: DecoderPlan,
        head: DecoderPlan | None,
    ) -> None:
        last = Stage(loader, loader.engine.stage_count - 1)
        self._last, self._upstream = last, upstream
        division = _divide(last, upstream, lowered, head)
        others = upstream.each(partial(Stage.load, division=division))
        own = last.load(division, lowered, head)
        loaded = [*others(), own]

        self.stages, self.embeds_tokens = len(loaded), lowered.embeds_tokens
        self.mtp = last.decoder.mtp
        self.limits = replace(own.limits, batch=min(each.limits.batch for each in loaded))
        groups = dict.fromkeys(lowered.plan.groups.values())
        self.blocks = {g: min(e.blocks[g] for e in loaded if g in e.blocks) for g in groups}
        self.why_eager = next(filter(None, (each.why_eager for each in loaded)), None)
        fallbacks = tuple(dict.fromkeys(text for each in loaded for text in each.engine.fallbacks))
        self.engine = replace(own.engine, detail=_describe(division, loaded), fallbacks=fallbacks)

        self._segmenter = Segmenter(lowered, self.limits, self.blocks)
        self._under_way: deque[_Passage] = deque()
        self._fault: str | None = None

    def step(self, chunks: Sequence[Chunk]) -> Outcome:
        segments = self._segmenter(chunks)
        with self._as_one():
            bare = [replace(segment, wants=(), prefix=()) for segment in segments]
            self._under_way.append(passage := _Passage(segments, self._upstream.send(bare)))

        def hidden() -> Array:
            rows = self._finish(passage).hidden
            assert rows
            return rows()

        is_captured = not self.why_eager and self._last.decoder.executor.bucket(extent_of(segments))
        picks = partial(self._picks, passage)
        return Outcome(bool(is_captured), picks, hidden if self.mtp else None)

    def logits(self) -> Array:
        if self._under_way:
            self._finish(self._under_way[-1])
        return self._last.decoder.logits()

    def release(self, lane: int) -> None:
        self._segmenter.release(lane)

    def _picks(self, passage: _Passage) -> Array:
        outcome = self._finish(passage)
        with self._as_one():
            return outcome.picks()

    def _finish(self, passage: _Passage) -> Outcome:
        with self._as_one():
            while passage.outcome is None:
                oldest = self._under_way.popleft()
                oldest.outcome = self._last.run(oldest.segments, oldest.crossing())
        return passage.outcome

    @contextmanager
    def _as_one(self) -> Iterator[None]:
        """A stage that has missed a step has stale tables, so nothing may run after a failure."""
        if self._fault:
            raise FaultError(self._fault)
        try:
            yield
        except Exception as error:
            self._fault = f"a stage of the decoder failed: {one_line(error)}"
            raise


def _divide(
    last: Stage, upstream: Upstream, lowered: DecoderPlan, head: DecoderPlan | None
) -> Division:
    offers = [*upstream.each(Stage.offer)(), last.offer()]
    sharers = Counter(offer.host for offer in offers)
    rooms = [Room(o.limits.memory or o.host_bytes // sharers[o.host], o.on_cuda) for o in offers]
    if head:
        rooms[-1] = rooms[-1]._replace(
            nbytes=max(1, rooms[-1].nbytes - bytes_beside(head, lowered))
        )
    borders = Fitting(last.loader.spec, last.loader.engine, lowered).split(rooms)
    chunk = min(offer.limits.chunk for offer in offers)
    return Division(
        borders, chunk, max(sharers.values()), with_hidden=HIDDEN in lowered.plan.outputs
    )


def _describe(division: Division, loaded: Sequence[Loaded]) -> str:
    borders = division.borders
    return "; ".join(
        f"layers {start.layers + 1} to {end.layers}: {stage.engine.detail}"
        for start, end, stage in zip(borders, borders[1:], loaded, strict=False)
    )
