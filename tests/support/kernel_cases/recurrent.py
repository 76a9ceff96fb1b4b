"""Operations that carry a state from token to token."""

from functools import partial

from greenroom.kernels import plan as ops
from greenroom.kernels.plan import Constant, Rows
from support.kernel_cases.maker import BF16, F16, F32, Maker
from support.kernel_runs import Span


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
    make = Maker("-".join([f"convolve-{channels}x{taps}", *features]), [length, 9, 3])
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
    make = Maker("-".join([f"delta-rule-{sizes}", *features]), [length, 9, 3])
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
