"""Runs a kernel's case on any target, and checks it against the reference."""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from greenroom.kernels import plan as ops
from greenroom.kernels.executor import PADDING, Capacity
from greenroom.kernels.plan import PAGE_TOKENS, Plan
from greenroom.kernels.reference import ReferenceTarget

EXACT = 2e-5  # tolerances, as shares of the largest expected value
SIXTEEN_BIT = 2e-2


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
    tables = _scattered_pages(case.lengths)
    rows = max(sum(span.end - span.start for span in step) for step in steps)
    pages, slots = sum(map(len, tables)), len(tables)
    capacity = Capacity(max(rows, 64) if captured else rows, 0, pages, 1024, slots)
    executor = target.load(case.plan, capacity)
    if prepare:
        prepare(executor)
    out, results = case.plan.outputs["out"], {}
    for step in steps:
        places = _fill(executor, case, step, tables)
        _launch(executor, case.plan.ops, len(places), captured)
        results |= zip(places, executor.read(out, 0, len(places)).copy(), strict=True)
    return np.array([results[place] for place in sorted(results)])


@cache
def expected(case):
    return run(ReferenceTarget(), case)


def check(target, case, tolerance=EXACT, **options):
    """`tolerance` loosens only the cases that 16-bit arithmetic touches."""
    wanted = expected(case)
    is_token = isinstance(case.plan.ops[-1], ops.Sample)
    share = 0 if is_token else tolerance if case.rounds else EXACT
    actual = run(target, case, **options)
    np.testing.assert_allclose(actual, wanted, rtol=0, atol=share * np.nanmax(np.abs(wanted)))


def _launch(executor, operations, rows, captured):
    if not captured:
        executor.upload(rows)
        executor.run(operations, rows)
        return
    bucket = max(rows, executor.bucket(rows))
    replay = executor.capture(operations, bucket)
    executor.records["position"][rows:bucket] = PADDING
    executor.upload(bucket)
    replay()


def _scattered_pages(lengths):
    counts = [-(-length // PAGE_TOKENS) for length in lengths]
    return np.split(np.random.default_rng(0).permutation(sum(counts)), np.cumsum(counts)[:-1])


def _fill(executor, case, step, tables):
    """Write the step's records, and return each row's sequence and position."""
    records, places = executor.records, []
    for sequence, start, end in step:
        first, positions = len(places), np.arange(start, end)
        rows = slice(first, first + len(positions))
        records["position"][rows], records["owner"][rows] = positions, first
        records["key"][rows] = (positions + 1 + sequence).astype(np.uint64) * 0x9E3779B97F4A7C15
        records["temperature"][rows] = positions % 3 * 0.7
        records["slot"][rows] = len(tables) - 1 - sequence
        records["pages"][rows] = -1
        table = _without_freed_pages(case.plan, tables[sequence], start)
        records["pages"][first, : len(table)] = table
        for name, values in case.sequences[sequence].items():
            executor.inputs[name][rows] = values[start:end]
        places += [(sequence, position) for position in range(start, end)]
    return places


def _without_freed_pages(plan, table, position):
    """The table once the pages that `position` cannot see have been given away."""
    attend = plan.ops[-1]
    if not isinstance(attend, ops.Attend) or not attend.window:
        return table
    starts = np.arange(len(table)) * PAGE_TOKENS
    is_seen = (starts < attend.sinks) | (starts + PAGE_TOKENS > position - attend.window + 1)
    return np.where(is_seen, table, -1)
