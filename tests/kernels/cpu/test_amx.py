"""AMX's products, whose integers are rotated and have no blocks, against NumPy's in float64."""

import ml_dtypes
import numpy as np
import pytest

from greenroom.kernels.cpu.target import CpuTarget
from greenroom.kernels.plan import Constant, Linear, Plan, Rows
from greenroom.kernels.weights.quantize import quantized, rescaled
from support import kernel_runs as runs
from support.kernel_runs import Case, Span

pytestmark = pytest.mark.parametrize("library", ["amx"], indirect=True)

ERRORS = {16: 0.003, 8: 0.014, 4: 0.08}  # by bits, for normal numbers


def multiply(library, x, matrix, bits, rows_in_step=None, threads=2):
    weight = Constant(None, matrix.astype(ml_dtypes.bfloat16 if bits == 16 else np.float32))
    weight = weight if bits == 16 else quantized(weight, bits)
    op = rescaled(Linear(Rows.new(x.shape[1]), (weight,), Rows.new(matrix.shape[1])))
    size = rows_in_step or len(x)
    steps = [[Span(0, first, min(first + size, len(x)))] for first in range(0, len(x), size)]
    case = Case("", Plan({"x": op.x}, {"out": op.out}, (op,)), [{"x": x.astype("f4")}], steps)
    return runs.run(CpuTarget(library, threads=threads, exact=False), case)


def relative_error(actual, wanted):
    return np.linalg.norm(actual - wanted) / np.linalg.norm(wanted)


# Depths of 2, 9, 15 and 35 blocks, the last in slices; several groups of panels; two bands.
@pytest.mark.parametrize("shape", [(40, 67, 1100), (300, 576, 45), (33, 960, 33), (70, 2200, 70)])
@pytest.mark.parametrize("bits", ERRORS)
def test_products_are_near_and_the_same_in_steps_of_any_size(library, bits, shape):
    rows, depth, columns = shape
    random = np.random.default_rng(depth)
    x, matrix = random.standard_normal((rows, depth)), random.standard_normal((depth, columns))
    together = multiply(library, x, matrix, bits, threads=1)
    assert relative_error(together, x @ matrix) < ERRORS[bits]
    for size in (1, 2, 7, 17):
        assert multiply(library, x[:24], matrix, bits, size, 3).tobytes() == together[:24].tobytes()


@pytest.mark.parametrize("unevenness", ["an outlier", "a mean"])
def test_an_uneven_row_is_rounded_as_well_as_any(library, unevenness):
    random = np.random.default_rng(0)
    x, matrix = random.standard_normal((20, 1536)), random.standard_normal((1536, 64))
    x[:, 5 if unevenness == "an outlier" else slice(None)] += 40
    assert relative_error(multiply(library, x, matrix, 8), x @ matrix) < ERRORS[8]


@pytest.mark.parametrize("bits", ERRORS)
def test_nan_and_infinity_reach_their_own_rows_and_columns_alone(library, bits):
    random = np.random.default_rng(0)
    x, matrix = random.standard_normal((9, 100)), random.standard_normal((100, 40))
    x[0, 3], x[1, 99], x[2], matrix[:, 1] = np.nan, -np.inf, 0, 0
    actual = multiply(library, x, matrix, bits)
    assert not np.isfinite(actual[:2]).any()
    assert not actual[2].any()
    assert relative_error(actual[3:], x[3:] @ matrix) < 1.5 * ERRORS[bits]
    if bits > 4:  # balancing looks at all the columns together
        matrix[7, 30] = np.nan
        is_spoiled = np.isnan(multiply(library, x[3:], matrix, bits))
        assert (is_spoiled == (np.arange(40) == 30)).all()
