"""Choosing experts, running them and mixing their results."""

import numpy as np

from greenroom.kernels import plan as ops
from greenroom.kernels.plan import WEIGHT_DTYPES, Rows
from support.kernel_cases.maker import BF16, F32, QUANTIZED, Maker


def top_k(width, count):
    make = Maker(f"top-{count}-of-{width}", [19])

    def scores(shape):
        values = make.random.standard_normal(shape)
        values[1], values[2] = values[1].round(), 1  # ties
        values[3, : width - count] = np.nan
        return values

    return make.case(ops.TopK(make.rows(width, scores), Rows.new(2 * count)))


def softmax(width):
    make = Maker(f"softmax-{width}", [19])
    x = make.rows(width, lambda shape: 3 * make.random.standard_normal(shape) + 100)
    return make.case(ops.Softmax(x, Rows.new(width)))


def mix(count, width, *features, sums=1):
    """`features` are any of "constant" and "residual"."""
    make = Maker("-".join([f"mix-{sums}x{count}x{width}", *features]), [19])
    weights = (make.constant if "constant" in features else make.rows)(sums * count)
    residual = make.rows(sums * width) if "residual" in features else None
    out = Rows.new(sums * width)
    return make.case(ops.Mix(make.rows(count * width), weights, out, residual, sums))


def experts(rows, count, chosen, depth, width, dtype, activation=None, *features):
    """With an `activation` they are gated and share an input. Without, each choice has its own.

    `features` are any of "bias" and "clamps".
    """
    sizes = f"{rows}x{depth}x{width}-{chosen}-of-{count}"
    make = Maker("-".join([f"experts-{sizes}-{dtype}", activation or "down", *features]), [rows])
    gated = activation is not None

    def choices(shape):
        values = make.random.integers(0, count, shape).astype(float)
        values[1:4, 0] = [-1, count, np.nan][: rows - 1]
        return values

    weights = [[make.weight(depth, width, dtype) for _ in range(1 + gated)] for _ in range(count)]
    op = ops.Experts(
        make.rows(depth if gated else chosen * depth),
        make.rows(chosen, choices),
        tuple(map(tuple, weights)),
        Rows.new(chosen * width),
        gated,
        activation,
        make.constant(count, width * (1 + gated), dtype=BF16) if "bias" in features else None,
        ops.Swiglu(1.702, 1, 1.2) if "clamps" in features else None,
    )
    return make.case(op, rounds=dtype != F32)


MIXTURE = [
    *(top_k(*sizes) for sizes in [(1, 1), (4, 2), (37, 37), (256, 8)]),
    *(softmax(width) for width in (1, 2, 37, 256)),
    mix(1, 37, "residual"),
    mix(8, 300),
    mix(3, 101, "residual", sums=4),
    mix(1, 21, "constant", sums=3),
    mix(3, 1, "constant"),
    *(experts(29, 5, 2, 67, 41, dtype, "silu") for dtype in (*WEIGHT_DTYPES, *QUANTIZED)),
    *(experts(7, 9, 3, 33, 70, dtype) for dtype in (*WEIGHT_DTYPES, *QUANTIZED)),
    *(experts(n, 5, 2, 67, 41, "int8", "silu", "bias", "clamps") for n in (1, 29)),
    experts(7, 3, 2, 33, 17, F32, "gelu_tanh", "bias"),
    experts(7, 9, 3, 33, 71, BF16, None, "bias"),
    experts(1, 1, 1, 1, 1, F32),
    experts(40, 2, 2, 32, 16, F32, "gelu_tanh"),
    experts(1, 8, 8, 512, 64, "int4"),
    experts(2, 4, 2, 2048, 32, BF16, "silu"),
]
