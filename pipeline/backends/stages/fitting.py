"""Whether a package's decoder fits on some devices, and what would if it does not."""

from collections.abc import Sequence
from contextlib import suppress

import psutil

from greenroom.kernels.plan.cuts import Border
from greenroom.kernels.storage import table_bytes, weight_bytes
from greenroom.pipeline.backends.native.compile.decoder import DecoderPlan
from greenroom.pipeline.backends.native.run.loader import DecoderLoader
from greenroom.pipeline.backends.seams import DeclinedError, Limits
from greenroom.pipeline.backends.sizing import GIB
from greenroom.pipeline.backends.stages.demands import Demands, Room
from greenroom.pipeline.errors import InputError
from greenroom.pipeline.options import EngineOptions, Precision
from greenroom.pipeline.package.spec import PipelineSpec

PRECISIONS: tuple[Precision, ...] = ("f32", "auto", "int8", "int4")
_BYTE_KV = 1 + 4 / 32  # with its scales


def require_room(loader: DecoderLoader, lowered: DecoderPlan, limits: Limits) -> None:
    """For a decoder in one piece. Only weights count here: its target knows the rest exactly."""
    room = Room(limits.memory or psutil.virtual_memory().total, loader.on_cuda)
    if weight_bytes(lowered.plan) + table_bytes(lowered.plan) * room.is_gpu > room.nbytes:
        raise Fitting(loader.spec, loader.engine, lowered).refusal([room])


def require_cuts(spec: PipelineSpec, engine: EngineOptions) -> None:
    """Before an actor is started for each stage."""
    if engine.stage_count > 1:
        with suppress(DeclinedError):  # which the decoder will report
            Fitting(spec, engine).require_cuts(engine.stage_count)


class Fitting:
    """`lowered` spares it lowering the decoder at the options' own precision.

    `precisions` are those to be had, from the largest to the smallest.
    """

    def __init__(
        self,
        spec: PipelineSpec,
        engine: EngineOptions,
        lowered: DecoderPlan | None = None,
        precisions: Sequence[Precision] = PRECISIONS,
    ) -> None:
        self.spec, self.engine, self.precisions = spec, engine, precisions
        options = engine.for_component(spec.decoder_name)
        self.precision = options.precision
        self._others = {self.precision: self}  # lowering a large model takes seconds
        loader = DecoderLoader(spec, engine, on_cuda=False)
        lowered = lowered or loader.lower()
        kv_bytes = 4 if options.precision == "f32" else 2
        self.demands = Demands(
            lowered.plan,
            min(loader.context, lowered.context),
            _BYTE_KV if options.kv_precision == "int8" else kv_bytes,
            options.prefill_chunk,
        )

    def at(self, precision: Precision) -> "Fitting":
        if precision not in self._others:
            engine = self.engine.with_own(self.spec.decoder_name, precision=precision)
            other = self._others[precision] = Fitting(self.spec, engine, None, self.precisions)
            other._others = self._others
        return self._others[precision]

    def require_cuts(self, stages: int) -> None:
        if stages > (most := self.demands.most_stages):
            raise InputError(
                f"this decoder can be cut into at most {most} stage{'s' * (most > 1)}, not "
                f"{stages}: cuts lie between layers that share neither KV nor an encoder's frames"
            )

    def split(self, rooms: Sequence[Room]) -> list[Border]:
        """The borders of a stage in each room."""
        self.require_cuts(len(rooms))
        if borders := self.demands.split_somehow(rooms):
            return borders
        raise self.refusal(rooms)

    def refusal(self, rooms: Sequence[Room]) -> InputError:
        precision, on_gpu = self.precision, rooms[0].is_gpu
        remedy = "no precision would fit, so it takes more memory"
        for lower in self.precisions[self.precisions.index(precision) + 1 :]:
            if (smaller := self.at(lower)).demands.split_somehow(rooms):
                remedy = f"--precision {lower} would fit, in {smaller._least(on_gpu)}"
                break
        budgets = " + ".join(f"{room.nbytes / GIB:.3g}" for room in rooms)
        return InputError(
            f"the decoder needs {self._least(on_gpu)} at precision {precision}, but its budget is "
            f"{budgets} GiB: {remedy} (see also --stages and memory_gib)"
        )

    def _least(self, on_gpu: bool) -> str:
        return f"{self.demands.nbytes(self.demands.whole, 0, on_gpu=on_gpu) / GIB:.3g} GiB"
