"""The sections that a plan's operations form."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

from greenroom.kernels.plan.adapters import Adapters, LowRank
from greenroom.kernels.plan.attention import AppendKV, Attend, Cache, Rotate
from greenroom.kernels.plan.groups import RECURRENT, CacheGroup
from greenroom.kernels.plan.operands import Buffer, Constant, Rows, Weight
from greenroom.kernels.plan.products import Experts, Linear
from greenroom.kernels.plan.recurrent import Recurrent
from greenroom.kernels.plan.rowwise import (
    CumSum,
    Gather,
    Map,
    Mix,
    Normalize,
    NormScale,
    Select,
    Softmax,
    TopK,
)
from greenroom.kernels.plan.sampling import Feed, Sample, Score, Take
from greenroom.kernels.weights.blocks import Quantized

_Light = Normalize | NormScale | Rotate | Select | Map | Gather | TopK | Softmax | Mix
RowByRow = Linear | Experts | LowRank | _Light
Op = RowByRow | Recurrent | CumSum | AppendKV | Attend | Feed | Take | Sample | Score
Ops = tuple[Op, ...]


def reads(op: Op) -> list[Rows]:
    if isinstance(op, Map):
        return [arg for arg in op.args if isinstance(arg, Rows)]
    return [value for name, value in vars(op).items() if type(value) is Rows and name != "out"]


def redirect(op: Op, moved: Mapping[Buffer, Rows]) -> Op:
    """The same operation, with each moved buffer found in its new place."""

    def follow(value: Any) -> Any:
        if isinstance(value, Rows) and value.buffer in moved:
            return moved[value.buffer].columns(value.offset, value.width)
        return tuple(map(follow, value)) if isinstance(value, tuple) else value

    if not any(rows.buffer in moved for rows in (op.out, *reads(op))):
        return op
    return replace(op, **{f.name: follow(getattr(op, f.name)) for f in fields(op)})


def with_weights(
    op: Op,
    convert: Callable[[Constant], Weight] = lambda weight: weight,
    recode: Callable[[Quantized], Weight] = lambda weight: weight,
) -> Op:
    """A product or experts, with plain weights converted and quantised ones recoded."""

    def each(weights: tuple[Weight, ...]) -> tuple[Weight, ...]:
        return tuple(convert(w) if isinstance(w, Constant) else recode(w) for w in weights)

    if isinstance(op, Experts):
        return replace(op, weights=tuple(map(each, op.weights)))
    return replace(op, weights=each(op.weights)) if isinstance(op, Linear) else op


@dataclass(frozen=True)
class Plan:
    """Four sections over shared buffers.

    `prime` runs once for a sequence, on an encoder's `frames`, and fills its cross KV. A step runs
    the other three: `embed` makes the rows from token ids or supplied inputs, `body` runs on every
    row, and `head` only on those whose logits are wanted.
    """

    inputs: Mapping[str, Rows]
    outputs: Mapping[str, Rows]
    body: Ops
    embed: Ops = field(default=(), kw_only=True)
    head: Ops = field(default=(), kw_only=True)
    prime: Ops = field(default=(), kw_only=True)
    frames: Mapping[str, Rows] = field(default_factory=dict, kw_only=True)

    @property
    def ops(self) -> Ops:
        return self.prime + self.step

    @property
    def step(self) -> Ops:
        return self.embed + self.body + self.head

    @property
    def products(self) -> list[Linear]:
        """Every matrix product, with each expert as one."""
        experts = (p for op in self.ops if isinstance(op, Experts) for p in op.products)
        return [*(op for op in self.ops if isinstance(op, Linear)), *experts]

    @property
    def recurrent(self) -> list[Recurrent]:
        return [op for op in self.ops if isinstance(op, Recurrent)]

    @property
    def caches(self) -> list[Cache]:
        return list(dict.fromkeys(op.cache for op in self.ops if isinstance(op, AppendKV)))

    @cached_property
    def groups(self) -> dict[Cache | Recurrent, CacheGroup]:
        """Where each layer keeps its state."""
        readers: dict[Cache, list[Attend]] = {cache: [] for cache in self.caches}
        for op in self.ops:
            if isinstance(op, Attend):
                readers[op.cache].append(op)

        def group_of(cache: Cache) -> CacheGroup:
            if cache.length:
                return CacheGroup("cross", length=cache.length)
            sinks = max((op.sinks for op in readers[cache]), default=0)
            return CacheGroup.seen_through((op.window for op in readers[cache]), sinks)

        groups: dict[Cache | Recurrent, CacheGroup] = {cache: group_of(cache) for cache in readers}
        return groups | dict.fromkeys(self.recurrent, RECURRENT)

    def with_layers(self, change: Callable[[Op], Op]) -> "Plan":
        """The same plan, with each operation changed but those of the embedding."""
        prime, body, head = (tuple(map(change, ops)) for ops in (self.prime, self.body, self.head))
        return replace(self, prime=prime, body=body, head=head)

    def members(self, group: CacheGroup) -> list[Cache | Recurrent]:
        return [member for member, own in self.groups.items() if own == group]

    @property
    def adapters(self) -> list[Adapters]:
        adapted = (op for op in self.ops if isinstance(op, LowRank | Linear))
        return list(dict.fromkeys(op.adapters for op in adapted if op.adapters))

    @cached_property
    def adapter_count(self) -> int:
        """The highest that a segment may name. 0 if no operation looks at that."""
        return min((len(each.factors) for each in self.adapters), default=0)

    @property
    def vocabulary(self) -> int:
        """0 for a plan that draws no token."""
        return max((op.logits.width for op in self.ops if isinstance(op, Sample)), default=0)
