"""A trunk: all that lowers, from some products of an encoder on. Its rows are frames."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np
import onnx

from greenroom.kernels.plan import AppendKV, Attend, Cache, Op, Ops, Plan, reads
from greenroom.pipeline.backends.native.compile.compiler import compile
from greenroom.pipeline.backends.native.compile.ranges import Ranges, ranges_behind
from greenroom.pipeline.backends.native.compile.rules.node import Borders, Tape
from greenroom.pipeline.backends.native.compile.values import (
    ITEM_PROBES,
    Outside,
    PerToken,
    is_float,
)
from greenroom.pipeline.backends.native.compile.walk import Lowering
from greenroom.pipeline.package.graph import Graph


@dataclass(frozen=True)
class Trunk:
    """Its entries and exits are [items, frames, ...], or can be broadcast to that."""

    plan: Plan
    entries: Sequence[tuple[str, PerToken]]  # the first has the shape that the others follow
    exits: Mapping[str, PerToken]
    ranges: Sequence[Ranges | None]  # for each Attend. With None, a frame sees all of its item

    @property
    def inputs(self) -> list[str]:
        bounds = (name for ranges in self.ranges for name in ranges or ())
        return list(dict.fromkeys([*(name for name, _ in self.entries), *bounds]))

    def passes(self) -> list[tuple[Ranges | None, Ops]]:
        """The plan's operations, cut wherever the ranges change."""
        upcoming, current = iter(self.ranges), next(iter(self.ranges), None)

        def ranges_at(op: Op) -> Ranges | None:
            nonlocal current
            return (current := next(upcoming) if isinstance(op, Attend) else current)

        return [(ranges, tuple(ops)) for ranges, ops in groupby(self.plan.body, ranges_at)]


def grow_trunk(
    graph: Graph, seeds: Sequence[onnx.NodeProto], needed: str, wanted: Collection[str]
) -> Trunk:
    """From `seeds` towards the tensors `wanted`. Unless it gets to `needed`, it is declined."""
    grown = graph.derived_from(name for node in seeds for name in node.output)
    outside = {name: Outside(name) for name in graph.derived_from(graph.inputs) - grown}

    lowered, obstacles = Lowering(graph, outside, _new_tape(graph)).as_far_as_possible(wanted)
    if needed in obstacles:
        raise obstacles[needed]
    rows = {name for name, x in lowered.items() if isinstance(x, PerToken) and x.is_batched}
    exits = sorted(rows & graph.behind(wanted, rows | outside.keys())[1])

    tape = _new_tape(graph)
    compiled = compile(graph, outside, exits, tape)
    compiled.refuse_running_sums()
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
