"""One ragged step: the next rows of several sequences, and the records that tell the kernels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from greenroom.kernels.arrays import Array
from greenroom.kernels.draw import Want
from greenroom.kernels.plan import CacheGroup, Plan
from greenroom.kernels.rounding import round_up

FED_BACK = -1  # in place of a token that the step before is still drawing
NO_BLOCK = -1  # state that is zeros, or is not to be kept
PADDING = -1  # the position of a row, or the row of a want, that only fills a bucket


@dataclass(slots=True)
class Segment:
    """Consecutive positions of one sequence, as adjacent rows of a step.

    A sequence has a lane while it runs. The target keeps each lane's page tables and tokens, so a
    segment brings only what they lack.
    """

    lane: int
    start: int
    count: int
    tokens: Sequence[int] | None = None
    inputs: Mapping[str, Array] = field(default_factory=dict)  # [count, width], by the plan's names
    is_supplied: bool = False  # its inputs stand in for what the plan would embed
    keys: Sequence[tuple[int, int]] | None = None  # the first and last that each row sees; causal
    # Blocks of recurrent state, by how many tokens each has seen: `start` is read, later ones made.
    states: Mapping[int, int] = field(default_factory=dict)
    wants: Sequence[Want] = ()  # of its last rows
    # For each table that has grown: where its new pages start, and which they are.
    new_pages: Mapping[CacheGroup, tuple[int, Sequence[int]]] = field(default_factory=dict)
    prefix: Sequence[int] = ()  # the tokens before `start`, if no step of this lane has fed them
    adapter: int = 0  # counted from 1


class Extent(NamedTuple):
    rows: int
    segments: int = 1
    wanted: int = 0
    longest: int = 1  # rows in one segment


def _struct(**fields: type) -> np.dtype[np.void]:
    return np.dtype(list(fields.items()), align=True)


_INT, _FLOAT = np.int32, np.float32
_ROW = _struct(position=_INT, token=_INT, segment=_INT, first_key=_INT, last_key=_INT, state=_INT)
_SEGMENT = _struct(
    first_row=_INT, count=_INT, lane=_INT, state=_INT, is_supplied=_INT, adapter=_INT
)
_WANT = _struct(
    row=_INT,
    temperature=_FLOAT,
    key=np.uint64,
    top_k=_INT,
    top_p=_FLOAT,
    min_p=_FLOAT,
    repetition=_FLOAT,
    presence=_FLOAT,
    frequency=_FLOAT,
    answer_start=_INT,
    **dict.fromkeys(("has_bias", "has_mask", "rivals_from"), _INT),
    **dict.fromkeys(("alternatives", "scored", "scores_adjusted"), _INT),
)
HEADER_WORDS = 32


def in_whole_lines(words: int) -> int:
    """Inputs start on 64-byte lines, which wide loads need."""
    return round_up(words, 16)


def record_dtype(plan: Plan) -> np.dtype[np.void]:
    """Record n holds row n, segment n and want n, so one copy of the first few uploads a step."""
    inputs = sum(in_whole_lines(rows.width) for rows in plan.inputs.values())
    return np.dtype(
        {
            "names": ["row", "segment", "want", "inputs"],
            "formats": [_ROW, _SEGMENT, _WANT, (_FLOAT, (inputs,))],
            "offsets": [0, 24, 48, 4 * HEADER_WORDS],  # as C lays them out
        }
    )


def fill(records: Array, segments: Sequence[Segment]) -> Extent:
    """All of the records but their inputs."""
    rows: list[tuple[int, ...]] = []
    spans, wants = [], []
    for number, segment in enumerate(segments):
        start, count, states = segment.start, segment.count, segment.states
        state = states.get(start, NO_BLOCK)
        spans.append((len(rows), count, segment.lane, state, segment.is_supplied, segment.adapter))
        positions = range(start, start + count)
        tokens, keys = segment.tokens or [0] * count, segment.keys or [(0, p) for p in positions]
        rows += [
            (position, token, number, first, last, states.get(position + 1, NO_BLOCK))
            for position, token, (first, last) in zip(positions, tokens, keys, strict=True)
        ]
        for row, want in enumerate(segment.wants, len(rows) - len(segment.wants)):
            draw, penalties, bias, allowed, *others = want
            wants.append((row, *draw, *penalties, bias is not None, allowed is not None, *others))
    for name, values in (("row", rows), ("segment", spans), ("want", wants)):
        records[name][: len(values)] = values
    return extent_of(segments)


def extent_of(segments: Sequence[Segment]) -> Extent:
    counts = [segment.count for segment in segments]
    return Extent(sum(counts), len(counts), sum(len(each.wants) for each in segments), max(counts))
