"""Drawing and scoring tokens."""

import numpy as np

from greenroom.kernels import plan as ops
from greenroom.kernels.draw import PICK_WIDTH, Draw, Penalties, Want, draw_key, mask_of
from greenroom.kernels.plan import Plan, Rows
from greenroom.kernels.step import FED_BACK
from support.kernel_cases.maker import Maker
from support.kernel_runs import Case, Span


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
    make = Maker(f"sample-{vocabulary}-{len(banned)}-banned", [length, length])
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


SAMPLE = [sample(1), sample(37), sample(5003, banned=(0, 17, 5002)), sample(70_001, length=13)]
