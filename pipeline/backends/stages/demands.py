"""What a run of a decoder's layers asks of a device, and the cuts that suit given devices.

These are estimates from the plan alone, so they need neither the weights nor the devices.
"""

import math
from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from greenroom.kernels.plan import Cache, Experts, Plan
from greenroom.kernels.plan.cuts import Border, borders, cut
from greenroom.kernels.storage import Capacity, buffer_bytes, table_bytes, weight_bytes
from greenroom.pipeline.backends.seams import Limits
from greenroom.pipeline.backends.sizing import DEFAULT_CHUNK, GIB, STATES_EACH

AMPLE_TOKENS = 8192  # a model that leaves less room for KV is better off on more devices
_BUSY_ROWS = 8  # in a step, each of which chooses other experts
# A GPU's longer chunk and its kernels' scratch, in dry runs of models of 8 to 35 billion weights.
_SCRATCH_BYTES = int(0.85 * GIB)


class Room(NamedTuple):
    """The memory that a device has for a stage."""

    nbytes: int
    is_gpu: bool = True  # or else the embedding's tables stay in their file

    @property
    def less_scratch(self) -> int:
        """A small room gets a short chunk."""
        return self.nbytes - min(_SCRATCH_BYTES, self.nbytes // 10) * self.is_gpu


class Demand(NamedTuple):
    """In bytes."""

    weights: int
    tables: int
    token: int  # of KV, in layers that see everything
    sequence: int  # of windows and recurrent state
    read: int  # of weights, by a step under load


class Demands:
    def __init__(self, plan: Plan, context: int, kv_bytes: float, chunk: int | None) -> None:
        """`kv_bytes` is the size of one number."""
        self.borders, self.context = borders(plan), context
        parts = (_demand(cut(plan, *pair), context, kv_bytes) for pair in pairwise(self.borders))
        self._before = dict(zip(self.borders, np.cumsum([(0,) * 5, *parts], axis=0), strict=True))
        limits = Limits(context, chunk or DEFAULT_CHUNK)
        self._buffers = buffer_bytes(plan, Capacity(limits.rows, limits.wanted))

    @property
    def most_stages(self) -> int:
        return len(self.borders) - 1

    @property
    def whole(self) -> Demand:
        return self.between(self.borders[0], self.borders[-1])

    def between(self, start: Border, end: Border) -> Demand:
        return Demand(*(self._before[end] - self._before[start]).tolist())

    def nbytes(self, demand: Demand, tokens: int = AMPLE_TOKENS, *, on_gpu: bool = True) -> int:
        """With the KV of one sequence of so many tokens."""
        kv = demand.sequence + demand.token * min(tokens, self.context)
        return demand.weights + demand.tables * on_gpu + self._buffers + kv

    def tokens_left(self, demand: Demand, room: Room) -> float:
        """Of KV, in a stage's room."""
        left = room.less_scratch - self.nbytes(demand, 0, on_gpu=room.is_gpu)
        return 0 if left < 0 else left // demand.token if demand.token else math.inf

    def split(self, rooms: Sequence[Room], *, amply: bool) -> list[Border] | None:
        """The borders of a stage for each room, or None if none fit.

        `amply` leaves room for KV and scratch. Without it, only loading will tell if they fit.

        The slowest stage sets the pace, and the fullest one the size of the KV pool. So the cuts
        make the largest share of the work, or of a room, exceed an even one as little as can be.
        """
        whole, last, tokens = self.whole, self.most_stages, AMPLE_TOKENS * amply
        sizes = [room.less_scratch if amply else room.nbytes for room in rooms]
        even_fill = self.nbytes(whole, tokens, on_gpu=rooms[0].is_gpu) / sum(sizes)

        @cache
        def fitting(start: int, size: int, is_gpu: bool) -> list[float]:
            """The strain of each longer and longer stage that fits."""
            strains = []
            for end in self.borders[start + 1 :]:
                demand = self.between(self.borders[start], end)
                if (fill := self.nbytes(demand, tokens, on_gpu=is_gpu) / size) > 1:
                    break
                strains.append(max(demand.read * len(rooms) / max(whole.read, 1), fill / even_fill))
            return strains

        @cache
        def best(stage: int, start: int) -> tuple[float, float, tuple[int, ...]]:
            """The worst strain from this stage on, the sum of their squares, and the ends."""
            if stage == len(rooms):
                return (0 if start == last else math.inf), 0, ()
            ways = []
            for end, own in enumerate(fitting(start, sizes[stage], rooms[stage].is_gpu), start + 1):
                worst, squares, ends = best(stage + 1, end)
                ways.append((max(own, worst), squares + own**2, (end, *ends)))
            return min(ways, default=(math.inf, 0, ()))

        if even_fill > 1 and all(room.is_gpu == rooms[0].is_gpu for room in rooms):
            return None
        worst, _, ends = best(0, 0)
        return [self.borders[place] for place in (0, *ends)] if worst < math.inf else None

    def split_somehow(self, rooms: Sequence[Room]) -> list[Border] | None:
        return self.split(rooms, amply=True) or self.split(rooms, amply=False)


def _demand(plan: Plan, context: int, kv_bytes: float) -> Demand:
    token = sequence = 0.0
    for member, group in plan.groups.items():
        if not isinstance(member, Cache):
            sequence += 4 * STATES_EACH * member.state_size
        elif seen := group.window or group.length:
            sequence += 2 * member.width * kv_bytes * min(seen, context)
        else:
            token += 2 * member.width * kv_bytes
    weights, mixtures = weight_bytes(plan), (op for op in plan.ops if isinstance(op, Experts))
    idle = (own for op in mixtures for own in op.weights[_BUSY_ROWS * op.choices.width :])
    unread = sum(weight.nbytes for own in idle for weight in own)
    return Demand(weights, table_bytes(plan), round(token), round(sequence), weights - unread)
