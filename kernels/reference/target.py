"""Running a plan in NumPy, a row at a time."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from greenroom.kernels import plan as ops
from greenroom.kernels.arrays import Array
from greenroom.kernels.draw import Draw, Penalties, Want, adjusted, draw, pick_of
from greenroom.kernels.executor import Executor, Replay, as_words
from greenroom.kernels.kv_formats import KvFormats, as_stored, kv_formats
from greenroom.kernels.plan import PAGE_TOKENS, RECURRENT, CacheGroup, Constant, Op, Ops, Plan, Rows
from greenroom.kernels.reference import formulas
from greenroom.kernels.step import FED_BACK, NO_BLOCK, PADDING, Extent, record_dtype
from greenroom.kernels.storage import Capacity, footprint


class ReferenceTarget:
    device = "cpu"
    description = "NumPy reference"
    runs_ahead = False

    def block_bytes(self, plan: Plan, group: CacheGroup) -> int:
        return 4 * sum(
            2 * PAGE_TOKENS * member.width if isinstance(member, ops.Cache) else member.state_size
            for member in plan.members(group)
        )

    def footprint(self, plan: Plan, capacity: Capacity) -> int:
        return footprint(plan, capacity)

    def load(self, plan: Plan, capacity: Capacity) -> Executor:
        return ReferenceExecutor(plan, capacity)


class ReferenceExecutor(Executor):
    def __init__(self, plan: Plan, capacity: Capacity, kv: KvFormats | None = None) -> None:
        """With `kv`, keys and values are rounded as a target that stores them so would."""
        self._kv = kv or kv_formats(plan, np.float32)
        records = np.zeros(capacity.rows, record_dtype(plan))
        super().__init__(plan, capacity, records, as_words(records))
        places = {cache: capacity.blocks[plan.groups[cache]] * PAGE_TOKENS for cache in plan.caches}
        self.pools = {c: np.zeros((2, n, c.heads, c.head_size), "f4") for c, n in places.items()}
        self.states = {
            op: self._zeros((capacity.blocks[RECURRENT], op.state_size)) for op in plan.recurrent
        }
        self._rows, self._segments, self._wants = (records[n] for n in ("row", "segment", "want"))
        self._carried = np.empty(0, np.float32)  # a recurrent operation's state, from row to row

    def run(self, operations: Ops, extent: Extent) -> None:
        for op in operations:
            out, count = self.view(op.out), extent.wanted if op in self.head else extent.rows
            if isinstance(op, ops.Linear):  # all rows at once, to widen the weights once
                out[:count] = self._linear(op, count)
                continue
            if isinstance(op, ops.LowRank):
                out[:count] = self._low_rank(op, count)
                continue
            for row in np.flatnonzero(self._rows["position"][:count] != PADDING):
                out[row] = self._compute(op, int(row))

    def capture(self, ops: Ops, bucket: Extent) -> Replay:
        return partial(self.run, ops)

    def _zeros(self, shape: tuple[int, int], dtype: DTypeLike = np.float32) -> Array:
        return np.zeros(shape, dtype)

    def _linear(self, op: ops.Linear, rows: int) -> Array:
        x = formulas.normalize(self.view(op.x)[:rows], op.norm)
        y = formulas.product(op, x, low=self.view(op.low)[:rows] if op.low else None)
        if op.residual:
            y += self.view(op.residual)[:rows]
        return y

    def _low_rank(self, op: ops.LowRank, rows: int) -> Array:
        origins = self._wants["row"][:rows] if op in self.head else np.arange(rows)
        adapters = self._segments["adapter"][self._rows["segment"][origins]]
        return formulas.low_rank(op.adapters, self.view(op.x)[:rows], adapters)

    def _compute(self, op: Op, row: int) -> Any:
        def get(operand: Rows | Constant) -> Any:
            if isinstance(operand, Constant):
                return formulas.floats(operand).ravel()
            return self.view(operand)[row]

        match op:
            case ops.Normalize():
                normalized = formulas.normalize(get(op.x), op.norm)
                return normalized + (get(op.residual) if op.residual else 0)
            case ops.NormScale():
                return formulas.norm_scale(get(op.x), op.norm)
            case ops.Map():
                return formulas.FUNCTIONS[op.function](*map(get, op.args))
            case ops.Gather():
                found = np.full((op.index.width, op.shape[1]), np.nan)
                for entry, index in zip(found, get(op.index), strict=True):
                    if -op.shape[0] <= index < op.shape[0]:
                        entry[:] = formulas.entry(op.table, int(index))
                return found.ravel()
            case ops.Select():
                return get(op.x)[list(op.columns)]
            case ops.Rotate():
                heads = get(op.x).reshape(-1, op.head_size)
                return formulas.prepare_heads(op, heads, op.norm, get).ravel()
            case ops.TopK():
                return formulas.top_k(get(op.x), op.out.width // 2)
            case ops.Softmax():
                return formulas.softmax(get(op.x))
            case ops.Experts():
                return formulas.experts(op, get(op.x), get(op.choices))
            case ops.Mix():
                weights = get(op.weights).reshape(op.sums, -1)
                mixed = (weights @ get(op.parts).reshape(weights.shape[1], -1)).ravel()
                return mixed + (get(op.residual) if op.residual else 0)
            case ops.Convolve():
                return self._advance(op, row, partial(formulas.convolve, op, x=get(op.x)))
            case ops.DeltaRule():
                return self._advance(op, row, partial(formulas.delta_rule, op, get=get))
            case ops.CumSum():
                return self.view(op.x)[self._segment_of(row)["first_row"] : row + 1].sum()
            case ops.AppendKV():
                return self._append(op, row, get)
            case ops.Attend():
                return self._attend(op, row, get(op.q))
            case ops.Feed():
                return self._feed(row)
            case ops.Take():
                return self.view(op.x)[self._wants["row"][row]]
            case ops.Sample():
                return self._sample(op, row, get(op.logits))
            case ops.Score():
                want = self._want(row)
                logits = self.adjusted[row] if want.scores_adjusted else get(op.logits)
                return pick_of(logits, want, int(get(op.drawn)[0]))
        raise NotImplementedError(op)

    def _segment_of(self, row: int) -> Any:
        return self._segments[self._rows["segment"][row]]

    def _feed(self, row: int) -> tuple[int, ...]:
        segment, (position, token, *_) = self._segment_of(row), self._rows[row]
        history = self.history[segment["lane"]]
        history[position] = max(history[position], 0) if token == FED_BACK else token
        return history[position], position, segment["is_supplied"]

    def _want(self, number: int) -> Want:
        row, *fields = self._wants[number].item()
        has_bias, has_mask, *others = fields[9:]
        bias = self.biases[self._segment_of(row)["lane"]] if has_bias else None
        allowed = self.masks[number] if has_mask else None
        return Want(Draw(*fields[:5]), Penalties(*fields[5:9]), bias, allowed, *others)

    def _sample(self, op: ops.Sample, number: int, logits: Array) -> int:
        want, row = self._want(number), self._wants["row"][number]
        segment, length = self._segment_of(row), self._rows["position"][row] + 1
        history = self.history[segment["lane"]]
        self.adjusted[number] = adjusted(logits, want, history[:length], op.banned)
        token = draw(self.adjusted[number], want.draw)
        if row == segment["first_row"] + segment["count"] - 1:
            history[length] = token
        return token

    def _advance(self, op: ops.Recurrent, row: int, formula: Callable[[Array], Array]) -> Array:
        blocks, segment = self.states[op], self._segment_of(row)
        if row == segment["first_row"]:
            block = segment["state"]
            self._carried = np.zeros_like(blocks[0]) if block == NO_BLOCK else blocks[block].copy()
        result = formula(self._carried)
        if (block := self._rows["state"][row]) != NO_BLOCK:
            blocks[block] = self._carried
        return result

    def _places(self, cache: ops.Cache, row: int, positions: Any) -> Any:
        pages = self.tables[self.plan.groups[cache]][self._segment_of(row)["lane"]]
        return pages[positions // PAGE_TOKENS] * PAGE_TOKENS + positions % PAGE_TOKENS

    def _append(self, op: ops.AppendKV, row: int, get: Callable[[Rows], Array]) -> Array:
        q, k, v = (get(rows).reshape(-1, op.cache.head_size) for rows in (op.q, op.k, op.v))
        place = self._places(op.cache, row, self._rows["position"][row])
        new = np.stack([formulas.prepare_heads(op, k, op.k_norm, get), v])
        self.pools[op.cache][:, place] = as_stored(new, self._kv[op.cache])
        return formulas.prepare_heads(op, q, op.q_norm, get).ravel()

    def _attend(self, op: ops.Attend, row: int, q: Array) -> Array:
        row = self._wants["row"][row] if op in self.head else row
        position, _, _, first, last, _ = self._rows[row]
        last = position if op.is_causal else last
        seen = np.arange(op.cache.length) if op.cache.length else np.arange(first, last + 1)
        if op.window:
            seen = seen[(seen < op.sinks) | (seen > position - op.window)]
        keys, values = self.pools[op.cache][:, self._places(op.cache, row, seen)]
        queries = q.reshape(op.cache.heads, op.group, -1)
        scores = np.einsum("hgd,thd->hgt", queries, keys) * op.scale
        if op.softcap:
            scores = op.softcap * np.tanh(scores / op.softcap)
        if op.sink_scores:
            scores = np.dstack([scores, formulas.floats(op.sink_scores).reshape(scores.shape[:2])])
        weights = formulas.softmax(scores)[..., : len(seen)]
        result: Array = np.einsum("hgt,thd->hgd", weights, values).ravel()
        return result
