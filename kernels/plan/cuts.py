"""Cutting a plan between layers, into plans that run one after another."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from greenroom.kernels.plan.attention import AppendKV, Attend, Cache
from greenroom.kernels.plan.operands import Buffer, Rows
from greenroom.kernels.plan.products import Experts, Linear
from greenroom.kernels.plan.recurrent import Recurrent
from greenroom.kernels.plan.sampling import Feed
from greenroom.kernels.plan.sections import Op, Plan, reads


class Border(NamedTuple):
    layers: int  # that lie before it
    ops: int  # of the body, likewise


def borders(plan: Plan) -> list[Border]:
    """The plan's start, each place where it can be cut, and its end.

    Between two layers that is where the fewest numbers would cross. KV never does, and so a plan
    whose layers all attend to an encoder's frames has no such place.
    """
    lives, crossing = _lives(plan), np.zeros(len(plan.body) + 1)
    for buffer, (made, last_read) in lives.items():
        crossing[made + 1 : last_read + 1] += buffer.width
    filled: dict[Cache, int] = {}
    for index, op in enumerate(plan.body + plan.head):
        if isinstance(op, AppendKV | Attend):
            crossing[filled.setdefault(op.cache, index) + 1 : index + 1] = np.inf

    found, mixers = [Border(0, 0)], _mixers(plan.body + plan.head)
    for layers, (before, after) in enumerate(pairwise(mixers), 1):
        if after.start < len(plan.body) and not plan.prime:
            # A tie goes to the later place, which leaves a layer its feed-forward part.
            place = min(range(after.start, before.stop - 1, -1), key=crossing.__getitem__)
            found += [Border(layers, place)] if crossing[place] < np.inf else []
    return [*found, Border(max(1, len(mixers)), len(plan.body))]


def cut(plan: Plan, start: Border, end: Border) -> Plan:
    """What is live at a cut is the outputs of the part before it and the inputs of the one after.

    Every part feeds itself the tokens and positions.
    """
    lives = _lives(plan)

    def ports(border: Border) -> dict[str, Rows]:
        live = (buffer for buffer, (made, read) in lives.items() if made < border.ops <= read)
        return {f"<crossing {n}>": Rows(b, 0, b.width) for n, b in enumerate(live)}

    part = replace(plan, body=plan.body[start.ops : end.ops])
    if start.ops:
        feeds = tuple(op for op in plan.embed if isinstance(op, Feed))
        part = replace(part, inputs=ports(start), embed=feeds)
    return replace(part, outputs=ports(end), head=()) if end.ops < len(plan.body) else part


def _lives(plan: Plan) -> dict[Buffer, tuple[int, int]]:
    """Where in the body each buffer is made and last read, counting all else as its ends."""
    made = dict.fromkeys((rows.buffer for rows in plan.inputs.values()), -1)
    made |= {op.out.buffer: -1 for op in plan.embed if not isinstance(op, Feed)}
    made |= {op.out.buffer: index for index, op in enumerate(plan.body)}
    read = {rows.buffer: index for index, op in enumerate(plan.body) for rows in reads(op)}
    at_the_end = (*(rows for op in plan.head for rows in reads(op)), *plan.outputs.values())
    read |= {rows.buffer: len(plan.body) for rows in at_the_end}
    return {buffer: (index, read[buffer]) for buffer, index in made.items() if buffer in read}


def _mixers(ops: Sequence[Op]) -> list[range]:
    """Each layer's run of operations that use its own state. One that feeds another joins it."""
    mixers: list[range] = []
    for index, goes_on in _uses_of_state(ops):
        mixers.append(range(mixers.pop().start if goes_on else index, index + 1))
    return mixers


def _uses_of_state(ops: Sequence[Op]) -> Iterator[tuple[int, bool]]:
    unprojected: set[Buffer] = set()  # results of state that no product has seen yet
    for index, op in enumerate(ops):
        goes_on = any(rows.buffer in unprojected for rows in reads(op))
        sees_itself = isinstance(op, AppendKV | Attend) and not op.cache.length
        if uses_state := sees_itself or isinstance(op, Recurrent):
            yield index, goes_on
        if uses_state or (goes_on and not isinstance(op, Linear | Experts)):
            unprojected.add(op.out.buffer)
