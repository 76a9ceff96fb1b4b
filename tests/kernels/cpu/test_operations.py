"""Every kernel on every instruction set, against the NumPy target."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from greenroom.kernels import plan as ops
from greenroom.kernels.cpu.target import CpuTarget
from greenroom.kernels.plan import Constant, Plan, Rows
from greenroom.kernels.step import Extent
from greenroom.kernels.storage import Capacity
from support import kernel_cases as cases
from support import kernel_runs as runs
from support.kernel_runs import Case, Span


@pytest.mark.parametrize("case", cases.CASES, ids=str)
def test_float32_matches_the_reference(library, case):
    runs.check(CpuTarget(library, threads=2, exact=True), case)


@pytest.mark.parametrize("case", [case for case in cases.CASES if case.rounds], ids=str)
def test_16_bit_arithmetic_stays_near_the_reference(library, case):
    target = CpuTarget(library, threads=2, exact=False)
    runs.check(target, case, runs.SIXTEEN_BIT, captured=True)


@pytest.mark.parametrize("case", cases.NARROW_LOW_RANK, ids=str)
def test_factors_in_float16_keep_small_numbers(library, case):
    runs.check(CpuTarget(library, threads=3, exact=True), case, 1e-3)


def test_products_in_words_stay_nearer_than_in_bfloat16(library):
    target = CpuTarget(library, threads=2, exact=False, in_words=True)
    linear = [case for case in cases.CASES if case.name.startswith("linear")]
    in_words = [case for case in linear if target.packer.format(case.plan.products[0]) == "int16"]
    assert bool(in_words) == library.has_fast_words
    for case in in_words:
        wanted = runs.expected(case)
        np.testing.assert_allclose(runs.run(target, case), wanted, atol=1e-3 * np.abs(wanted).max())


@pytest.mark.parametrize("case", cases.ATTENTION, ids=str)
def test_attention_in_words_stays_near_whatever_fresh_pages_hold(library, case):
    def poison(executor):
        for keys, values in executor.pools.values():
            keys.view(np.int16)[:] = values.view(np.int16)[:] = -1  # NaN as a float of any size

    target = CpuTarget(library, threads=2, exact=False, in_words=True)
    runs.check(target, case, runs.SIXTEEN_BIT if library.has_amx else 2e-3, prepare=poison)


def test_attention_in_words_does_not_overflow(library):
    """Equal numbers throughout make the longest keys, and the largest sums over a stretch."""
    x, q, cache = Rows.new(512), Rows.new(512), ops.Cache(1, 512)
    body = ops.AppendKV(x, x, x, cache, q), ops.Attend(q, cache, 1e-3, Rows.new(512))
    values = np.full((300, 512), -3, np.float32)
    values[256:] = 3  # these score highest with each other, unless a sum wraps
    case = Case(
        "", Plan({"x": x}, {"out": body[-1].out}, body), [{"x": values}], [[Span(0, 0, 300)]], True
    )
    runs.check(CpuTarget(library, threads=1, exact=False, in_words=True), case, 1e-3)


@pytest.mark.parametrize("case", cases.ATTENTION, ids=str)
def test_kv_in_8_bits(library, case):
    runs.check_byte_kv(CpuTarget(library, threads=2, exact=True, byte_kv=True), case)


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("case", cases.ATTENTION, ids=str)
def test_nan_in_fresh_pages_reaches_no_result(library, case, exact):
    def poison(executor):
        for keys, values in executor.pools.values():
            keys[:] = values[:] = np.nan

    target = CpuTarget(library, threads=1, exact=exact)
    assert runs.run(target, case, prepare=poison).tobytes() == runs.run(target, case).tobytes()


@pytest.mark.parametrize("case", cases.RECURRENT, ids=str)
def test_what_a_block_held_before_reaches_no_result(library, case):
    def poison(executor):
        for state in executor.states.values():
            state[:] = np.nan

    target = CpuTarget(library, threads=1, exact=True)
    assert runs.run(target, case, prepare=poison).tobytes() == runs.run(target, case).tobytes()


def test_steps_of_every_size_share_one_copy_of_a_table(library):
    case, loads = cases.gather(37, "int4"), []
    [op] = case.plan.body
    table = replace(op.table, load=lambda: loads.append(1) or op.table.load())
    plan = replace(case.plan, body=(replace(op, table=table),))
    executor = CpuTarget(library, threads=1, exact=True).load(plan, Capacity(4))
    for rows in range(1, 5):
        executor.capture(plan.body, Extent(rows))
    assert len(loads) == 1


def run_on(library, values, make_ops, *, exact=True, **options):
    """Each row of `values` is a sequence of one token."""
    x = Rows.new(values.shape[1])
    body = make_ops(x)
    sequences = [{"x": row[None]} for row in values]
    steps = [[Span(number, 0, 1) for number in range(len(values))]]
    case = Case("", Plan({"x": x}, {"out": body[-1].out}, body), sequences, steps)
    return runs.run(CpuTarget(library, threads=1, exact=exact, **options), case)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_every_16_bit_number_widens_exactly(library, dtype):
    table = np.arange(2**16, dtype=np.uint16).view(dtype).reshape(4, -1)

    def gather(index):
        return (ops.Gather(Constant(None, table), index, Rows.new(table.shape[1])),)

    widened = run_on(library, np.arange(4)[:, None], gather)
    np.testing.assert_array_equal(widened, table.astype(np.float32))


def test_16_bit_kv_rounds_to_nearest_even_and_saturates(library):
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (halves[:-1] + halves[1:]) / 2
    values = np.concatenate([halves, -ties, np.nextafter(ties, np.float32(np.inf)), [1e9, -1e9]])
    values = values.astype(np.float32).reshape(-1, 512)

    def attend_to_self(v):  # a sequence's first token gets its own value back
        zeros, rotated, cache = Rows.new(512), Rows.new(512), ops.Cache(1, 512)
        return (
            ops.Map("sub", (v, v), zeros),
            ops.AppendKV(zeros, zeros, v, cache, rotated),
            ops.Attend(rotated, cache, 1.0, Rows.new(512)),
        )

    stored = run_on(library, values, attend_to_self, exact=False)
    if library.has_amx:
        np.testing.assert_array_equal(stored, values.astype(ml_dtypes.bfloat16).astype(np.float32))
    else:
        np.testing.assert_array_equal(stored, values.clip(-65504, 65504).astype(np.float16))


def test_sigmoid_is_accurate_over_its_whole_range(library):
    x = np.concatenate([np.linspace(-80, 80, 4001), [-1e30, 1e30, -np.inf, np.inf, np.nan]])
    x = x.astype(np.float32)[None]
    actual = run_on(library, x, lambda rows: (ops.Map("sigmoid", (rows,), Rows.new(rows.width)),))
    with np.errstate(over="ignore"):
        np.testing.assert_allclose(actual, 1 / (1 + np.exp(-x.astype(float))), 5e-7, atol=1e-37)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_products_in_words_neither_overflow_nor_hide_a_nan(library, dtype):
    """Rows that are parallel to a column give the largest sums. One of them is a single number."""
    weight = np.random.default_rng(0).standard_normal((3001, 37)).astype(dtype)
    weight[:, 1], weight[1:, 2], weight[:, 3] = 1, 0, 0
    x = weight.T[:8].astype(np.float32) * np.float32([[1e9], [-1], *[[1e-6]] * 6])
    x[4, 7], x[5, 3000] = np.nan, np.inf

    def product(rows):
        return (ops.Linear(rows, (Constant(None, weight),), Rows.new(37)),)

    actual = run_on(library, x, product, exact=False, in_words=True)
    assert not np.isfinite(actual[4:6]).any()
    x, actual, weight = np.delete(x, [4, 5], 0), np.delete(actual, [4, 5], 0), weight.astype(float)
    lengths = np.outer(np.linalg.norm(x, axis=1), np.linalg.norm(weight, axis=0))
    assert (np.abs(actual - x @ weight) <= 2e-3 * lengths).all()
