"""Binding a plan to the C kernels."""

import ctypes
import threading
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any, assert_never

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from greenroom.kernels import plan as ops
from greenroom.kernels.arrays import Array
from greenroom.kernels.cpu import abi, memory
from greenroom.kernels.cpu.library import Library, ThreadPool
from greenroom.kernels.cpu.packing import Packer
from greenroom.kernels.cpu.panels import PANEL
from greenroom.kernels.cpu.trials import FasterWay
from greenroom.kernels.executor import Executor, Replay, as_words
from greenroom.kernels.kv_formats import kv_formats, usual_kv
from greenroom.kernels.plan import (
    ACTIVATIONS,
    MAP_ARITY,
    PAGE_TOKENS,
    RECURRENT,
    CacheGroup,
    Constant,
    Op,
    Ops,
    Plan,
    Rows,
)
from greenroom.kernels.rounding import ceil_div, round_up
from greenroom.kernels.step import Extent, record_dtype
from greenroom.kernels.storage import Capacity, footprint
from greenroom.kernels.weights import low_rank
from greenroom.kernels.weights.blocks import Quantized

_NO_WINDOW = 2**31 - 1
_AMX_FORMATS = "bfloat16 dot", "int8 amx", "int4 amx"
_AMX_LINES = 16
_WIDEST_STRIP = 64  # DeltaRule pads its values to whole strips (see recurrent.c)


def _kv_widths(cache: ops.Cache, dtype: np.dtype[Any]) -> tuple[int, int]:
    """In words, a key has its own and its value's scale with it (see kv_cache.h)."""
    if dtype == np.int8:
        return (ceil_div(cache.head_size, PANEL) * (PANEL + 4),) * 2  # see byte_kv.h
    if dtype == ml_dtypes.bfloat16:
        return (round_up(cache.head_size, PANEL),) * 2
    keys = round_up(cache.head_size, 2) + 4 if dtype == np.int16 else cache.head_size
    return keys, round_up(cache.head_size, PANEL)


def _state_numbers(op: ops.Recurrent) -> int:
    if isinstance(op, ops.Convolve):
        return op.state_size
    return op.key_size * op.heads * round_up(op.value_size, _WIDEST_STRIP)


class CpuTarget:
    """`exact` keeps KV and all arithmetic in float32. `packed_folder` caches packed weights.

    `in_words` lets 16-bit weights and KV multiply as 16-bit integers, where that is faster.
    `byte_kv` keeps KV in 8 bits, whatever the others say.
    """

    device = "cpu"
    runs_ahead = False  # the calling thread is one of those that compute

    def __init__(
        self,
        library: Library,
        *,
        threads: int,
        exact: bool,
        in_words: bool = False,
        byte_kv: bool = False,
        packed_folder: Path | None = None,
    ) -> None:
        self.library = library
        self.pool = ThreadPool(library, threads)
        self.pool_lock = threading.Lock()
        in_words = in_words and library.has_fast_words
        narrow = ml_dtypes.bfloat16 if library.has_amx else np.int16 if in_words else np.float16
        self.kv_dtype = usual_kv(exact=exact, byte_kv=byte_kv, otherwise=narrow)
        self.packer = Packer(
            library, exact=exact, in_words=in_words, folder=packed_folder, threads=threads
        )
        self.description = f"{library.name}, {threads} thread{'s' * (threads > 1)}"

    def block_bytes(self, plan: Plan, group: CacheGroup) -> int:
        formats = kv_formats(plan, self.kv_dtype)

        def own_bytes(member: ops.Cache | ops.Recurrent) -> int:
            if not isinstance(member, ops.Cache):
                return 4 * _state_numbers(member)
            dtype = formats[member]
            return PAGE_TOKENS * member.heads * sum(_kv_widths(member, dtype)) * dtype.itemsize

        return sum(map(own_bytes, plan.members(group)))

    def footprint(self, plan: Plan, capacity: Capacity) -> int:
        return footprint(plan, capacity)

    def load(self, plan: Plan, capacity: Capacity) -> Executor:
        linears = plan.products
        panels = dict(zip(linears, self.packer.load(linears), strict=True))
        return CpuExecutor(self, plan, capacity, panels)


class CpuExecutor(Executor):
    def __init__(
        self, target: CpuTarget, plan: Plan, capacity: Capacity, panels: dict[ops.Linear, Array]
    ) -> None:
        records = memory.untouched_zeros((capacity.rows,), record_dtype(plan))
        super().__init__(plan, capacity, records, as_words(records))
        self._target = target
        self._kv = kv_formats(plan, target.kv_dtype)
        self._panels = panels
        sizes = list(map(low_rank.packed_bytes, plan.adapters))
        factors = memory.in_huge_pages(map(low_rank.pack, plan.adapters), sizes)
        self._factors = dict(zip(plan.adapters, factors, strict=True))
        self._borrowed: list[object] = []  # all that C holds a bare pointer to
        self._encoded: dict[Op, list[ctypes.Structure]] = {}
        self._programs: dict[Op, Replay] = {}
        self._floats: dict[Constant, Array] = {}

        depth = max((op.x.width for op in panels), default=0)
        self._staged = self._zeros(self._staging_shape(capacity.rows, depth))
        self.pools = {cache: self._new_pool(cache) for cache in plan.caches}
        self.states = {
            op: self._zeros((capacity.blocks[RECURRENT], _state_numbers(op)))
            for op in plan.recurrent
        }
        self._scratch: dict[tuple[int, ...], list[int]] = {}

    def run(self, ops: Ops, extent: Extent) -> None:
        for op in ops:
            if op not in self._programs:
                self._programs[op] = self._program((op,))
            self._programs[op](extent)

    def capture(self, ops: Ops, bucket: Extent) -> Replay:
        return self._program(ops)

    def _program(self, ops: Ops) -> Replay:
        """One C call that runs all of `ops`, on a step of any size."""
        target = self._target
        instructions = [instruction for op in ops for instruction in self._instructions(op)]
        program = (abi.Instruction * len(instructions))(*instructions)
        records = (self.records.ctypes.data, self.records.itemsize)
        run = partial(
            target.library.dll.gr_run, target.pool.handle, program, len(program), *records
        )

        # Whether streams help a step that waits for memory differs between processors.
        short_steps = lru_cache(lambda *sizes: FasterWay(partial(run, *sizes)))

        def replay(extent: Extent) -> None:
            sizes = extent.rows, extent.segments, extent.wanted
            with target.pool_lock:
                if extent.rows <= target.library.few_rows:
                    short_steps(*sizes)()
                else:
                    run(*sizes, False)

        return replay

    def _zeros(self, shape: tuple[int, int], dtype: DTypeLike = np.float32) -> Array:
        return memory.untouched_zeros(shape, dtype)

    def _staging_shape(self, rows: int, depth: int) -> tuple[int, int]:
        """Floats enough for the left side of a product, in any format."""
        library = self._target.library
        if library.has_amx:  # it reads whole registers, and a row has two more lines (see amx.h)
            rows, depth = rows + _AMX_LINES, depth + PANEL
        return round_up(rows, library.tile_rows), round_up(depth, PANEL)

    def _new_pool(self, cache: ops.Cache) -> list[Array]:
        pages = (cache.heads, self.capacity.blocks[self.plan.groups[cache]], PAGE_TOKENS)
        dtype = self._kv[cache]
        return [
            memory.untouched_zeros((*pages, width), dtype) for width in _kv_widths(cache, dtype)
        ]

    def _instructions(self, op: Op) -> list[ctypes.Structure]:
        """Encoded once, since that may copy a table, and shared by the steps of every size."""
        if op not in self._encoded:
            names, args = self._encode(op)
            self._borrowed.append(args)
            kernels = map(self._target.library.kernel, names)
            address, is_in_head = ctypes.addressof(args), op in self.head
            self._encoded[op] = [abi.Instruction(k, address, is_in_head) for k in kernels]
        return self._encoded[op]

    def _encode(self, op: Op) -> tuple[list[str], ctypes.Structure]:
        """The kernels that carry out `op`, and the arguments that they share."""
        view, norm, out = self._view, self._norm, self._view(op.out)
        match op:
            case ops.Linear():
                number_format = self._target.packer.format(op)
                on_amx = self._target.library.has_amx and number_format in _AMX_FORMATS
                kernels = ["amx_stage", "amx_linear"] if on_amx else ["stage_rows", "linear"]
                return kernels, abi.Linear(
                    x=view(op.x),
                    out=out,
                    residual=view(op.residual),
                    norm=norm(op.norm),
                    panels=self._address(self._panels[op]),
                    bias=self._float_address(op.bias),
                    staged=self._address(self._staged),
                    format=abi.FORMATS.index(number_format),
                    gated=op.gated,
                    activation=ACTIVATIONS.index(op.activation),
                    adapters=self._adapters(op.adapters, op.low),
                )
            case ops.LowRank():
                return ["low_rank"], abi.LowRank(view(op.x), self._adapters(op.adapters, op.out))
            case ops.AppendKV():
                operands = (
                    *map(view, (op.q, op.k, op.v, op.cos, op.sin)),
                    out,
                    self._cache(op.cache),
                )
                norms = norm(op.q_norm), norm(op.k_norm)
                return ["append_kv"], abi.AppendKV(*operands, *norms, op.interleaved)
            case ops.Attend():
                window = min(op.window or _NO_WINDOW, _NO_WINDOW)
                settings = op.scale, window, op.sinks, op.is_causal, op.softcap
                memories = self._float_address(op.sink_scores), *self._attention_parts
                args = abi.Attend(view(op.q), out, self._cache(op.cache), *settings, *memories)
                if self._kv[op.cache] == ml_dtypes.bfloat16:
                    return ["amx_attend", "amx_merge_attention"], args
                return ["attend", "merge_attention"], args
            case ops.Normalize():
                return ["normalize"], abi.Normalize(
                    view(op.x), out, norm(op.norm), view(op.residual)
                )
            case ops.NormScale():
                return ["norm_scale"], abi.Normalize(view(op.x), out, norm(op.norm))
            case ops.Map():
                function = list(MAP_ARITY).index(op.function)
                return ["map"], abi.Map(*map(view, op.args), out=out, function=function)
            case ops.Gather():
                storage = (*self._entries(op.table), op.shape[0], abi.FORMATS.index(op.format))
                return ["gather"], abi.Gather(view(op.index), out, *storage)
            case ops.Select():
                columns = self._address(np.array(op.columns, np.int32))
                return ["select"], abi.Select(view(op.x), out, columns)
            case ops.Rotate():
                rows = view(op.x), view(op.cos), view(op.sin), out
                return ["rotate"], abi.Rotate(*rows, norm(op.norm), op.head_size, op.interleaved)
            case ops.TopK():
                return ["top_k"], abi.Unary(view(op.x), out)
            case ops.Softmax():
                return ["softmax"], abi.Unary(view(op.x), out)
            case ops.Mix():
                return ["mix"], abi.Mix(
                    *map(view, (op.parts, op.weights, op.residual)), out, op.sums
                )
            case ops.Experts():
                return ["sort_choices", "stage_groups", "experts"], self._experts(op)
            case ops.Convolve():
                arrays = (
                    *map(self._float_address, (op.weight, op.bias)),
                    self.states[op].ctypes.data,
                )
                return ["convolve"], abi.Convolve(view(op.x), out, *arrays, op.taps, op.silu)
            case ops.DeltaRule():
                return ["delta_rule"], self._delta_rule(op)
            case ops.CumSum():
                return ["cumsum"], abi.CumSum(view(op.x), out)
            case ops.Feed():
                return ["feed"], abi.Feed(out, _table(self.history))
            case ops.Take():
                return ["take"], abi.Unary(view(op.x), out)
            case ops.Sample():
                return ["sample"], self._sample(op)
            case ops.Score():
                return ["score"], abi.Score(
                    view(op.logits), view(op.drawn), out, self._address(self.adjusted)
                )
        assert_never(op)

    @cached_property
    def _attention_parts(self) -> tuple[int, int]:
        """Only what is used costs memory. A step that needs more does not share its stretches."""
        parts = memory.untouched_zeros((16 << 20,), np.uint8)
        return self._address(parts), parts.nbytes

    def _adapters(self, adapters: ops.Adapters | None, low: Rows | None) -> ctypes.Structure:
        if adapters is None:
            return abi.Adapters()
        layout = low_rank.strips_in_all(adapters), abi.FORMATS.index(adapters.format)
        return abi.Adapters(self._factors[adapters].ctypes.data, self._view(low), *layout)

    def _sample(self, op: ops.Sample) -> ctypes.Structure:
        return abi.Sample(
            *map(self._view, (op.logits, op.out)),
            *map(_table, (self.history, self.masks)),
            *map(self._address, (self.biases, self.adjusted, np.array(op.banned, np.int32))),
            len(op.banned),
        )

    def _delta_rule(self, op: ops.DeltaRule) -> ctypes.Structure:
        gates = (op.gates.bias, op.gates.scale) if op.gates else (None, None)
        return abi.DeltaRule(
            *map(self._view, (op.q, op.k, op.v, op.decay, op.beta, op.out_gate, op.out)),
            *map(self._norm, (op.q_norm, op.k_norm, op.out_norm)),
            *map(self._float_address, gates),
            self.states[op].ctypes.data,
            op.key_size,
            op.scale,
        )

    def _experts(self, op: ops.Experts) -> ctypes.Structure:
        first = self._panels[op.products[0]]  # the others follow it
        return abi.Experts(
            *map(self._view, (op.x, op.choices, op.out)),
            first.ctypes.data,
            first.nbytes,
            *self._experts_scratch(len(op.products), op.choices.width, op.depth),
            len(op.products),
            op.depth,
            abi.FORMATS.index(self._target.packer.format(op.products[0])),
            op.gated,
            ACTIVATIONS.index(op.activation),
            self._float_address(op.bias),
            **(vars(op.swiglu) if op.swiglu else {}),
        )

    def _experts_scratch(self, experts: int, chosen: int, depth: int) -> list[int]:
        """From `staged` to `cursors` (see experts.c). Layers of one shape share them."""
        if (key := (experts, chosen, depth)) not in self._scratch:
            height = self._target.library.tile_rows
            groups = self.capacity.rows * chosen // height + experts
            staged = self._staging_shape(groups * height, depth)
            shapes = [staged, (1, 2), (groups, 2 + height), (1, experts + 1), (1, experts)]
            self._scratch[key] = [self._address(self._zeros(shape)) for shape in shapes]
        return self._scratch[key]

    def _address(self, array: Array) -> int:
        self._borrowed.append(array)
        return array.ctypes.data

    def _entries(self, table: ops.Weight) -> tuple[int | None, ...]:
        if not isinstance(table, Quantized):
            return self._address(table.array), None, None, *table.array.strides
        codes, scales, zeros = table.load()
        parts: list[Array] = [np.ascontiguousarray(codes), scales.astype("f4", "C"), zeros.copy()]
        return *(self._address(part) for part in parts), 0, 0

    def _float_address(self, constant: Constant | None) -> int | None:
        if constant is None:
            return None
        if constant not in self._floats:
            self._floats[constant] = np.require(constant.array, np.float32, ["C", "ALIGNED"])
        return self._floats[constant].ctypes.data

    def _view(self, operand: Rows | Constant | None) -> ctypes.Structure:
        if operand is None:
            return abi.View()
        if isinstance(operand, Constant):
            return abi.View(self._float_address(operand), 0, operand.array.size)
        array = self.view(operand)
        return abi.View(array.ctypes.data, array.strides[0] // array.itemsize, operand.width)

    def _norm(self, norm: ops.Norm | None) -> ctypes.Structure:
        if norm is None:
            return abi.Norm()
        vectors = map(self._float_address, (norm.weight, norm.bias))
        return abi.Norm(*vectors, norm.epsilon, norm.size, norm.centered, norm.only_weighs)

    def _cache(self, cache: ops.Cache) -> ctypes.Structure:
        keys, values = (half.ctypes.data for half in self.pools[cache])
        group = self.plan.groups[cache]
        sizes = self.capacity.blocks[group], cache.heads, cache.head_size
        kv_format = abi.FORMATS.index(self._kv[cache].name)
        return abi.Cache(keys, values, _table(self.tables[group]), *sizes, kv_format, group.length)


def _table(array: Array) -> ctypes.Structure:
    return abi.Table(array.ctypes.data, array.shape[1])
