"""The C kernels check nothing, so an operation that would run off its buffers must not be built."""

import numpy as np
import pytest

from greenroom.kernels import plan as ops
from greenroom.kernels.plan import Cache, Constant, Norm, PlanError, Rows

row = Rows.new
GATED = {"gated": True, "activation": "silu"}


def ones(*shape, dtype=np.float32):
    return Constant(None, np.ones(shape, dtype))


def append(q=8, k=4, v=4, **options):
    return ops.AppendKV(row(q), row(k), row(v), Cache(1, 4), row(q), **options)


@pytest.mark.parametrize(
    ("build", "problem"),
    [
        (lambda: row(0), "empty"),
        (lambda: row(4).columns(2, 3), "leaves its tensor"),
        (lambda: ops.Linear(row(4), (ones(5, 3),), row(3)), "shapes do not match"),
        (lambda: ops.Linear(row(4), (ones(4, 3),), row(4)), "output's width"),
        (lambda: ops.Linear(row(4), (ones(4, 3), ones(4, 2)), row(3), **GATED), "output's"),
        (lambda: ops.Linear(row(4), (ones(4, 3),) * 2, row(3), bias=ones(3), **GATED), "bias"),
        (lambda: ops.Linear(row(4), (ones(4, 3, dtype="i1"),), row(3)), "int8 weights"),
        (lambda: ops.Linear(row(4), (ones(4, 3),), row(3), bias=ones(2)), "bias"),
        (lambda: ops.Linear(row(4), (ones(4, 3),), row(3), residual=row(2)), "residual"),
        (lambda: ops.Linear(row(4), (ones(4, 3),), row(3), Norm(ones(2), 0)), "does not span"),
        (lambda: ops.Normalize(row(4), Norm(ones(3), 0), row(4)), "does not fit"),
        (lambda: Norm(ones(4), -1), "epsilon"),
        (lambda: ops.Map("add", (row(4), row(2)), row(4)), "do not broadcast"),
        (lambda: ops.Map("add", (row(4),), row(4)), "number of operands"),
        (lambda: ops.Gather(ones(5, 3), row(1), row(4)), "do not match"),
        (lambda: Cache(1, 513), "go up to 512"),
        (lambda: append(v=3), "K or V"),
        (lambda: append(q=6), "evenly"),
        (lambda: append(cos=row(3), sin=row(3)), "wider than a head"),
        (lambda: append(cos=row(2)), "do not match the sines"),
        (lambda: append(k_norm=Norm(ones(2), 0)), "head norm"),
        (lambda: ops.Attend(row(4), Cache(1, 4), 1.0, row(4), window=0), "window"),
        (lambda: ops.Attend(row(8), Cache(1, 4), 1.0, row(8), sink_scores=ones(1)), "head sinks"),
        (lambda: ops.Experts(row(4), row(1), ((ones(4, 3),),), row(3), bias=ones(2, 3)), "bias"),
        (lambda: ops.Swiglu(limit=0), "limit"),
        (lambda: ops.Attend(row(4), Cache(1, 4), np.nan, row(4)), "scale"),
    ],
)
def test_operands_that_do_not_fit_are_refused(build, problem):
    with pytest.raises(PlanError, match=problem):
        build()
