"""Operations without weights to multiply by, or state."""

import numpy as np

from greenroom.kernels import plan as ops
from greenroom.kernels.plan import MAP_ARITY, WEIGHT_DTYPES, Constant, Rows
from support.kernel_cases.maker import BF16, F32, QUANTIZED, Maker


def normalize(rows, size, groups, centered=False, residual=False):
    name = f"normalize-{rows}x{groups}x{size}{'-centered' * centered}{'-residual' * residual}"
    make = Maker(name, [rows])
    width, norm = size * groups, make.norm(size, BF16, centered=centered)
    x = make.rows(width, lambda shape: make.random.standard_normal(shape) + 9 * centered)
    skip = make.rows(width) if residual else None
    return make.case(ops.Normalize(x, norm, Rows.new(width), skip))


def norm_scale(rows, size, groups, centered=False):
    make = Maker(f"norm_scale-{rows}x{groups}x{size}{'-centered' * centered}", [rows])
    x = make.rows(size * groups, lambda shape: make.random.standard_normal(shape) + 2)
    return make.case(ops.NormScale(x, make.norm(size, BF16, centered=centered), Rows.new(groups)))


def elementwise(function, rows, width, operands="rrr"):
    """An operand is `r`ows, one `n`umber a row, a constant `v`ector or a constant `s`calar."""
    operands = operands[: MAP_ARITY[function]]
    make = Maker(f"{function}-{rows}x{width}-{operands}", [rows])

    def values(shape):
        if function in ("equal", "where"):
            return make.random.integers(0, 3, shape)
        if function == "div":
            return make.random.uniform(0.5, 4, shape) * make.random.choice([-1, 1], shape)
        if function == "log":
            return np.exp(make.random.uniform(-9, 9, shape))
        if function in ("cos", "sin"):
            return make.random.uniform(-1, 1, shape) * 2.0 ** make.random.integers(0, 25, shape)
        return make.random.standard_normal(shape) * make.random.choice([1, 1, 1, 60], shape)

    def operand(kind):
        size = width if kind in "rv" else 1
        return make.rows(size, values) if kind in "rn" else Constant(None, values(size).astype(F32))

    return make.case(ops.Map(function, tuple(map(operand, operands)), Rows.new(width)))


def gather(width, dtype, entries=11, transposed=False, count=1):
    """Every index from one below the valid ones to one above them."""
    indices = np.array([*range(-entries - 1, entries + 1), 2**40, np.nan]).reshape(-1, count)
    make = Maker(f"gather-{count}x{width}-{dtype}{'-transposed' * transposed}", [len(indices)])
    sizes = (width, entries) if dtype in QUANTIZED else (entries, width)
    table = make.weight(*sizes, dtype)
    if transposed:
        table = Constant(None, np.asfortranarray(table.array))
    return make.case(
        ops.Gather(table, make.rows(count, lambda _: indices), Rows.new(count * width))
    )


def cumsum(lengths):
    make = Maker(f"cumsum-{len(lengths)}-sequences", lengths)
    counts = make.rows(1, lambda shape: make.random.integers(0, 3, shape))
    return make.case(ops.CumSum(counts, Rows.new(1)))


def select(rows, width, count):
    make = Maker(f"select-{rows}x{width}-{count}", [rows])
    columns = tuple(make.random.integers(0, width, count).tolist())
    return make.case(ops.Select(make.rows(width), columns, Rows.new(count)))


def rotate(heads, size, pairs, *features):
    """`features` are any of "interleaved" and "norm"."""
    make = Maker("-".join([f"rotate-{heads}x{size}-pairs{pairs}", *features]), [19])
    rows = (make.rows(width) for width in (heads * size, pairs, pairs))
    norm = make.norm(size) if "norm" in features else None
    out = Rows.new(heads * size)
    return make.case(ops.Rotate(*rows, size, out, "interleaved" in features, norm))


ROWWISE = [
    *(normalize(*sizes) for sizes in [(1, 1, 1), (17, 67, 1), (5, 20, 3), (33, 576, 1)]),
    normalize(5, 21, 3, centered=True),
    normalize(18, 21, 3, residual=True),
    norm_scale(18, 67, 1),
    norm_scale(5, 300, 3, centered=True),
    *(elementwise(function, 19, 37) for function in MAP_ARITY),
    *(elementwise("sub", 3, 21, operands) for operands in ("rn", "vr", "sr", "nv")),
    elementwise("where", 5, 64, "nrv"),
    elementwise("equal", 40, 1, "rs"),
    *(gather(width, dtype) for width in (1, 37) for dtype in (*WEIGHT_DTYPES, *QUANTIZED)),
    *(gather(37, dtype, transposed=True) for dtype in WEIGHT_DTYPES),
    *(gather(37, dtype, count=2) for dtype in (WEIGHT_DTYPES[0], *QUANTIZED)),
    cumsum([70]),
    cumsum([1, 33, 1, 1, 5]),
]
COLUMNS = [
    select(1, 1, 3),
    select(19, 70, 37),
    rotate(1, 2, 1),
    rotate(3, 40, 9, "norm"),
    rotate(2, 33, 16, "interleaved"),
    rotate(8, 256, 32, "norm"),
    rotate(2, 512, 256),
]
