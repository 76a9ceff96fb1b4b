"""Binding a plan to the C kernels."""

import ctypes
import threading
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, assert_never

import ml_dtypes
import numpy as np

from greenroom.kernels import plan as ops
from greenroom.kernels.cpu import abi, memory
from greenroom.kernels.cpu.library import Library, ThreadPool
from greenroom.kernels.cpu.packing import PANEL, load_packed, round_up
from greenroom.kernels.executor import Capacity, Executor, Launch, Replay, as_words, record_dtype
from greenroom.kernels.plan import (
    MAP_ARITY,
    PAGE_TOKENS,
    WEIGHT_DTYPES,
    Array,
    Constant,
    Op,
    Ops,
    Plan,
    Rows,
)

_NO_WINDOW = 2**31 - 1


class CpuTarget:
    """`exact` keeps KV and all arithmetic in float32. `packed_folder` caches packed weights."""

    device = "cpu"

    def __init__(
        self, library: Library, *, threads: int, exact: bool, packed_folder: Path | None = None
    ) -> None:
        self.library = library
        self.pool = ThreadPool(library, threads)
        self.pool_lock = threading.Lock()
        self.kv_dtype = np.dtype(np.float32 if exact else np.float16)
        self.uses_bf16_dot = library.has_bf16_dot and not exact
        self.description = f"{library.name}, {threads} thread{'s' * (threads > 1)}"
        self._packed_folder = packed_folder

    def page_bytes(self, plan: Plan) -> int:
        columns = sum(c.heads * (c.head_size + round_up(c.head_size, PANEL)) for c in plan.caches)
        return PAGE_TOKENS * columns * self.kv_dtype.itemsize

    def load(self, plan: Plan, capacity: Capacity) -> Executor:
        linears = [op for op in plan.ops if isinstance(op, ops.Linear)]
        panels = dict(zip(linears, load_packed(linears, self._packed_folder), strict=True))
        return CpuExecutor(self, plan, capacity, panels)


class CpuExecutor(Executor):
    def __init__(
        self, target: CpuTarget, plan: Plan, capacity: Capacity, panels: dict[ops.Linear, Array]
    ) -> None:
        records = memory.untouched_zeros((capacity.rows,), record_dtype(plan, capacity))
        super().__init__(plan, capacity, records, as_words(records))
        self._target = target
        self._panels = panels
        self._borrowed: list[object] = []  # all that C holds a bare pointer to
        self._floats: dict[Constant, Array] = {}

        depth = round_up(max((op.x.width for op in panels), default=0), PANEL)
        self._staged = self._zeros((round_up(capacity.rows, target.library.tile_rows), depth))
        self.pools = {cache: self._new_pool(cache) for cache in plan.caches}

    def capture(self, ops: Ops, rows: int) -> Replay:
        return partial(self._link(ops), rows)

    def _zeros(self, shape: tuple[int, int]) -> Array:
        return memory.untouched_zeros(shape, np.float32)

    def _new_pool(self, cache: ops.Cache) -> list[Array]:
        pages = (cache.heads, self.capacity.pages, PAGE_TOKENS)
        widths = (cache.head_size, round_up(cache.head_size, PANEL))
        return [memory.untouched_zeros((*pages, width), self._target.kv_dtype) for width in widths]

    def _bind(self, op: Op) -> Launch:
        return self._link([op])

    def _link(self, operations: Sequence[Op]) -> Launch:
        """One C call that runs all of `operations`."""
        target, instructions = self._target, []
        for op in operations:
            kernels, args = self._encode(op)
            self._borrowed.append(args)
            address = ctypes.addressof(args)
            instructions += [abi.Instruction(target.library.kernel(k), address) for k in kernels]
        program = (abi.Instruction * len(instructions))(*instructions)
        records = (self.records.ctypes.data, self.records.itemsize)
        run = partial(
            target.library.dll.gr_run, target.pool.handle, program, len(program), *records
        )

        def launch(rows: int) -> None:
            with target.pool_lock:
                run(rows)

        return launch

    def _encode(self, op: Op) -> tuple[list[str], ctypes.Structure]:
        """The kernels that carry out `op`, and the arguments that they share."""
        view, norm, out = self._view, self._norm, self._view(op.out)
        match op:
            case ops.Linear():
                dot = self._target.uses_bf16_dot and op.dtype == ml_dtypes.bfloat16
                return ["stage_rows", "linear"], abi.Linear(
                    x=view(op.x),
                    out=out,
                    residual=view(op.residual),
                    norm=norm(op.norm),
                    panels=self._address(self._panels[op]),
                    bias=self._float_address(op.bias),
                    staged=self._address(self._staged),
                    format=abi.BF16_DOT if dot else WEIGHT_DTYPES.index(op.dtype),
                    gated=op.gated,
                )
            case ops.AppendKV():
                qkv = view(op.q), view(op.k), view(op.v)
                norms = norm(op.q_norm), norm(op.k_norm)
                args = abi.AppendKV(*qkv, out, self._cache(op.cache), *norms, *self._rotary(op))
                return ["append_kv"], args
            case ops.Attend():
                window = min(op.window or _NO_WINDOW, _NO_WINDOW)
                cache = self._cache(op.cache)
                return ["attend"], abi.Attend(view(op.q), out, cache, op.scale, window, op.sinks)
            case ops.Normalize():
                return ["normalize"], abi.Normalize(view(op.x), out, norm(op.norm))
            case ops.Map():
                function = list(MAP_ARITY).index(op.function)
                return ["map"], abi.Map(*map(view, op.args), out=out, function=function)
            case ops.Gather():
                table = np.ascontiguousarray(op.table.array)
                storage = (self._address(table), len(table), WEIGHT_DTYPES.index(table.dtype))
                return ["gather"], abi.Gather(view(op.index), out, *storage)
            case ops.CumSum():
                return ["cumsum"], abi.CumSum(view(op.x), out)
            case ops.Sample():
                banned = self._address(np.array(op.banned, np.int32))
                return ["sample"], abi.Sample(view(op.logits), out, banned, len(op.banned))
        assert_never(op)

    def _address(self, array: Array) -> int:
        self._borrowed.append(array)
        return array.ctypes.data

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
        return abi.Norm(self._float_address(norm.weight), norm.epsilon, norm.size)

    def _rotary(self, op: ops.AppendKV) -> tuple[Any, ...]:
        if (rotary := op.rotary) is None:
            return ()
        tables = map(self._float_address, (rotary.cos, rotary.sin))
        return *tables, rotary.pairs, rotary.interleaved

    def _cache(self, cache: ops.Cache) -> ctypes.Structure:
        keys, values = (half.ctypes.data for half in self.pools[cache])
        kv_format = WEIGHT_DTYPES.index(self._target.kv_dtype)
        return abi.Cache(keys, values, self.capacity.pages, cache.heads, cache.head_size, kv_format)
