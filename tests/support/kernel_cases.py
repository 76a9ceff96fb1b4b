"""Each of the plan's operations on ragged sizes, for any target to run against the reference.

@pytest.mark.parametrize("case", CASES, ids=str)
def test_kernel(target, case):
    check(target, case)
"""

import zlib
from dataclasses import replace
from functools import partial

import numpy as np

from greenroom.kernels import plan as ops
from greenroom.kernels.blocks import BLOCK, Blocks, Quantized
from greenroom.kernels.draw import PICK_WIDTH, Draw, Penalties, Want, draw_key, mask_of
from greenroom.kernels.plan import MAP_ARITY, WEIGHT_DTYPES, Constant, Plan, Rows
from greenroom.kernels.quantize import quantized
from greenroom.kernels.step import FED_BACK
from support.kernel_runs import Case, Span

F32, F16, BF16 = WEIGHT_DTYPES
QUANTIZED = ("int8", "int4")
ROUNDED = "rounded to int8"  # a target may round these in its own way


class _Maker:
    """Seeded operands for one case."""

    def __init__(self, name, lengths):
        self.name, self.lengths = name, lengths
        self.random = np.random.default_rng(zlib.crc32(name.encode()))
        self.inputs, self.sequences = {}, [{} for _ in lengths]

    def rows(self, width, values=None):
        """An input. It starts at an odd column of a wider buffer, as a fused product's parts do."""
        name = f"input{len(self.inputs)}"
        self.inputs[name] = Rows.new(width + 3)
        for inputs, length in zip(self.sequences, self.lengths, strict=True):
            inputs[name] = np.full((length, width + 3), np.nan, np.float32)
            inputs[name][:, 1:-2] = (values or self.random.standard_normal)((length, width))
        return self.inputs[name].columns(1, width)

    def constant(self, *shape, dtype=F32, scale=1.0):
        return Constant(None, (self.random.standard_normal(shape) * scale).astype(dtype))

    def weight(self, depth, columns, dtype):
        if dtype == ROUNDED:
            return quantized(self.weight(depth, columns, F32), 8)
        if dtype not in QUANTIZED:
            return self.constant(depth, columns, dtype=dtype, scale=depth**-0.5)
        bits, shape = int(dtype[-1]), (columns, -(-depth // BLOCK))
        blocks = Blocks(
            self.random.integers(0, 256, (*shape, BLOCK * bits // 8), np.uint8),
            (self.random.standard_normal(shape) * 2.0 ** (1 - bits) / depth**0.5).astype(F16),
            self.random.integers(0, 2**bits, shape, np.uint8),
        )
        return Quantized(None, bits, columns, depth, lambda: blocks)

    def norm(self, size, dtype=F32, *, centered=False):
        weight = Constant(None, self.random.uniform(0.5, 1.5, size).astype(dtype))
        bias = self.constant(size, dtype=dtype) if centered else None
        return ops.Norm(weight, 1e-2, centered, bias)

    def case(self, *operations, steps=None, rounds=False):
        plan = Plan(self.inputs, {"out": operations[-1].out}, operations)
        whole = [[Span(number, 0, length) for number, length in enumerate(self.lengths)]]
        return Case(self.name, plan, self.sequences, steps or whole, rounds)


def linear(rows, depth, widths, dtype, *features):
    """`features` are any of "bias", "residual", "gated", a kind of norm and an activation."""
    sizes = f"{rows}x{depth}x{'+'.join(map(str, widths))}"
    make = _Maker("-".join(["linear", sizes, str(dtype), *features]), [rows])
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
    make = _Maker("-".join(["low_rank", sizes, *features]), lengths)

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


def normalize(rows, size, groups, centered=False, residual=False):
    name = f"normalize-{rows}x{groups}x{size}{'-centered' * centered}{'-residual' * residual}"
    make = _Maker(name, [rows])
    width, norm = size * groups, make.norm(size, BF16, centered=centered)
    x = make.rows(width, lambda shape: make.random.standard_normal(shape) + 9 * centered)
    skip = make.rows(width) if residual else None
    return make.case(ops.Normalize(x, norm, Rows.new(width), skip))


def norm_scale(rows, size, groups, centered=False):
    make = _Maker(f"norm_scale-{rows}x{groups}x{size}{'-centered' * centered}", [rows])
    x = make.rows(size * groups, lambda shape: make.random.standard_normal(shape) + 2)
    return make.case(ops.NormScale(x, make.norm(size, BF16, centered=centered), Rows.new(groups)))


def elementwise(function, rows, width, operands="rrr"):
    """An operand is `r`ows, one `n`umber a row, a constant `v`ector or a constant `s`calar."""
    operands = operands[: MAP_ARITY[function]]
    make = _Maker(f"{function}-{rows}x{width}-{operands}", [rows])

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
    make = _Maker(f"gather-{count}x{width}-{dtype}{'-transposed' * transposed}", [len(indices)])
    sizes = (width, entries) if dtype in QUANTIZED else (entries, width)
    table = make.weight(*sizes, dtype)
    if transposed:
        table = Constant(None, np.asfortranarray(table.array))
    return make.case(
        ops.Gather(table, make.rows(count, lambda _: indices), Rows.new(count * width))
    )


def cumsum(lengths):
    make = _Maker(f"cumsum-{len(lengths)}-sequences", lengths)
    counts = make.rows(1, lambda shape: make.random.integers(0, 3, shape))
    return make.case(ops.CumSum(counts, Rows.new(1)))


def _random_want(random, vocabulary, bias):
    def one_of(*values):
        return values[random.integers(len(values))]

    filters = one_of(0, 0, 1, 5, 40, 300), one_of(1, 1, 0.93, 0.47), one_of(0, 0, 0.05)
    return Want(
        Draw(one_of(0, 0.7, 1.4), draw_key(0, int(random.integers(2**31))), *filters),
        Penalties(one_of(1, 1.5), one_of(0, 0.7), one_of(0, -0.4), answer_start=5),
        one_of(None, bias),
        one_of(None, None, mask_of(random.random(vocabulary) < one_of(0.01, 0.5))),
        one_of(0, 0, int(random.integers(vocabulary))),
        one_of(-1, -1, 0, 3, 20),
        one_of(-1, int(random.integers(vocabulary))),
        one_of(False, True),
    )


def sample(vocabulary, banned=(), length=16):
    """Every way to choose and score a token, with the drawn ones fed back to the penalties.

    The banned tokens would otherwise always win.
    """
    make = _Maker(f"sample-{vocabulary}-{len(banned)}-banned", [length, length])
    random = make.random
    favourites = random.integers(0, vocabulary, 6)

    def logits(shape):
        values = 2 * random.standard_normal(shape)
        values[:, favourites] += 5
        values[:, 1::7], values[:, 2::7] = np.nan, -np.inf
        values[:, list(banned)] = 20
        values[9], values[12] = values[9].round(), values[12].round()  # ties at every cut
        values[4], values[6] = np.nan, -np.inf
        return values

    x, taken, drawn = make.rows(vocabulary, logits), Rows.new(vocabulary), Rows.new(1)
    head = (
        ops.Take(x, taken),
        ops.Sample(taken, banned, drawn),
        ops.Score(taken, drawn, Rows.new(PICK_WIDTH)),
    )
    plan = Plan(make.inputs, {"out": head[-1].out}, (), embed=(ops.Feed(Rows.new(3)),), head=head)
    tokens, biases = random.choice(favourites, (2, length)).tolist(), make.constant(2, vocabulary)
    wants = [
        [_random_want(random, vocabulary, bias) for _ in range(length)] for bias in biases.array
    ]

    def fields(span):
        own, (sequence, start, end) = tokens[span.sequence], span
        return {
            "tokens": [FED_BACK] if end - start == 1 else own[start:end],
            "prefix": own[:start] if start == 2 else (),
            "wants": wants[sequence][max(start, 3) : end],
        }

    steps = [[Span(0, 0, 2)], [Span(1, 2, 8), Span(0, 2, 7)], [Span(0, 7, 8)]]
    steps += [[Span(n, p, p + 1) for n in (0, 1)] for p in range(8, length)]
    return Case(make.name, plan, make.sequences, steps, fields=fields)


def attention(heads, group, size, *, length=70, pairs=0, window=None, sinks=0, features=()):
    """AppendKV and Attend over three sequences: chunks of prefill, then decode steps.

    `features` are any of "interleaved", "norms", "softcap", "causal" and "sink scores".
    """
    settings = {"len": length, "pairs": pairs, "window": window, "sinks": sinks}
    words = [f"{key}{value}" for key, value in settings.items() if value]
    name = "-".join([f"attention-{heads}x{group}x{size}", *words, *features])
    make = _Maker(name, [length, 35, 3])
    kv, width = ops.Cache(heads, size), heads * group * size
    append = ops.AppendKV(
        *(make.rows(columns) for columns in (width, kv.width, kv.width)),
        kv,
        Rows.new(width),
        *(make.rows(pairs, partial(make.random.uniform, -1, 1)) if pairs else None for _ in "cs"),
        "interleaved" in features,
        *([make.norm(size), make.norm(size)] if "norms" in features else []),
    )
    softcap = 3.0 * ("softcap" in features)
    settings = window, sinks, softcap, "causal" in features
    attend = ops.Attend(append.out, kv, 2 * size**-0.5, Rows.new(width), *settings)
    if "sink scores" in features:
        scores = make.random.uniform(0, 8, heads * group)
        scores[:2] = -300, 300  # far from the keys' scores, on either side
        attend = replace(attend, sink_scores=Constant(None, scores.astype(BF16)))
    cut = length - 20
    steps = [
        [Span(0, 0, cut)],
        [Span(1, 0, 31), Span(0, cut, length - 3), Span(2, 0, 1)],
        [Span(2, 1, 2), Span(1, 31, 32), Span(0, length - 3, length - 2)],
        [Span(0, length - 2, length - 1), Span(2, 2, 3), Span(1, 32, 35)],
        [Span(0, length - 1, length)],
    ]
    return make.case(append, attend, steps=steps, rounds=True)


def full_attention(heads, group, size, length):
    """Every row sees the whole of its cross KV."""
    make = _Maker(f"full-attention-{heads}x{group}x{size}-len{length}", [length, length])
    kv, width = ops.Cache(heads, size, length), heads * group * size
    qkv = (make.rows(columns) for columns in (width, kv.width, kv.width))
    append = ops.AppendKV(*qkv, kv, Rows.new(width))
    attend = ops.Attend(append.out, kv, 2 * size**-0.5, Rows.new(width))
    return make.case(append, attend, rounds=True)


def packed_attention(heads, group, size, **settings):
    """Runs of rows that see each other: some also all before them, and others nothing else."""
    case = attention(heads, group, size, length=300, **settings)
    runs = [(0, 9, 0), (9, 50, 0), (50, 51, 50), (51, 280, 51), (280, 297, 0)]

    def keys(position):
        seen = ((first, end - 1) for start, end, first in runs if start <= position < end)
        return next(seen, (position // 2, position))

    def fields(span):
        return {} if span.sequence else {"keys": list(map(keys, range(span.start, span.end)))}

    return replace(case, name=f"packed-{case.name}", fields=fields)


def select(rows, width, count):
    make = _Maker(f"select-{rows}x{width}-{count}", [rows])
    columns = tuple(make.random.integers(0, width, count).tolist())
    return make.case(ops.Select(make.rows(width), columns, Rows.new(count)))


def rotate(heads, size, pairs, *features):
    """`features` are any of "interleaved" and "norm"."""
    make = _Maker("-".join([f"rotate-{heads}x{size}-pairs{pairs}", *features]), [19])
    rows = (make.rows(width) for width in (heads * size, pairs, pairs))
    norm = make.norm(size) if "norm" in features else None
    out = Rows.new(heads * size)
    return make.case(ops.Rotate(*rows, size, out, "interleaved" in features, norm))


def _recurrent_steps(length):
    """For sequences of `length`, 9 and 3: chunks shorter and longer than any kept history."""
    return [
        [Span(0, 0, length - 5)],
        [Span(1, 0, 2), Span(0, length - 5, length - 3), Span(2, 0, 1)],
        [Span(2, 1, 2), Span(1, 2, 3), Span(0, length - 3, length - 2)],
        [Span(0, length - 2, length - 1), Span(2, 2, 3), Span(1, 3, 9)],
        [Span(0, length - 1, length)],
    ]


def convolve(channels, taps, *features, length=20):
    """`features` are any of "bias" and "silu"."""
    make = _Maker("-".join([f"convolve-{channels}x{taps}", *features]), [length, 9, 3])
    op = ops.Convolve(
        make.rows(channels),
        make.constant(taps, channels, dtype=F16),
        Rows.new(channels),
        make.constant(channels) if "bias" in features else None,
        silu="silu" in features,
    )
    return make.case(op, steps=_recurrent_steps(length))


def delta_rule(key_heads, heads, key_size, value_size, *features, length=20):
    """`features` are any of "norms", "gates", "out norm" and "out gate"."""
    sizes = f"{key_heads}x{key_size}-{heads}x{value_size}"
    make = _Maker("-".join([f"delta-rule-{sizes}", *features]), [length, 9, 3])
    random, width, fused = make.random, heads * value_size, {}

    def short(shape):  # the rule diverges on keys much longer than 1
        return random.standard_normal(shape) * 0.8 * key_size**-0.5

    if "norms" in features:
        for name in ("q_norm", "k_norm"):
            weight = random.uniform(0.5, 1.2, key_size) * key_size**-0.5
            fused[name] = ops.Norm(Constant(None, weight.astype(F32)), 1e-6)
    if "gates" in features:
        scale = Constant(None, -random.uniform(0.05, 2, heads).astype(F32))
        fused["gates"] = ops.Gates(make.constant(heads), scale)
        gates = make.rows(heads), make.rows(heads)
    else:
        gates = [make.rows(heads, partial(random.uniform, *ends)) for ends in ((-0.5, 0), (0, 1))]
    if "out norm" in features:
        fused["out_norm"] = make.norm(value_size, BF16)
    if "out gate" in features:
        fused["out_gate"] = make.rows(width)
    q, k = (make.rows(key_heads * key_size, short) for _ in "qk")
    op = ops.DeltaRule(q, k, make.rows(width), *gates, key_size, 0.7, Rows.new(width), **fused)
    return make.case(op, steps=_recurrent_steps(length))


def top_k(width, count):
    make = _Maker(f"top-{count}-of-{width}", [19])

    def scores(shape):
        values = make.random.standard_normal(shape)
        values[1], values[2] = values[1].round(), 1  # ties
        values[3, : width - count] = np.nan
        return values

    return make.case(ops.TopK(make.rows(width, scores), Rows.new(2 * count)))


def softmax(width):
    make = _Maker(f"softmax-{width}", [19])
    x = make.rows(width, lambda shape: 3 * make.random.standard_normal(shape) + 100)
    return make.case(ops.Softmax(x, Rows.new(width)))


def mix(count, width, *features, sums=1):
    """`features` are any of "constant" and "residual"."""
    make = _Maker("-".join([f"mix-{sums}x{count}x{width}", *features]), [19])
    weights = (make.constant if "constant" in features else make.rows)(sums * count)
    residual = make.rows(sums * width) if "residual" in features else None
    out = Rows.new(sums * width)
    return make.case(ops.Mix(make.rows(count * width), weights, out, residual, sums))


def experts(rows, count, chosen, depth, width, dtype, activation=None, *features):
    """With an `activation` they are gated and share an input. Without, each choice has its own.

    `features` are any of "bias" and "clamps".
    """
    sizes = f"{rows}x{depth}x{width}-{chosen}-of-{count}"
    make = _Maker("-".join([f"experts-{sizes}-{dtype}", activation or "down", *features]), [rows])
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
ATTENTION = [
    attention(1, 1, 2, pairs=1),
    attention(3, 3, 64, pairs=32),
    attention(2, 1, 40, pairs=9, features=["norms"]),
    attention(2, 2, 33, pairs=16, features=["interleaved"]),
    attention(1, 13, 16),
    attention(1, 2, 512, length=40, pairs=256, features=["norms"]),
    attention(1, 4, 24, length=600, pairs=12),
    attention(2, 2, 16, window=1),
    attention(1, 3, 16, length=150, window=32),
    attention(1, 2, 16, length=150, pairs=8, window=7, sinks=4),
    attention(1, 1, 16, length=600, window=45, sinks=33),
    attention(2, 2, 16, features=["softcap"]),
    attention(2, 3, 16, window=9, features=["sink scores", "softcap"]),
    attention(1, 13, 8, length=300, features=["sink scores"]),
    full_attention(1, 1, 8, 1),
    full_attention(2, 1, 64, 70),
    full_attention(1, 2, 24, 300),
]
PACKED = [
    packed_attention(2, 3, 24),
    packed_attention(1, 1, 16, window=40),
    packed_attention(1, 2, 16, features=["causal"]),
]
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
FUSED_DELTA_RULE = ("norms", "gates", "out norm", "out gate")
RECURRENT = [
    convolve(1, 2),
    convolve(37, 4, "bias", "silu"),
    convolve(21, 7, "bias"),
    convolve(6144, 4, "silu", length=8),
    delta_rule(1, 1, 1, 1),
    delta_rule(2, 4, 16, 16, "norms"),
    delta_rule(1, 3, 21, 70, "gates", "out gate"),
    delta_rule(2, 2, 40, 9, "out norm", length=70),
    delta_rule(1, 2, 128, 128, *FUSED_DELTA_RULE),
    delta_rule(1, 1, 256, 512, *FUSED_DELTA_RULE, length=6),
]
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
SAMPLE = [sample(1), sample(37), sample(5003, banned=(0, 17, 5002)), sample(70_001, length=13)]
CASES = [*LINEAR, *ATTENTION, *PACKED, *ROWWISE, *COLUMNS, *RECURRENT, *MIXTURE, *SAMPLE]
CASES += LOW_RANK
