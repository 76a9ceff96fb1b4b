import numpy as np
import pytest

from greenroom.kernels.cpu.fitting import fit
from greenroom.kernels.plan import WEIGHT_DTYPES
from greenroom.kernels.reference import fitting as reference
from greenroom.kernels.weights.quantize import RANGES


@pytest.mark.parametrize("bits", [8, 4])
def test_every_build_fits_the_codes_that_numpy_does(library, bits):
    random = np.random.default_rng(bits)
    gains, importance = random.uniform(0.2, 10, (2, 96)).astype(np.float32)
    numbers = random.standard_t(3, (75, 277)) * 10.0 ** random.integers(-8, 3, 277)
    numbers[:32, :6], numbers[:, 6] = 0, np.abs(numbers[:, 6])
    for dtype in WEIGHT_DTYPES:
        by_depth, by_column = (numbers.astype(dtype, order) for order in "CF")
        for matrix in (by_depth, by_column, by_depth[:, ::2]):
            settings = matrix, bits, RANGES[bits], gains, importance
            for ours, wanted in zip(fit(library, *settings), reference.fit(*settings), strict=True):
                np.testing.assert_array_equal(ours, wanted)
