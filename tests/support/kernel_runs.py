"""Runs a kernel's case on any target, and checks it against the reference."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from greenroom.kernels.plan import RECURRENT, Plan, pages_for
from greenroom.kernels.reference.target import ReferenceExecutor, ReferenceTarget
from greenroom.kernels.step import Segment
from greenroom.kernels.storage import Capacity

EXACT = 2e-5  # tolerances, as shares of the largest expected value
SIXTEEN_BIT = 2e-2
LOGPROB = 1e-4  # this one is absolute, so tokens must be equal


class Span(NamedTuple):
    """Positions `start` to `end` of one sequence, as adjacent rows of a step."""

    sequence: int
    start: int
    end: int


@dataclass(frozen=True, eq=False)
class Case:
    name: str
    plan: Plan  # its one output is "out"
    sequences: list[dict[str, np.ndarray]]  # each input's rows, by position
    steps: list[list[Span]]
    rounds: bool = False  # whether 16-bit arithmetic or KV may change the result
    fields: Callable = lambda span: {}  # more of a span's Segment

    def __str__(self):
        return self.name

    @property
    def lengths(self):
        return [len(next(iter(inputs.values()))) for inputs in self.sequences]


def run(target, case, steps=None, *, captured=False, prepare=None):
    """Every sequence's output rows, one sequence after another.

    `steps` replaces the case's own. `prepare` is given the executor before the first step.
    """
    steps = steps or case.steps
    plan, lanes = case.plan, len(case.lengths)
    rows = max(64 if captured else 1, *(sum(s.end - s.start for s in step) for step in steps))
    blocks = dict.fromkeys(plan.groups.values(), sum(map(pages_for, case.lengths)))
    executor = target.load(plan, Capacity(rows, rows, lanes, 2048, blocks | {RECURRENT: 3 * lanes}))
    if prepare:
        prepare(executor)
    lanes, results = _Lanes(case), {}
    for step in steps:
        segments = list(map(lanes.segment, step))
        extent = executor.begin(segments)
        if captured and (bucket := executor.bucket(extent)):
            executor.capture(plan.ops, bucket)(extent)
        else:
            executor.run(plan.ops, extent)
        places = [
            (span.sequence, position)
            for span, segment in zip(step, segments, strict=True)
            for position in range(
                span.end - len(segment.wants) if plan.head else span.start, span.end
            )
        ]
        results |= zip(places, executor.read(plan.outputs["out"], len(places)).copy(), strict=True)
    return np.array([results[place] for place in sorted(results)])


@cache
def expected(case):
    return run(ReferenceTarget(), case)


def row_by_row(case):
    return [[Span(s, p, p + 1)] for s, length in enumerate(case.lengths) for p in range(length)]


def check(target, case, tolerance=EXACT, **options):
    judge(case, run(target, case, **options), tolerance)


def check_byte_kv(target, case):
    judge_byte_kv(case, run(target, case))


def judge(case, actual, tolerance):
    """`tolerance` loosens only the cases that 16-bit arithmetic touches."""
    wanted = expected(case)
    share = tolerance if case.rounds else EXACT
    slack = LOGPROB if case.plan.vocabulary else share * np.nanmax(np.abs(wanted))
    np.testing.assert_allclose(actual, wanted, rtol=0, atol=slack)


def judge_byte_kv(case, actual):
    """Near the exact result, and far nearer that of a reference which rounds its KV likewise.

    A number that lies between two codes may fall either way, so a few results differ by more.
    """

    def load(plan, capacity):
        return ReferenceExecutor(plan, capacity, dict.fromkeys(plan.caches, np.dtype(np.int8)))

    exact, rounded = expected(case), run(SimpleNamespace(load=load), case)
    assert 1e-4 < np.linalg.norm(actual - exact) / np.linalg.norm(exact) < 0.03
    assert np.linalg.norm(actual - rounded) < 0.2 * np.linalg.norm(actual - exact)


class _Lanes:
    """Gives each sequence scattered blocks, and takes away the pages that it cannot see."""

    def __init__(self, case):
        counts = list(map(pages_for, case.lengths))
        self.case, self.states = case, {}
        self.tables = np.split(np.random.default_rng(0).permutation(sum(counts)), np.cumsum(counts))

    def segment(self, span):
        (sequence, start, end), case = span, self.case
        lane, table = len(case.lengths) - 1 - sequence, self.tables[sequence]
        pages = {
            group: (0, [-1 if n in group.hidden_pages(start) else p for n, p in enumerate(table)])
            for group in set(case.plan.groups.values()) - {RECURRENT}
        }
        # The state is also kept halfway, and the next span of the same start would read it.
        states = {start: self.states[sequence, start]} if (sequence, start) in self.states else {}
        unused = [block for block in range(3 * lane, 3 * lane + 3) if block not in states.values()]
        states |= zip({end, (start + end + 1) // 2}, unused, strict=False)
        self.states |= {(sequence, length): block for length, block in states.items()}
        inputs = {name: values[start:end] for name, values in case.sequences[sequence].items()}
        fields = {"inputs": inputs, "states": states, "new_pages": pages} | case.fields(span)
        return Segment(lane, start, end - start, **fields)
