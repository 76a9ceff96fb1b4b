"""Products with weights, and adapters' additions to them."""

from dataclasses import replace

from greenroom.kernels import plan as ops
from greenroom.kernels.plan import WEIGHT_DTYPES, Rows
from support.kernel_cases.maker import BF16, F16, F32, QUANTIZED, ROUNDED, Maker


def linear(rows, depth, widths, dtype, *features):
    """`features` are any of "bias", "residual", "gated", a kind of norm and an activation."""
    sizes = f"{rows}x{depth}x{'+'.join(map(str, widths))}"
    make = Maker("-".join(["linear", sizes, str(dtype), *features]), [rows])
    activation = next((name for name in ops.ACTIVATIONS if name in features), None)
    norm = make.norm(
        depth, F32 if dtype in (*QUANTIZED, ROUNDED) else dtype, centered="layer norm" in features
    )
    norm = replace(norm, only_weighs="gains" in features)
    width = widths[0] if "gated" in features else sum(widths)
    op = ops.Linear(
        make.rows(depth),
        tuple(make.weight(depth, n, dtype) for n in widths),
        Rows.new(width),
        norm=norm if {"norm", "layer norm", "gains"} & set(features) else None,
        bias=make.constant(sum(widths), dtype=norm.weight.array.dtype)
        if "bias" in features
        else None,
        residual=make.rows(width) if "residual" in features else None,
        gated="gated" in features,
        activation=activation or ("silu" if "gated" in features else None),
    )
    return make.case(op, rounds=dtype != F32)


def low_rank(lengths, depth, widths, ranks, *features):
    """`ranks` has one for each adapter and weight, or 0. Sequences take adapters by turns."""
    sizes = f"{sum(lengths)}x{depth}x{'+'.join(map(str, widths))}"
    make = Maker("-".join(["low_rank", sizes, *features]), lengths)

    def factors(rank, width):
        """`up` is small enough to be lost in float16 unless it is lifted."""
        if not rank:
            return None
        down = make.constant(depth, rank, scale=1e7 / (depth * rank) ** 0.5)
        up = make.constant(rank, width, scale=1e-7)
        return ops.Factors(rank, lambda: (down.array, up.array))

    x, is_gated, is_narrow = make.rows(depth), "gated" in features, "float16" in features
    each = tuple(tuple(map(factors, own, widths)) for own in ranks)
    adapters = ops.Adapters(
        depth, tuple(widths), is_gated, each, "float16" if is_narrow else "float32"
    )
    low = ops.LowRank(x, adapters, Rows.new(adapters.low_width))
    product = ops.Linear(
        x,
        tuple(make.weight(depth, width, BF16 if is_narrow else F32) for width in widths),
        Rows.new(widths[0] if is_gated else sum(widths)),
        bias=make.constant(sum(widths)) if "bias" in features else None,
        gated=is_gated,
        activation="silu" if is_gated else None,
        low=low.out,
        adapters=adapters,
    )
    case = make.case(low, product, rounds=is_narrow)
    return replace(case, fields=lambda span: {"adapter": span.sequence % (len(ranks) + 1)})


LINEAR = [
    *(linear(1, 1, [1], dtype) for dtype in WEIGHT_DTYPES),
    *(linear(1, 576, [192, 33, 31], dtype, "norm", "bias") for dtype in WEIGHT_DTYPES),
    *(linear(13, 67, [45], dtype, "residual") for dtype in WEIGHT_DTYPES),
    *(linear(29, 33, [41, 41], dtype, "norm", "gated") for dtype in WEIGHT_DTYPES),
    *(linear(rows, 37, [35], BF16, "bias", "residual") for rows in range(2, 13)),
    linear(3, 1100, [70], F16, "norm"),
    linear(2, 64, [1, 1], F32, "gated", "residual"),
    *(linear(rows, 33, [41, 41], BF16, "norm", "gated", "bias", "residual") for rows in (1, 9)),
    linear(70, 128, [700], BF16),
    linear(14, 1600, [33], F32, "residual"),
    linear(270, 33, [35], "int4"),
    linear(7, 45, [37], F32, "layer norm", "bias", "gelu"),
    linear(1, 64, [20, 20], BF16, "gated", "gelu_tanh"),
    linear(3, 64, [4], F32, "norm", "tanh"),
    linear(14, 96, [33], F16, "layer norm", "bias", "gelu_tanh", "residual"),
    *(linear(1, 576, [192, 33, 31], dtype, "norm", "bias") for dtype in QUANTIZED),
    *(linear(29, 33, [41, 41], dtype, "layer norm", "gated") for dtype in QUANTIZED),
    *(linear(n, 67, [45], dtype, "residual") for n in range(2, 14) for dtype in QUANTIZED),
    *(linear(rows, 67, [45], "int4", "gains", "residual") for rows in (1, 9, 29)),
]
LOW_RANK = [
    low_rank([1, 1], 1, [1], [[1]]),
    low_rank([1] * 11, 67, [45, 3, 300], [[16, 0, 5], [0, 0, 0], [33, 8, 1]], "bias"),
    low_rank([3, 70, 14, 1, 2], 130, [37, 37], [[4, 20], [0, 16]], "gated"),
]
# These have no exact twin: a target rounds the factors, and the reference does not.
NARROW_LOW_RANK = [
    low_rank([2, 1, 3], 150, [21, 21], [[16, 3], [0, 40]], "gated", "bias", "float16"),
    low_rank([5, 70], 33, [270], [[7]], "float16"),
]
