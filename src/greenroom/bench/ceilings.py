"""The most tokens a second that a processor's memory and arithmetic allow a decoder."""

from dataclasses import dataclass
from typing import Self

from greenroom.bench.workloads import Workload
from greenroom.kernels.cpu.ceilings import peak_arithmetic, read_bandwidth
from greenroom.kernels.cpu.library import best_library
from greenroom.kernels.cpu.packing import Packer
from greenroom.kernels.cpu.panels import packed_bytes
from greenroom.kernels.plan import Attend, Experts, Linear, Ops, Plan
from greenroom.pipeline.backends.native.compile.decoder import lower_decoder
from greenroom.pipeline.backends.native.compile.weights.precision import BITS, at_precision
from greenroom.pipeline.backends.seams import DeclinedError
from greenroom.pipeline.options import EngineOptions
from greenroom.pipeline.package.spec import PipelineSpec

_MULTIPLIED_BITS = {"float32": 32, "int8": 8, "int4": 8}


@dataclass(frozen=True)
class Ceilings:
    """Attention's arithmetic and the small operations are left out, so they err high."""

    bandwidth: float  # bytes a second
    arithmetic: float  # operations a second
    bits: int  # of the numbers that are multiplied
    weight_bytes: int  # that one token reads
    body_operations: int  # for each token
    head_operations: int  # for each token that is drawn
    attention: tuple[Attend, ...]
    kv_number_bytes: float

    @classmethod
    def measure(cls, spec: PipelineSpec, engine: EngineOptions) -> Self | None:
        """None if there is no plan to count the work of."""
        options, library = engine.for_component(spec.decoder_name), best_library()
        try:
            lowered = lower_decoder(
                spec, with_embedding=False, quantising=options.precision in BITS
            )
        except DeclinedError:
            return None
        plan = at_precision(lowered.plan, options.precision)
        if library is None or not plan.products:
            return None
        exact, threads = options.precision == "f32", options.thread_count
        packer = Packer(library, exact=exact, folder=None)
        largest = max(_products(plan.body) or plan.products, key=_operations)
        bits = 32 if exact else _MULTIPLIED_BITS.get(largest.format, 16)
        return cls(
            read_bandwidth(library, threads),
            peak_arithmetic(library, threads, bits),
            bits,
            sum(packed_bytes(op, packer.format(op)) for op in _products(plan.body + plan.head)),
            sum(map(_operations, _products(plan.body))),
            sum(map(_operations, _products(plan.head))),
            _attention(plan),
            9 / 8 if options.kv_precision == "int8" else 4 if exact else 2,
        )

    def tokens_per_second(self, work: Workload) -> float:
        if work.answer == 1:
            operations = work.prompt * self.body_operations + self.head_operations
            return work.prompt / self._seconds(self.weight_bytes, operations)
        depth = work.prompt + work.answer // 2
        kv = sum(2 * op.cache.width * min(depth, op.window or depth) for op in self.attention)
        read = self.weight_bytes + work.streams * kv * self.kv_number_bytes
        operations = work.streams * (self.body_operations + self.head_operations)
        seconds = work.answer * self._seconds(read, operations)
        if work.streams > 1:
            seconds += work.streams * work.prompt * self.body_operations / self.arithmetic
        return work.streams * work.answer / seconds

    def _seconds(self, read: float, operations: int) -> float:
        return max(read / self.bandwidth, operations / self.arithmetic)


def _products(ops: Ops) -> list[Linear]:
    """Those that one token goes through."""
    chosen = [p for op in ops if isinstance(op, Experts) for p in op.products[: op.choices.width]]
    return chosen + [op for op in ops if isinstance(op, Linear)]


def _operations(op: Linear) -> int:
    return 2 * sum(weight.shape[0] * weight.shape[1] for weight in op.weights)


def _attention(plan: Plan) -> tuple[Attend, ...]:
    return tuple(op for op in plan.ops if isinstance(op, Attend))
