"""The kernels that take many rows at once, against the NumPy reference."""

from dataclasses import replace

import numpy as np
import pytest

from greenroom.kernels.cuda.target import CudaTarget
from greenroom.kernels.plan import Constant
from greenroom.kernels.step import Extent
from support import kernel_cases as cases
from support import kernel_runs as runs
from support.kernel_cases import BF16, F16, F32, FUSED_DELTA_RULE
from support.kernel_runs import Span

pytestmark = pytest.mark.usefixtures("gpu")

# As shares of the largest expected value: bfloat16 has 8 bits, and tf32 and float16 have 11.
BFLOAT, ELEVEN_BITS = 8e-3, 2e-3


def check(case, kernel, tolerance=ELEVEN_BITS, *, without=(), processors=4, **options):
    """Its first step must launch `kernel`."""
    target = CudaTarget(exact=False)
    target.gpu.processors = processors
    for name in without:
        target.fast.give_up(name)

    def launches_kernel(executor):
        rows = sum(span.end - span.start for span in case.steps[0])
        launched = executor.kernels(case.plan.ops, Extent(rows, len(case.steps[0]), 0, rows))
        assert kernel in {own.name for own in launched}

    runs.check(target, replace(case, rounds=True), tolerance, prepare=launches_kernel, **options)


def tolerance_of(dtype):
    return BFLOAT if dtype == BF16 else ELEVEN_BITS


def scaled(case, factors, name="input0"):
    return replace(case, sequences=[own | {name: own[name] * factors} for own in case.sequences])


@pytest.mark.parametrize(
    ("rows", "dtype"),
    [(17, F32), (29, BF16), (45, F16), (64, "int8"), (131, "int4"), (70, BF16)],
    ids=str,
)
def test_every_tile_of_the_staged_product(rows, dtype):
    """It is deep enough for the stages to be used again."""
    case = cases.linear(rows, 427, [99, 34], dtype, "norm", "bias", "residual")
    check(case, "staged_gemm", tolerance_of(dtype), without=["cublas"])


@pytest.mark.parametrize("dtype", [BF16, "int8"], ids=str)
def test_a_depth_split_among_blocks_in_a_captured_step(dtype):
    case = cases.linear(19, 808, [35, 35], dtype, "layer norm", "gated", "bias")
    check(case, "staged_gemm", tolerance_of(dtype), processors=132, captured=True)


def test_the_staged_product_at_the_size_of_smolvlms_output_projection():
    check(cases.linear(32, 576, [576], "int4", "residual"), "staged_gemm", processors=132)


@pytest.mark.parametrize(
    "case",
    [
        cases.linear(67, 37, [30, 5], F16, "layer norm", "bias", "gelu", "residual"),
        cases.linear(65, 576, [1536, 1536], BF16, "norm", "gated"),
    ],
    ids=str,
)
def test_cublas_takes_eager_steps_with_16_bit_weights(case):
    check(case, "cublas", tolerance_of(case.plan.body[0].format))


@pytest.mark.parametrize(
    ("rows", "dtype", "kernel"),
    [(20, "int4", "staged_gemm"), (20, BF16, "staged_gemm"), (70, F16, "cublas")],
    ids=str,
)
def test_each_row_keeps_its_own_range_far_past_float16(rows, dtype, kernel):
    case = cases.linear(rows, 64, [16], dtype)
    factors = np.logspace(-20, 20, rows, dtype=np.float32)[:, None]
    factors[3] = 0
    expected = runs.expected(case) * factors
    actual = runs.run(CudaTarget(exact=False), scaled(case, factors))
    assert (np.abs(actual - expected) <= 4 * tolerance_of(dtype) * factors).all()
    check(case, kernel, tolerance_of(dtype))


@pytest.mark.parametrize(
    "case",
    [
        cases.experts(70, 2, 2, 67, 70, "int4", "silu", "bias"),
        cases.experts(66, 5, 2, 40, 131, F16),
        cases.experts(3, 2, 2, 2048, 512, "int8"),
    ],
    ids=str,
)
def test_experts_with_more_rows_than_a_tile_and_at_a_real_size(case):
    check(case, "staged_experts")


@pytest.mark.parametrize(("group", "size"), [(7, 128), (2, 256), (1, 72)])
def test_prompt_attention_with_real_heads(group, size):
    check(cases.attention(1, group, size, length=90), "attend_prompt", 2 * ELEVEN_BITS)


def test_queries_past_float16_survive_prompt_attention():
    case = cases.attention(1, 2, 16)
    append, attend = case.plan.body
    body = append, replace(attend, scale=attend.scale / 1e9)
    case = scaled(replace(case, plan=replace(case.plan, body=body)), 1e9)
    check(case, "attend_prompt", 2 * ELEVEN_BITS)


def in_one_long_step(case):
    """Chunks end with tiles, with segments, and halfway, where the last step takes up a state."""
    length = case.lengths[0]
    steps = [
        [Span(1, 0, 3), Span(0, 0, length - 5), Span(2, 0, 1)],
        [Span(2, 1, 3), Span(1, 3, 9), Span(0, (length - 4) // 2, length)],
    ]
    return replace(case, steps=steps)


@pytest.mark.parametrize(
    "case",
    [
        cases.delta_rule(1, 3, 21, 70, "gates", "out gate", length=75),
        cases.delta_rule(2, 2, 40, 9, length=140),  # whose second step is in chunks too
        cases.delta_rule(1, 2, 128, 128, *FUSED_DELTA_RULE, length=70),
    ],
    ids=str,
)
def test_the_delta_rule_in_chunks_leaves_the_states_that_rows_name(case):
    check(in_one_long_step(case), "delta_chunks")


def test_a_decay_that_forgets_everything_makes_no_nan():
    case = cases.delta_rule(1, 2, 16, 16, "gates", length=70)
    [op] = case.plan.body
    gates = replace(op.gates, scale=Constant(None, np.array([-1e30, -40], F32)))
    plan = replace(case.plan, body=(replace(op, gates=gates),))
    check(in_one_long_step(replace(case, plan=plan)), "delta_chunks")


def test_one_requests_nan_stays_out_of_the_others_in_its_tile():
    case = in_one_long_step(cases.delta_rule(1, 1, 16, 16, length=70))
    first, second, third = case.sequences
    spoilt = {name: np.full_like(rows, np.nan) for name, rows in second.items()}
    check(replace(case, sequences=[first, spoilt, third]), "delta_chunks")
