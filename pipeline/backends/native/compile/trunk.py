"""A trunk: all that lowers, from some products of an encoder on. Its rows are frames."""

from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np
import onnx

from greenroom.kernels.arrays import Array
from greenroom.kernels.plan import (
    AppendKV,
    Attend,
    Cache,
    Constant,
    CumSum,
    Op,
    Ops,
    Plan,
    Rows,
    reads,
)
from greenroom.pipeline.backends.native.compile.compiler import compile
from greenroom.pipeline.backends.native.compile.folding import MOVES
from greenroom.pipeline.backends.native.compile.ranges import Ranges, ranges_behind
from greenroom.pipeline.backends.native.compile.rules.node import Borders, Input, Tape
from greenroom.pipeline.backends.native.compile.values import (
    ITEM_PROBES,
    Outside,
    PerToken,
    is_float,
)
from greenroom.pipeline.backends.native.compile.walk import Lowering
from greenroom.pipeline.backends.seams import DeclinedError
from greenroom.pipeline.package.graph import Graph, attributes
from greenroom.pipeline.package.spec import Tensors

ATTENTION = ("Attention", "MultiHeadAttention")
_COUNTING_AXES = (*MOVES, "Shape", "CumSum", "RotaryEmbedding", "MRotaryEmbedding", "Reduce")


@dataclass(frozen=True)
class Trunk:
    """With attention, its entries and exits are [items, frames, ...], or broadcast to that.

    Without, it works along their last axis, whatever the others are.
    """

    plan: Plan
    entries: Sequence[tuple[str, PerToken]]  # the first has the shape that the others follow
    exits: Mapping[str, PerToken]
    ranges: Sequence[Ranges | None]  # for each Attend. With None, a frame sees all of its item

    @property
    def inputs(self) -> list[str]:
        bounds = (name for ranges in self.ranges for name in ranges or ())
        return list(dict.fromkeys([*(name for name, _ in self.entries), *bounds]))

    def entering(self, feeds: Tensors, shape: tuple[int, ...]) -> dict[Rows, Array]:
        """Each entry as a matrix, with a row for each place in `shape`."""
        return {
            x.rows: np.broadcast_to(feeds[name], (*shape, *x.dims)).reshape(-1, x.rows.width)
            for name, x in self.entries
        }

    def room_for_exits(self, shape: tuple[int, ...]) -> dict[str, Array]:
        return {name: np.empty((*shape, *x.dims), x.dtype) for name, x in self.exits.items()}

    def entries_behind(self, exit: str) -> list[str]:
        needed = {self.exits[exit].rows.buffer}
        for op in reversed(self.plan.body):
            if op.out.buffer in needed:
                needed.update(rows.buffer for rows in reads(op))
        return [name for name, x in self.entries if x.rows.buffer in needed]

    def passes(self) -> list[tuple[Ranges | None, Ops]]:
        """The plan's operations, cut wherever the ranges change."""
        upcoming, current = iter(self.ranges), next(iter(self.ranges), None)

        def ranges_at(op: Op) -> Ranges | None:
            nonlocal current
            return (current := next(upcoming) if isinstance(op, Attend) else current)

        return [(ranges, tuple(ops)) for ranges, ops in groupby(self.plan.body, ranges_at)]


def grow_trunk(graph: Graph, seeds: Sequence[onnx.NodeProto], varying: Set[str]) -> Trunk:
    """From `seeds` on, the first of which must lower. `varying` is all that inputs decide."""
    grown = graph.derived_from(name for node in seeds for name in node.output)
    outside = {name: Outside(name) for name in varying - grown}

    lowering = Lowering(graph, outside, _new_tape(graph))
    lowered, obstacles = lowering.as_far_as_possible(graph.outputs)
    if obstacle := obstacles.get(seeds[0].output[0]):
        raise obstacle
    rows = {name for name, x in lowered.items() if isinstance(x, PerToken) and x.is_batched}
    if seeds[0].op_type not in ATTENTION:  # then nothing tells how many axes its rows have
        nodes = (node for node in graph.model.graph.node if _counts_axes(node, lowered))
        rows -= graph.derived_from(name for node in nodes for name in node.output if name in grown)
    exits = sorted(rows & graph.behind(graph.outputs, rows | outside.keys())[1])

    tape = _new_tape(graph)
    compiled = compile(graph, outside, exits, tape)
    if any(isinstance(op, CumSum) for op in compiled.ops):
        raise DeclinedError("a CumSum over frames would need state between steps")
    assert tape.borders
    used = {rows.buffer for op in compiled.ops for rows in reads(op)}
    entries = [(name, x) for (name, _), x in tape.borders.entries.items() if x.rows.buffer in used]
    masks = [tape.borders.masks[op.cache] for op in compiled.ops if isinstance(op, Attend)]
    ranges = {mask: ranges_behind(graph, mask) if mask else None for mask in set(masks)}
    plan = Plan(
        inputs={},
        outputs={name: x.rows for name, x in compiled.outputs.items()},
        body=_in_shared_pages(compiled.ops),
        frames={f"{name} {x.dims}": x.rows for name, x in entries},
    )
    return Trunk(plan, entries, compiled.outputs, [ranges[mask] for mask in masks])


def _counts_axes(node: onnx.NodeProto, values: Mapping[str, Input]) -> bool:
    """Whether what it does depends on how many axes its input has."""
    shapes = [x.shape for name in node.input if isinstance(x := values.get(name), Constant)]
    if any(len(shape) > 1 and shape[0] == 1 for shape in shapes):  # it may add some
        return True
    return node.op_type.startswith(_COUNTING_AXES) or attributes(node).get("axis", -1) != -1


def _new_tape(graph: Graph) -> Tape:
    floats = (port.dtype for port in graph.outputs.values() if is_float(port.dtype))
    return Tape(ITEM_PROBES, borders=Borders(next(floats, np.dtype(np.float32))))


def _in_shared_pages(ops: Iterable[Op]) -> Ops:
    """A layer's keys are dead once it has attended, so the next layer may write over them."""
    shared: dict[tuple[int, int], Cache] = {}

    def share(op: Op) -> Op:
        if not isinstance(op, AppendKV | Attend):
            return op
        sizes = op.cache.heads, op.cache.head_size
        return replace(op, cache=shared.setdefault(sizes, Cache(*sizes)))

    return tuple(map(share, ops))
