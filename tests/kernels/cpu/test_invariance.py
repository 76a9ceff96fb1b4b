"""A row's bits depend on neither its neighbours, the chunking, the threads nor capture."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from greenroom.kernels.cpu.target import CpuTarget
from support import kernel_cases as cases
from support import kernel_runs as runs
from support.kernel_cases import BF16, F16, F32
from support.kernel_runs import Span

LINEAR = [
    cases.linear(40, 67, [45, 3], F32, "norm", "bias", "residual"),
    cases.linear(40, 130, [300, 300], BF16, "norm", "gated"),
    cases.linear(40, 33, [70], F16),
    cases.linear(40, 130, [70, 70], "int8", "layer norm", "gated"),
    cases.linear(40, 67, [45], "int4", "bias", "gelu"),
    cases.linear(40, 70, [1000], "int8"),
    cases.linear(40, 3100, [33], BF16, "norm"),  # in slices, and staged in parts
    cases.linear(40, 1100, [33], "int4", "layer norm"),
]
CASES = [
    *LINEAR,
    *cases.LOW_RANK[1:],
    cases.NARROW_LOW_RANK[0],
    cases.normalize(40, 21, 3),
    cases.elementwise("silu", 40, 37),
    cases.attention(2, 3, 24, length=300, pairs=12, features=["norms"]),
    cases.attention(1, 13, 8, length=270),
    cases.convolve(1100, 4, "bias", "silu", length=40),
    cases.delta_rule(2, 4, 20, 36, *cases.FUSED_DELTA_RULE, length=40),
    cases.experts(40, 5, 2, 67, 141, BF16, "silu"),
    cases.experts(40, 3, 2, 33, 70, "int4"),
    cases.experts(40, 3, 2, 33, 70, cases.ROUNDED),
    cases.attention(1, 2, 16, length=400, window=40, sinks=3),
]


def random_schedule(case, random):
    done, steps = dict.fromkeys(range(len(case.lengths)), 0), []
    while waiting := [s for s, position in done.items() if position < case.lengths[s]]:
        steps.append([])
        for s in random.permutation(waiting)[: random.integers(1, 4)].tolist():
            end = min(case.lengths[s], done[s] + int(random.choice([1, 1, 2, 7, 13, 33, 90])))
            steps[-1].append(Span(s, done[s], end))
            done[s] = end
    return steps


@pytest.mark.parametrize("exact", [True, False], ids=["f32", "auto"])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_any_schedule_gives_the_bits_of_a_row_alone(library, case, exact):
    alone = runs.run(CpuTarget(library, threads=1, exact=exact), case, runs.row_by_row(case))
    assert np.isfinite(alone).all()
    for threads in (1, 2, 5):
        target = CpuTarget(library, threads=threads, exact=exact)
        steps = random_schedule(case, np.random.default_rng(threads))
        assert runs.run(target, case, steps, captured=threads == 2).tobytes() == alone.tobytes()


def test_kv_in_8_bits_gives_the_bits_of_a_row_alone(library):
    case = cases.attention(2, 3, 40, length=300, pairs=9, window=270)
    target = CpuTarget(library, threads=3, exact=True, byte_kv=True)
    schedules = runs.row_by_row(case), random_schedule(case, np.random.default_rng(0))
    alone, together = (runs.run(target, case, steps).tobytes() for steps in schedules)
    assert alone == together


def test_callers_on_several_threads_can_share_a_target(library):
    target, case = CpuTarget(library, threads=3, exact=True), cases.attention(3, 2, 16)
    alone = runs.run(target, case).tobytes()
    with ThreadPoolExecutor(4) as callers:
        assert set(callers.map(lambda _: runs.run(target, case).tobytes(), range(12))) == {alone}


@pytest.mark.parametrize("case", [*LINEAR[1:3], cases.attention(1, 2, 9, length=270)], ids=str)
def test_products_in_words_give_the_bits_of_a_row_alone(library, case):
    target = CpuTarget(library, threads=2, exact=False, in_words=True)
    alone = runs.run(target, case, runs.row_by_row(case))  # some of them in streams
    assert runs.run(target, case).tobytes() == alone.tobytes()


@pytest.mark.parametrize("case", LINEAR, ids=str)
def test_reading_weights_in_streams_changes_no_bit(library, case):
    target = CpuTarget(library, threads=2, exact=False)
    for rows in range(1, library.few_rows + 1):
        step = [Span(0, 0, rows)]  # its second run is the trial of streams
        in_streams = runs.run(target, case, [step, step])
        assert in_streams.tobytes() == runs.run(target, case, [step]).tobytes()
