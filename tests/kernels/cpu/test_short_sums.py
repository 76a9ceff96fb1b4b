"""AVX2's integer products, which sum whole blocks in 16 bits, against NumPy's in float64."""

import numpy as np
import pytest

from greenroom.kernels.cpu.target import CpuTarget
from greenroom.kernels.plan import Constant, Linear, Plan, Rows
from greenroom.kernels.weights.blocks import BLOCK, Blocks, Quantized
from greenroom.kernels.weights.quantize import quantized
from support import kernel_runs as runs
from support.kernel_runs import Case, Span

pytestmark = pytest.mark.parametrize("library", ["avx2"], indirect=True)

HADAMARD = np.array([[(-1) ** (i & j).bit_count() for i in range(BLOCK)] for j in range(BLOCK)])


def multiply(library, x, weight, rows_in_step=None, threads=2):
    op = Linear(Rows.new(x.shape[1]), (weight,), Rows.new(weight.shape[1]))
    size = rows_in_step or len(x)
    steps = [[Span(0, first, min(first + size, len(x)))] for first in range(0, len(x), size)]
    case = Case("", Plan({"x": op.x}, {"out": op.out}, (op,)), [{"x": x.astype("f4")}], steps)
    return runs.run(CpuTarget(library, threads=threads, exact=False), case)


def in_bytes(matrix):
    return quantized(Constant(None, matrix.astype(np.float32)), 8)


def relative_error(actual, wanted):
    return np.linalg.norm(actual - wanted) / np.linalg.norm(wanted)


@pytest.mark.parametrize(("depth", "columns"), [(1, 1), (67, 45), (576, 70), (6200, 33)])
def test_bytes_are_near_and_the_same_in_steps_of_any_size(library, depth, columns):
    random = np.random.default_rng(depth)
    x, matrix = random.standard_normal((29, depth)), random.standard_normal((depth, columns))
    together = multiply(library, x, in_bytes(matrix))
    assert relative_error(together, x @ matrix) < 0.012
    for rows in (1, 2, 3, 5, 10):
        assert multiply(library, x, in_bytes(matrix), rows, 3).tobytes() == together.tobytes()


def test_an_outlier_costs_its_block_less_than_plain_rounding_would(library):
    random = np.random.default_rng(0)
    x, matrix = random.standard_normal((50, BLOCK)), random.standard_normal((BLOCK, 64))
    x[:, 5], matrix[5] = 50, 0
    step = 50 / 127
    plain = relative_error((np.rint(x / step) * step) @ matrix, x @ matrix)
    assert relative_error(multiply(library, x, in_bytes(matrix)), x @ matrix) < 0.8 * plain


def test_no_sum_of_bytes_overflows_or_saturates(library):
    """Each row meets a column that is parallel to it. Once rotated, some are flat, some peaked."""
    random = np.random.default_rng(0)
    kept = random.random((600, BLOCK)) < np.linspace(0.02, 1.5, 600)[:, None]
    signs = random.choice([-1, 1], kept.shape, p=[0.2, 0.8])
    x = (kept * signs * random.uniform(0.98, 1, kept.shape)) @ HADAMARD
    lengths = np.linalg.norm(x, axis=1)
    errors = np.abs(multiply(library, x, in_bytes(x.T)) - x @ x.T)
    assert (errors <= 0.025 * np.outer(lengths, lengths)).all()


@pytest.mark.parametrize("rows_in_step", [1, 30])
def test_no_sum_of_nibbles_overflows(library, rows_in_step):
    """Every weight is 15 or -15, and every row's numbers are alike."""
    codes = np.zeros((2, 3, BLOCK // 2), np.uint8)
    zeros = np.full((2, 3), 15, np.uint8)
    codes[0], zeros[0] = 0xFF, 0
    weight = Quantized(None, 4, 2, 96, lambda: Blocks(codes, np.ones((2, 3), "f2"), zeros))
    x = np.linspace(-3, 3, 30)[:, None] * np.ones(96)
    wanted = x.sum(1, keepdims=True) * [15, -15]
    np.testing.assert_allclose(multiply(library, x, weight, rows_in_step), wanted, rtol=0.01)


@pytest.mark.parametrize("bits", [8, 4])
def test_nan_and_infinity_reach_their_own_rows_alone(library, bits):
    random = np.random.default_rng(0)
    x, matrix = random.standard_normal((4, 100)), random.standard_normal((100, 40), np.float32)
    x[0, 3], x[1, 99], x[2] = np.nan, -np.inf, 0
    actual = multiply(library, x, quantized(Constant(None, matrix), bits))
    assert not np.isfinite(actual[:2]).any()
    assert not actual[2].any()
    assert relative_error(actual[3], x[3] @ matrix) < 2.0 ** (2 - bits)


def test_bytes_that_came_quantised_keep_their_codes(library):
    codes = np.random.default_rng(0).integers(0, 256, (40, 1, BLOCK), np.uint8)
    blocks = Blocks(codes, np.ones((40, 1), "f2"), np.full((40, 1), 128, np.uint8))
    actual = multiply(library, np.eye(BLOCK), Quantized(None, 8, 40, BLOCK, lambda: blocks))
    np.testing.assert_allclose(actual, codes[:, 0].T - 128.0, atol=1e-3)
