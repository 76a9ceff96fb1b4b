"""A stage: some of a decoder's layers, with their weights, KV and captured step on one device."""

import gc
import socket
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple, Protocol, TypeVar

import psutil

from greenroom.kernels.arrays import Array
from greenroom.kernels.plan import CacheGroup
from greenroom.kernels.plan.cuts import Border, cut
from greenroom.kernels.step import Segment
from greenroom.pipeline.backends.devices import uses_cuda
from greenroom.pipeline.backends.native.compile.decoder import DecoderPlan
from greenroom.pipeline.backends.native.run.decoder import NativeDecoder
from greenroom.pipeline.backends.native.run.loader import DecoderLoader
from greenroom.pipeline.backends.seams import DeclinedError, Engine, Limits, Outcome
from greenroom.pipeline.errors import ModelError
from greenroom.pipeline.options import EngineOptions
from greenroom.pipeline.package.spec import PipelineSpec

T = TypeVar("T")


class Offer(NamedTuple):
    """What a stage's device has, before anything is loaded."""

    on_cuda: bool
    limits: Limits
    host: str
    host_bytes: int


@dataclass(frozen=True)
class Division:
    """What all stages must agree on. Each lowers the decoder itself, which reads no weights."""

    borders: Sequence[Border]
    chunk: int
    sharers: int
    with_hidden: bool


class Loaded(NamedTuple):
    engine: Engine
    limits: Limits
    blocks: Mapping[CacheGroup, int]
    why_eager: str | None


class Stage:
    decoder: NativeDecoder

    def __init__(self, loader: DecoderLoader, number: int) -> None:
        self.loader, self._number = loader, number

    @staticmethod
    def here(spec: PipelineSpec, engine: EngineOptions, number: int) -> "Stage":
        """On this process's device."""
        on_cuda = uses_cuda(spec.decoder_name, engine.for_component(spec.decoder_name))
        return Stage(DecoderLoader(spec, engine, on_cuda), number)

    def offer(self) -> Offer:
        """It gives up whatever it has loaded."""
        if vars(self).pop("decoder", None):
            gc.collect()  # an executor is a cycle
        host = socket.gethostname(), psutil.virtual_memory().total
        return Offer(self.loader.on_cuda, self.loader.limits(), *host)

    def load(
        self, division: Division, whole: DecoderPlan | None = None, head: DecoderPlan | None = None
    ) -> Loaded:
        whole = whole or self.loader.lower(with_hidden=division.with_hidden)
        plan = cut(whole.plan, *division.borders[self._number : self._number + 2])
        # Only the first takes a chunk's tensors. The others take what crosses.
        own = DecoderPlan(plan, False, whole.context) if self._number else replace(whole, plan=plan)
        limits = replace(self.loader.limits(), chunk=division.chunk, sharers=division.sharers)
        try:
            decoder = self.decoder = self.loader.load(own, limits, head)
        except DeclinedError as reason:
            raise ModelError(f"native declines stage {self._number + 1}: {reason}") from None
        return Loaded(decoder.engine, decoder.limits, decoder.blocks, decoder.why_eager)

    def run(self, segments: Sequence[Segment], crossing: Array | None) -> Outcome:
        """`crossing` is what the stage before has handed on."""
        return self.decoder.run(segments if crossing is None else self._fed(segments, crossing))

    def hand_on(self, segments: Sequence[Segment], crossing: Array | None) -> Array:
        self.run(segments, crossing)
        return self.decoder.outputs()

    def _fed(self, segments: Sequence[Segment], crossing: Array) -> list[Segment]:
        ports = self.decoder.executor.plan.inputs
        ends = accumulate(rows.width for rows in ports.values())
        rows = crossing.reshape(sum(segment.count for segment in segments), -1)
        columns = {
            n: rows[:, e - r.width : e] for (n, r), e in zip(ports.items(), ends, strict=True)
        }
        fed, first = [], 0
        for segment in segments:
            own = {name: values[first : first + segment.count] for name, values in columns.items()}
            fed.append(replace(segment, inputs=own))
            first += segment.count
        return fed


class Upstream(Protocol):
    """The stages before the last, wherever they live. A call gives a way to wait for its result."""

    def each(self, work: Callable[[Stage], T]) -> Callable[[], list[T]]: ...

    def send(self, segments: Sequence[Segment]) -> Callable[[], Array]:
        """Through all of them. Each takes the steps in the order in which they were sent."""


class LocalUpstream:
    """In this process they share a device, and take turns."""

    def __init__(self, spec: PipelineSpec, engine: EngineOptions) -> None:
        self._stages = [Stage.here(spec, engine, n) for n in range(engine.stage_count - 1)]

    def each(self, work: Callable[[Stage], T]) -> Callable[[], list[T]]:
        return list(map(work, self._stages)).copy

    def send(self, segments: Sequence[Segment]) -> Callable[[], Array]:
        crossing = self._stages[0].hand_on(segments, None)
        for stage in self._stages[1:]:
            crossing = stage.hand_on(segments, crossing)
        return lambda: crossing
