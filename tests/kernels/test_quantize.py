from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from greenroom.kernels.cpu.library import best_library
from greenroom.kernels.cpu.target import CpuTarget
from greenroom.kernels.plan import Constant, Linear, Norm, Plan, Rows
from greenroom.kernels.reference import formulas
from greenroom.kernels.weights import balance, quantize
from greenroom.kernels.weights.blocks import BLOCK
from greenroom.kernels.weights.quantize import balanced, quantized, rescaled
from greenroom.pipeline.backends.native.compile.weights.precision import at_precision
from support import kernel_cases as cases
from support import kernel_runs as runs


def restored(matrix, bits):
    return quantized(Constant(None, matrix), bits).matrix()


def symmetric_rounding(matrix, bits):
    """The usual scheme: each block's largest magnitude takes the most negative code."""
    blocks, half = matrix.reshape(-1, BLOCK, matrix.shape[1]), 2 ** (bits - 1)
    scales = np.take_along_axis(blocks, np.abs(blocks).argmax(1, keepdims=True), 1) / -half
    return (np.rint(blocks / scales).clip(-half, half - 1) * scales).reshape(matrix.shape)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("freedom", [3, 100], ids=["outliers", "normal"])
def test_the_error_is_less_than_that_of_symmetric_rounding(bits, freedom):
    matrix = np.random.default_rng(0).standard_t(freedom, (128, 2500)).astype(np.float32)
    ours, usual = (np.linalg.norm(f(matrix, bits) - matrix) for f in (restored, symmetric_rounding))
    assert ours < 0.95 * usual


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("shape", [(1, 1), (33, 7), (95, 3000)])
def test_every_number_stays_within_two_steps(bits, dtype, shape):
    random = np.random.default_rng(shape)
    sizes, shifts = 10.0 ** random.integers(-3, 4, shape[1]), random.integers(-3, 4, shape[1])
    matrix = ((random.uniform(-1, 1, shape) + shifts) * sizes).astype(dtype)
    error = np.abs(restored(matrix, bits) - matrix.astype(np.float32))
    assert (error <= 2 * (2 + np.abs(shifts)) * sizes / (2**bits - 1)).all()


@pytest.mark.parametrize("bits", [8, 4])
def test_zeros_stay_zeros(bits):
    matrix = np.random.default_rng(0).standard_normal((64, 8), np.float32)
    matrix[::3], matrix[:, 2], matrix[:, 5] = 0, 0, matrix[:, 5] * 1e-20
    assert not restored(matrix, bits)[matrix == 0].any()


def test_without_the_compiled_kernels_the_codes_are_the_same(monkeypatch):
    matrix = np.random.default_rng(0).standard_normal((70, 9), np.float32)
    compiled = restored(matrix, 4)
    monkeypatch.setattr(quantize, "best_library", lambda: None)
    np.testing.assert_array_equal(restored(matrix, 4), compiled)


def trained_product():
    """Inputs, a few of them large, and two matrices: the second has small weights for those."""
    random, sizes = np.random.default_rng(0), np.ones(200, np.float32)
    sizes[::40] = 12
    x, first, second = (random.standard_normal((n, 200), np.float32) for n in (50, 96, 64))
    return x * sizes, [first.T, (second / sizes).T]


def at_four_bits(matrices):
    return tuple(quantized(Constant(None, matrix), 4) for matrix in matrices)


@pytest.mark.parametrize("kind", ["none", "rms", "layer"])
def test_balancing_keeps_the_product_and_cuts_its_squared_error_by_a_third(kind):
    x, matrices = trained_product()
    gains, bias = np.linspace(0.5, 2, 200), np.linspace(-1, 1, 200)
    norm, inputs = None, x
    if kind != "none":
        is_layer = kind == "layer"
        norm = Norm(Constant(None, gains), 0, is_layer, Constant(None, bias) if is_layer else None)
        inputs = x - is_layer * x.mean(1, keepdims=True)
        inputs = (
            inputs / np.sqrt(np.square(inputs).mean(1, keepdims=True)) * gains + is_layer * bias
        )

    def error(op):
        weights = np.hstack([weight.matrix() for weight in op.weights])
        return np.square(formulas.normalize(x, op.norm) @ weights - inputs @ np.hstack(matrices))

    plain = Linear(Rows.new(200), at_four_bits(matrices), Rows.new(160), norm)
    assert error(rescaled(plain)).sum() < 2 / 3 * error(plain).sum()


def test_where_the_input_cannot_be_rescaled_its_large_numbers_still_get_the_better_fit():
    x, matrices = trained_product()
    plain = at_four_bits(matrices)
    ours, usual = (
        np.square(x @ (weights[0].matrix() - matrices[0])).sum()
        for weights in (balanced(plain, may_rescale=False), plain)
    )
    assert ours < 0.7 * usual


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dead", [slice(0), slice(3), slice(150), slice(None)])
def test_inputs_without_weights_upset_nothing(dead):
    x, [matrix, _] = trained_product()
    matrix[dead] = 0
    op = rescaled(Linear(Rows.new(200), at_four_bits([matrix]), Rows.new(96)))
    error = formulas.normalize(x, op.norm) @ op.weights[0].matrix() - x @ matrix
    assert np.linalg.norm(error) <= 0.1 * np.linalg.norm(x @ matrix)


def test_weights_are_looked_at_only_to_be_packed_and_alike_beside_any_others(tmp_path, monkeypatch):
    case = cases.linear(3, 200, [96], cases.F32, "norm")
    [op], [first, second] = case.plan.body, trained_product()[1]
    own = replace(op, weights=(Constant("own", first),))
    other = replace(op, weights=(Constant("other", second),), out=Rows.new(64))

    def run(*body):
        plan = at_precision(Plan(case.plan.inputs, case.plan.outputs, body), "int4")
        target = CpuTarget(best_library(), threads=2, exact=False, packed_folder=tmp_path)
        return runs.run(target, replace(case, plan=plan))

    alone = run(own)
    np.testing.assert_array_equal(run(other, own), alone)
    monkeypatch.setattr(balance, "_weight_sizes", lambda _: pytest.fail("it looked again"))
    np.testing.assert_array_equal(run(own), alone)
