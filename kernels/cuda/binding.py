"""From an operation to the launch that carries it out."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from enum import Enum, auto
from itertools import pairwise
from typing import Any, assert_never

import numpy as np

from greenroom.kernels import plan as ops
from greenroom.kernels.arrays import Array
from greenroom.kernels.cuda import abi, tiling
from greenroom.kernels.cuda.device import Device, DeviceMatrix
from greenroom.kernels.cuda.packing import ceil_div, in_octets
from greenroom.kernels.cuda.tiling import Tiling
from greenroom.kernels.cuda.weights import Weights
from greenroom.kernels.executor import Capacity
from greenroom.kernels.plan import PAGE_TOKENS, Constant, Op, Plan, Rows, reads

_NO_WINDOW = 2**31 - 1

Bound = tuple[Tiling, tuple[Any, ...]]  # with the arguments that follow the Step


class Layout(Enum):
    """How a step's rows fall into sequences."""

    DECODE = auto()  # each row is of another sequence
    PROMPT = auto()  # consecutive positions of one sequence
    MIXED = auto()


def kv_dtype(*, exact: bool) -> np.dtype[Any]:
    return np.dtype(np.float32 if exact else np.float16)


def page_numbers(cache: ops.Cache) -> int:
    """In one page of keys, or of values."""
    return cache.heads * PAGE_TOKENS * in_octets(cache.head_size)


class Binder:
    """Holds all that a bound launch points at, apart from the rows that `view` finds."""

    def __init__(
        self,
        plan: Plan,
        view: Callable[[Rows], DeviceMatrix],
        device: Device,
        weights: Weights,
        capacity: Capacity,
        *,
        exact: bool,
    ) -> None:
        self._rows = view
        self._device = device
        self._weights = weights
        self._capacity = capacity
        self._exact = exact
        self._kv_dtype = kv_dtype(exact=exact)
        self._scratch: dict[Hashable, DeviceMatrix] = {}
        self._absorbed = self._find_absorbed_appends(plan)
        shapes = {cache: (capacity.pages_of(cache), page_numbers(cache)) for cache in plan.caches}
        self.pools = {c: [device.empty(s, self._kv_dtype) for _ in "kv"] for c, s in shapes.items()}
        self.states = {
            op: device.empty((capacity.slots, tiling.state_numbers(op)), np.float32)
            for op in plan.recurrent
        }

    def bind(self, op: Op, rows: int, layout: Layout) -> Bound | None:
        """None if another operation's launch does the work."""
        view, out = self._view, self._view(op.out)
        match op:
            case ops.Linear():
                return self._linear(op, rows)
            case ops.Experts():
                return self._experts(op, rows)
            case ops.Convolve():
                return self._convolve(op, rows)
            case ops.DeltaRule():
                return self._delta_rule(op, rows, layout)
            case ops.AppendKV():
                if layout is Layout.DECODE and op in self._absorbed.values():
                    return None
                args = (self._projections(op), self._cache(op.cache), out)
                return tiling.append_kv(op, rows, self._kv_dtype), args
            case ops.Attend():
                return self._attend(op, rows, layout)
            case ops.Normalize():
                return tiling.normalize(op, rows), (view(op.x), self._norm(op.norm), out)
            case ops.Map():
                operands = (*op.args, None, None)[:3]
                return tiling.elementwise(op, rows), (*map(view, operands), out)
            case ops.Gather():
                return tiling.gather(op, rows), (view(op.index), self._weights.table(op.table), out)
            case ops.Rotate():
                angles = view(op.cos), view(op.sin), abi.Int(op.interleaved)
                return tiling.rotate(op, rows), (view(op.x), *angles, self._norm(op.norm), out)
            case ops.Select():
                columns = self._table_for(op, np.array(op.columns, abi.Int))
                return tiling.by_column("select_columns", op, rows), (view(op.x), columns, out)
            case ops.Mix():
                parts = map(view, (op.parts, op.weights, op.residual))
                return tiling.by_column("mix", op, rows), (*parts, out)
            case ops.TopK():
                return tiling.by_row("top_k", rows), (view(op.x), out)
            case ops.Softmax():
                return tiling.by_row("softmax", rows), (view(op.x), out)
            case ops.CumSum():
                return tiling.by_row("cumsum", rows), (view(op.x), out)
            case ops.Sample():
                most = self._capacity.rows
                bids, tickets = self._zeros("bids", 2 * most), self._zeros("tickets", most)
                logits, banned = view(op.logits), self._banned(op)
                return tiling.sample(op, rows), (logits, banned, out, bids, tickets)
        assert_never(op)

    def _find_absorbed_appends(self, plan: Plan) -> dict[ops.Attend, ops.AppendKV]:
        """In a decode step, Attend can do the AppendKV before it: one launch fewer a layer."""
        uses = Counter(rows.buffer for op in plan.ops for rows in reads(op))
        uses.update(rows.buffer for rows in plan.outputs.values())
        return {
            attend: append
            for append, attend in pairwise(plan.ops)
            if isinstance(append, ops.AppendKV) and isinstance(attend, ops.Attend)
            if (attend.q, attend.cache) == (append.out, append.cache) and uses[attend.q.buffer] == 1
            if not attend.cache.length
            # Attend's output may have been given the memory of a projection that AppendKV ends.
            if all(self._rows(r).owner is not self._rows(attend.out).owner for r in reads(append))
        }

    def _linear(self, op: ops.Linear, rows: int) -> Bound:
        args, aligned = self._products([op], op.x, op.out), self._is_aligned(op.x)
        if rows == 1 or self._exact:
            return tiling.gemv(op, rows, aligned=aligned), (args,)
        tiles, row_groups = tiling.gemm(op, rows, self._device.processors, aligned=aligned)
        return tiles, (args, abi.Int(row_groups))

    def _experts(self, op: ops.Experts, rows: int) -> Bound:
        x, out = op.x.columns(0, op.depth), op.out.columns(0, op.products[0].out.width)
        x_step = 0 if op.x.width == op.depth else op.depth
        routing = abi.Routing(
            choices=self._view(op.choices), experts=len(op.products), x_step=x_step
        )
        tiles = tiling.experts(op, rows, aligned=self._is_aligned(x), exact=self._exact)
        return tiles, (self._products(op.products, x, out), routing)

    def _products(self, products: Sequence[ops.Linear], x: Rows, out: Rows) -> Array:
        op = products[0]
        return abi.Linear(
            x=self._view(x),
            out=self._view(out),
            bias=self._view(op.bias),
            residual=self._view(op.residual),
            norm=self._norm(op.norm),
            weights=self._weights.products(products),
            pairs=tiling.pairs_of(op),
            gated=op.gated,
            activation=tiling.function_number(op.activation),
        )

    def _is_aligned(self, x: Rows) -> bool:
        matrix = self._rows(x)
        return matrix.address % 16 == matrix.pitch % 16 == x.width % 8 == 0

    def _convolve(self, op: ops.Convolve, rows: int) -> Bound:
        taps, states = map(abi.Pointer, (self._weights.floats(op.weight), self.states[op].address))
        activation = abi.Int(tiling.function_number("silu" if op.silu else None))
        x, bias, out = map(self._view, (op.x, op.bias, op.out))
        return tiling.convolve(op, rows), (x, taps, bias, activation, states, out)

    def _delta_rule(self, op: ops.DeltaRule, rows: int, layout: Layout) -> Bound:
        views = ("q", "k", "v", "decay", "beta", "out_gate", "out")
        args = abi.DeltaRule(
            **{name: self._view(getattr(op, name)) for name in views},
            **{name: self._norm(getattr(op, name)) for name in ("q_norm", "k_norm", "out_norm")},
            gate_bias=self._weights.floats(op.gates.bias if op.gates else None),
            gate_scale=self._weights.floats(op.gates.scale if op.gates else None),
            states=self.states[op].address,
            scale=op.scale,
        )
        tickets = self._zeros("tickets", self._capacity.rows * op.heads)
        return tiling.delta_rule(op, 1 if layout is Layout.PROMPT else rows), (args, tickets)

    def _attend(self, op: ops.Attend, rows: int, layout: Layout) -> Bound:
        cache, window = self._cache(op.cache), min(op.window or _NO_WINDOW, _NO_WINDOW)
        scores = {"scale": op.scale, "softcap": op.softcap}
        args = abi.Attention(out=self._view(op.out), **scores, window=window, sinks=op.sinks)
        fits_tensor_cores = not self._exact and op.cache.head_size <= tiling.MAX_PROMPT_HEAD
        if layout is Layout.PROMPT and fits_tensor_cores:
            return tiling.attend_prompt(op, rows, self._kv_dtype), (self._view(op.q), cache, args)

        append = self._absorbed.get(op) if layout is Layout.DECODE else None
        source = self._projections(append) if append else abi.Projections(q=self._view(op.q))
        blocks = tiling.most_split_blocks(self._device.processors)
        block_words = tiling.sharing_heads(op) * (2 + in_octets(op.cache.head_size))
        scratch = self._zeros("parts", blocks * block_words), self._zeros("tickets", blocks)
        tiles = tiling.attend(op, rows, self._kv_dtype, self._device.processors)
        return tiles, (source, cache, args, *scratch)

    def _projections(self, op: ops.AppendKV) -> Array:
        rotary = abi.Rotary()
        if op.rotary:
            cos, sin = map(self._weights.floats, (op.rotary.cos, op.rotary.sin))
            pairing = {"pairs": op.rotary.pairs, "interleaved": op.rotary.interleaved}
            rotary = abi.Rotary(cos=cos, sin=sin, **pairing)
        q, k, v = map(self._view, (op.q, op.k, op.v))
        q_norm, k_norm = map(self._norm, (op.q_norm, op.k_norm))
        return abi.Projections(q=q, k=k, v=v, q_norm=q_norm, k_norm=k_norm, rotary=rotary)

    def _view(self, operand: Rows | Constant | None) -> Array:
        if operand is None:
            return abi.View()
        if isinstance(operand, Constant):
            return abi.View(data=self._weights.floats(operand), width=operand.array.size)
        matrix = self._rows(operand)
        return abi.View(data=matrix.address, stride=matrix.pitch // 4, width=operand.width)

    def _norm(self, norm: ops.Norm | None) -> Array:
        if norm is None:
            return abi.Norm()
        weight, bias = map(self._weights.floats, (norm.weight, norm.bias))
        return abi.Norm(
            weight=weight, bias=bias, epsilon=norm.epsilon, size=norm.size, centered=norm.centered
        )

    def _cache(self, cache: ops.Cache) -> Array:
        keys, values = (pool.address for pool in self.pools[cache])
        return abi.Cache(keys=keys, values=values, heads=cache.heads, length=cache.length or 0)

    def _banned(self, op: ops.Sample) -> np.uint64:
        is_banned = np.zeros(ceil_div(op.logits.width, 32) * 32, bool)
        is_banned[list(op.banned)] = True
        return self._table_for(op, np.packbits(is_banned, bitorder="little"))

    def _table_for(self, op: Op, table: Array) -> np.uint64:
        if op not in self._scratch:
            self._scratch[op] = self._device.put(table)
        return abi.Pointer(self._scratch[op].address)

    def _zeros(self, use: str, words: int) -> np.uint64:
        """Launches run one after another, so all that ask for the same can share it."""
        if (use, words) not in self._scratch:
            self._scratch[use, words] = self._device.zeros((1, words), np.uint32)
        return abi.Pointer(self._scratch[use, words].address)
