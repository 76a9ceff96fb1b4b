"""From an operation to the launches that carry it out."""

import weakref
from collections import Counter
from collections.abc import Hashable, Sequence
from itertools import pairwise
from typing import Any, assert_never

import numpy as np

from greenroom.kernels import plan as ops
from greenroom.kernels.arrays import Array
from greenroom.kernels.cuda import abi, tiling
from greenroom.kernels.cuda.device import Device, DeviceMatrix
from greenroom.kernels.cuda.fast import FastKernels
from greenroom.kernels.cuda.packing import in_octets
from greenroom.kernels.cuda.products import Products
from greenroom.kernels.cuda.tiling import Bound
from greenroom.kernels.cuda.weights import Weights
from greenroom.kernels.draw import mask_of
from greenroom.kernels.executor import Executor
from greenroom.kernels.kv_formats import KvFormats
from greenroom.kernels.plan import PAGE_TOKENS, RECURRENT, Constant, Op, Plan, Rows, reads
from greenroom.kernels.rounding import ceil_div
from greenroom.kernels.step import Extent
from greenroom.kernels.weights import low_rank
from greenroom.kernels.weights.blocks import BLOCK

_NO_WINDOW = 2**31 - 1


def page_numbers(cache: ops.Cache, dtype: np.dtype[Any]) -> int:
    """In one page of keys, or of values. In 8 bits their scales count too."""
    scales = in_octets(4 * ceil_div(cache.head_size, BLOCK)) if dtype == np.int8 else 0
    return cache.heads * PAGE_TOKENS * (in_octets(cache.head_size) + scales)


def _table(matrix: DeviceMatrix) -> Array:
    return abi.Table(data=matrix.address, width=matrix.shape[1])


def _whole(matrix: DeviceMatrix) -> Array:
    return abi.View(data=matrix.address, stride=matrix.shape[1], width=matrix.shape[1])


class Binder:
    """Holds all that a bound launch points at, apart from what every executor has."""

    def __init__(
        self, executor: Executor, device: Device, weights: Weights, fast: FastKernels, kv: KvFormats
    ) -> None:
        plan, blocks = executor.plan, executor.capacity.blocks
        self._executor: Executor = weakref.proxy(executor)  # which holds this
        self._device = device
        self._weights = weights
        self._capacity = executor.capacity
        self._fast = fast
        self._kv = kv
        self._scratch: dict[Hashable, DeviceMatrix] = {}
        most = tiling.in_buckets(Extent(self._capacity.rows, 1, self._capacity.wanted))
        most_rows = {op: most.wanted if op in executor.head else most.rows for op in plan.ops}
        self._products = Products(device, fast, most_rows)
        self._absorbed = self._find_absorbed_appends(plan)
        shapes = {c: (blocks[plan.groups[c]], page_numbers(c, kv[c])) for c in plan.caches}
        self.pools = {c: [device.empty(s, kv[c]) for _ in "kv"] for c, s in shapes.items()}
        self.states = {
            op: device.empty((blocks[RECURRENT], tiling.state_numbers(op)), np.float32)
            for op in plan.recurrent
        }

    def bind(self, op: Op, bucket: Extent) -> list[Bound]:
        """No launch at all, if another operation's launch does the work."""
        if op in self._executor.head:  # its rows need not be neighbours in their sequence
            bucket = bucket._replace(rows=bucket.wanted, longest=1)
        if not bucket.rows or (bucket.longest == 1 and op in self._absorbed.values()):
            return []
        if isinstance(op, ops.Attend):
            return self._attend(op, bucket)
        if isinstance(op, ops.DeltaRule):
            return self._delta_rule(op, bucket)
        if isinstance(op, ops.Linear):
            return self._linear(op, bucket.rows)
        if isinstance(op, ops.Experts):
            return self._experts(op, bucket.rows)
        return [self._bind_one(op, bucket.rows)]

    def _bind_one(self, op: Op, rows: int) -> Bound:
        assert not isinstance(op, ops.Attend | ops.DeltaRule | ops.Linear | ops.Experts)
        view, out = self._view, self._view(op.out)
        match op:
            case ops.LowRank():
                adapters = self._adapters(op.adapters, op.out)
                return tiling.low_rank_down(op.adapters, rows), (view(op.x), adapters)
            case ops.Convolve():
                return self._convolve(op, rows)
            case ops.AppendKV():
                args = (self._projections(op), self._cache(op.cache), out)
                return tiling.append_kv(op, rows, self._kv[op.cache]), args
            case ops.Normalize():
                x, residual = view(op.x), view(op.residual)
                return tiling.normalize(op, rows), (x, self._norm(op.norm), residual, out)
            case ops.NormScale():
                return tiling.norm_scale(op, rows), (view(op.x), self._norm(op.norm), out)
            case ops.Map():
                operands = (*op.args, None, None)[:3]
                return tiling.elementwise(op, rows), (*map(view, operands), out)
            case ops.Gather():
                return tiling.gather(op, rows), (view(op.index), self._weights.table(op.table), out)
            case ops.Rotate():
                preparation = self._norm(op.norm), self._rotary(op)
                return tiling.rotate(op, rows), (view(op.x), *preparation, out)
            case ops.Select():
                columns = self._table_for(op, np.array(op.columns, abi.Int))
                return tiling.by_column("select_columns", op, rows), (view(op.x), columns, out)
            case ops.Mix():
                parts = map(view, (op.parts, op.weights, op.residual))
                return tiling.by_column("mix", op, rows), (*parts, abi.Int(op.sums), out)
            case ops.TopK():
                return tiling.by_row("top_k", rows), (view(op.x), out)
            case ops.Softmax():
                return tiling.by_row("softmax", rows), (view(op.x), out)
            case ops.CumSum():
                return tiling.by_row("cumsum", rows), (view(op.x), out)
            case ops.Feed():
                return tiling.feed(rows), (_table(self._executor.history), out)
            case ops.Take():
                return tiling.by_column("take", op, rows), (view(op.x), out)
            case ops.Sample():
                return tiling.over_logits("sample", op.logits, rows), (self._sampling(op),)
            case ops.Score():
                logits = view(op.logits), _whole(self._executor.adjusted)
                scoring = *logits, view(op.drawn), out, *self._summaries(op.logits)
                return tiling.over_logits("score", op.logits, rows), scoring
        assert_never(op)

    def _find_absorbed_appends(self, plan: Plan) -> dict[ops.Attend, ops.AppendKV]:
        """Where each segment is one row, Attend can do the AppendKV before it, to save a launch."""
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

    def _linear(self, op: ops.Linear, rows: int) -> list[Bound]:
        """What adapters add reaches every kernel of products as a bias for each row."""
        args, before = self._product([op], op.x, op.out, op.bias), []
        if op.adapters:
            width = sum(op.adapters.widths)
            most = self._capacity.wanted if op in self._executor.head else self._capacity.rows
            biases = abi.View(data=self._zeros("biases", most * width), stride=width, width=width)
            given = self._adapters(op.adapters, op.low), abi.Int(op.gated), self._view(op.bias)
            before.append((tiling.low_rank_up(op.adapters, rows), (*given, biases)))
            args["bias"] = biases
        return [*before, *self._products.linear(op, rows, args, aligned=self._is_aligned(op.x))]

    def _experts(self, op: ops.Experts, rows: int) -> list[Bound]:
        x, out = op.x.columns(0, op.depth), op.out.columns(0, op.products[0].out.width)
        x_step = 0 if op.x.width == op.depth else op.depth
        routing = abi.Routing(
            choices=self._view(op.choices), experts=len(op.products), x_step=x_step
        )
        swiglu = vars(op.swiglu) if op.swiglu else {}
        args = self._product(op.products, x, out, op.bias, **swiglu)
        return self._products.experts(op, rows, args, routing, aligned=self._is_aligned(x))

    def _product(
        self,
        products: Sequence[ops.Linear],
        x: Rows,
        out: Rows,
        bias: Constant | None,
        **swiglu: float,
    ) -> Array:
        op = products[0]
        return abi.Linear(
            x=self._view(x),
            out=self._view(out),
            bias=self._view(bias),
            residual=self._view(op.residual),
            norm=self._norm(op.norm),
            weights=self._weights.products(products),
            pairs=tiling.pairs_of(op),
            gated=op.gated,
            activation=tiling.function_number(op.activation),
            **swiglu,
        )

    def _adapters(self, adapters: ops.Adapters, low: Rows | None) -> Array:
        packed, strips = self._weights.factors(adapters), low_rank.strips_in_all(adapters)
        return abi.LowRank(packed=packed, low=self._view(low), strips=strips)

    def _is_aligned(self, x: Rows) -> bool:
        matrix = self._rows(x)
        return matrix.address % 16 == matrix.pitch % 16 == x.width % 8 == 0

    def _convolve(self, op: ops.Convolve, rows: int) -> Bound:
        taps, states = map(abi.Pointer, (self._weights.floats(op.weight), self.states[op].address))
        activation = abi.Int(tiling.function_number("silu" if op.silu else None))
        x, bias, out = map(self._view, (op.x, op.bias, op.out))
        return tiling.convolve(op, rows), (x, taps, bias, activation, states, out)

    def _delta_rule(self, op: ops.DeltaRule, bucket: Extent) -> list[Bound]:
        views = ("q", "k", "v", "decay", "beta", "out_gate", "out")
        args = abi.DeltaRule(
            **{name: self._view(getattr(op, name)) for name in views},
            **{name: self._norm(getattr(op, name)) for name in ("q_norm", "k_norm", "out_norm")},
            gate_bias=self._weights.floats(op.gates.bias if op.gates else None),
            gate_scale=self._weights.floats(op.gates.scale if op.gates else None),
            states=self.states[op].address,
            scale=op.scale,
        )
        tickets = self._zeros("tickets", self._capacity.lanes * op.heads)
        by_row = tiling.delta_rule(op, bucket.segments), (args, tickets)
        if op.key_size > tiling.MAX_DELTA_KEY or "delta_chunks" not in self._fast:
            return [by_row]
        tiles = self._zeros("delta tiles", tiling.prepared_words(op, self._capacity.rows))
        if bucket.rows <= tiling.MOST_CAPTURED_ROWS:  # decode and guesses name a state for each row
            return [by_row]
        prepare, chunks, finish = tiling.delta_chunks(op, bucket)
        finishing: list[Bound] = [(finish, (args,))] if op.out_norm or op.out_gate else []
        return [(prepare, (args, tiles)), (chunks, (args, tiles)), *finishing]

    def _attend(self, op: ops.Attend, bucket: Extent) -> list[Bound]:
        cache, window = self._cache(op.cache), min(op.window or _NO_WINDOW, _NO_WINDOW)
        sink_scores = self._weights.floats(op.sink_scores)
        scores = {"scale": op.scale, "softcap": op.softcap, "sink_scores": sink_scores}
        reach = {"window": window, "sinks": op.sinks, "is_causal": op.is_causal}
        args = abi.Attention(out=self._view(op.out), **scores, **reach)
        fits = self._kv[op.cache] != np.float32 and op.cache.head_size <= tiling.MAX_PROMPT_HEAD
        is_shared_out = bucket.longest > 1 and fits and "attend_prompt" in self._fast

        append = self._absorbed.get(op) if bucket.longest == 1 else None
        source = self._projections(append) if append else abi.Projections(q=self._view(op.q))
        blocks = tiling.most_split_blocks(self._device.processors)
        block_words = tiling.sharing_heads(op) * (2 + in_octets(op.cache.head_size))
        scratch = self._zeros("parts", blocks * block_words), self._zeros("tickets", blocks)
        rows = bucket.segments if is_shared_out else bucket.rows
        tiles = tiling.attend(op, rows, self._kv[op.cache], self._device.processors)
        by_row = tiles, (source, cache, args, abi.Int(is_shared_out), *scratch)
        if not is_shared_out:
            return [by_row]
        by_tile = (
            tiling.attend_prompt(op, bucket, self._kv[op.cache]),
            (self._view(op.q), cache, args),
        )
        return [by_tile, by_row] if bucket.segments > 1 else [by_tile]

    def _sampling(self, op: ops.Sample) -> Array:
        executor, wanted, width = self._executor, self._capacity.wanted, op.logits.width
        summaries, tickets = self._summaries(op.logits)
        return abi.Sampling(
            logits=self._view(op.logits),
            adjusted=_whole(executor.adjusted),
            biases=_whole(executor.biases),
            out=self._view(op.out),
            history=_table(executor.history),
            masks=_table(executor.masks),
            banned=self._table_for(op, mask_of(np.isin(np.arange(width), op.banned))),
            summaries=summaries,
            best_bids=self._zeros("bids", 2 * wanted),
            tickets=tickets,
        )

    def _summaries(self, logits: Rows) -> tuple[np.uint64, np.uint64]:
        """With a ticket for each row."""
        wanted = self._capacity.wanted
        summaries = self._zeros("summaries", wanted * tiling.summary_numbers(logits))
        return summaries, self._zeros("tickets", wanted)

    def _projections(self, op: ops.AppendKV) -> Array:
        rotary = self._rotary(op)
        q, k, v = map(self._view, (op.q, op.k, op.v))
        q_norm, k_norm = map(self._norm, (op.q_norm, op.k_norm))
        return abi.Projections(q=q, k=k, v=v, q_norm=q_norm, k_norm=k_norm, rotary=rotary)

    def _rotary(self, op: ops.AppendKV | ops.Rotate) -> Array:
        cos, sin = map(self._view, (op.cos, op.sin))
        return abi.Rotary(cos=cos, sin=sin, interleaved=op.interleaved)

    def _rows(self, rows: Rows) -> DeviceMatrix:
        matrix: DeviceMatrix = self._executor.view(rows)
        return matrix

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
            weight=weight,
            bias=bias,
            epsilon=norm.epsilon,
            size=norm.size,
            centered=norm.centered,
            only_weighs=norm.only_weighs,
        )

    def _cache(self, cache: ops.Cache) -> Array:
        keys, values = (pool.address for pool in self.pools[cache])
        group = self._executor.plan.groups[cache]
        sizes = {"heads": cache.heads, "length": group.length}
        return abi.Cache(
            keys=keys, values=values, tables=_table(self._executor.tables[group]), **sizes
        )

    def _table_for(self, op: Op, table: Array) -> np.uint64:
        if op not in self._scratch:
            self._scratch[op] = self._device.put(table)
        return abi.Pointer(self._scratch[op].address)

    def _zeros(self, use: str, words: int) -> np.uint64:
        """Launches run one after another, so all that ask for the same can share it."""
        if (use, words) not in self._scratch:
            self._scratch[use, words] = self._device.zeros((1, words), np.uint32)
        return abi.Pointer(self._scratch[use, words].address)
