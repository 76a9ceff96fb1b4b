import ml_dtypes
import numpy as np
import pytest

from greenroom.kernels.blocks import BLOCK
from greenroom.kernels.plan import Constant
from greenroom.kernels.quantize import quantized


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
