"""Writing KV, and attending to it."""

from dataclasses import replace
from functools import partial

from greenroom.kernels import plan as ops
from greenroom.kernels.plan import Constant, Rows
from support.kernel_cases.maker import BF16, Maker
from support.kernel_runs import Span


def attention(heads, group, size, *, length=70, pairs=0, window=None, sinks=0, features=()):
    """AppendKV and Attend over three sequences: chunks of prefill, then decode steps.

    `features` are any of "interleaved", "norms", "softcap", "causal" and "sink scores".
    """
    settings = {"len": length, "pairs": pairs, "window": window, "sinks": sinks}
    words = [f"{key}{value}" for key, value in settings.items() if value]
    name = "-".join([f"attention-{heads}x{group}x{size}", *words, *features])
    make = Maker(name, [length, 35, 3])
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
    make = Maker(f"full-attention-{heads}x{group}x{size}-len{length}", [length, length])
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
