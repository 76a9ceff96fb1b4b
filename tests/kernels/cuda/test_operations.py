"""Each kernel against the NumPy reference. On the stand-in, this is under AddressSanitizer."""

from dataclasses import replace

import numpy as np
import pytest

from greenroom.kernels import plan as ops
from greenroom.kernels.cuda.target import CudaTarget
from greenroom.kernels.plan import Plan, Rows
from support import kernel_cases as cases
from support import kernel_runs as runs
from support.kernel_cases import BF16, F16, F32, QUANTIZED
from support.kernel_runs import Span

pytestmark = pytest.mark.usefixtures("gpu")

TF32 = 4e-3  # ten bits of mantissa, as a share of the largest expected value


ATTENTION = [*cases.ATTENTION, cases.attention(1, 2, 128, pairs=64, features=["norms"])]
EXPERTS = [case for case in cases.MIXTURE if isinstance(case.plan.body[0], ops.Experts)]
CAUSAL = [case for case in ATTENTION if not case.plan.caches[0].length]


def target(*, exact=False, processors=None):
    cuda = CudaTarget(exact=exact)
    cuda.gpu.processors = processors or cuda.gpu.processors
    return cuda


def aligned(case):
    """A product whose rows start on a line, as a model's do, so that it takes the wide loads."""
    [op], [inputs] = case.plan.body, case.sequences
    x = Rows.new(op.x.width)
    plan = Plan({**case.plan.inputs, "x": x}, case.plan.outputs, (replace(op, x=x),))
    return replace(case, plan=plan, sequences=[inputs | {"x": inputs["input0"][:, 1:-2]}])


def in_chunks(case, size):
    return [
        [Span(sequence, start, min(start + size, length))]
        for sequence, length in enumerate(case.lengths)
        for start in range(0, length, size)
    ]


def token_by_token(case):
    return [
        [Span(n, p, p + 1) for n, length in enumerate(case.lengths) if p < length]
        for p in range(max(case.lengths))
    ]


@pytest.mark.parametrize("case", cases.CASES, ids=str)
def test_in_float32(case):
    runs.check(target(exact=True), case)


@pytest.mark.parametrize("case", cases.LINEAR + ATTENTION + cases.PACKED + EXPERTS, ids=str)
def test_on_tensor_cores_with_16_bit_kv(case):
    runs.check(target(), replace(case, rounds=True), TF32)


@pytest.mark.parametrize("case", cases.NARROW_LOW_RANK, ids=str)
def test_adapters_in_float16_beside_tensor_cores(case):
    runs.check(target(), case, 2 * TF32, captured=True)


@pytest.mark.parametrize("size", [33, 128])
def test_on_tensor_cores_with_8_bit_kv(size):
    case = cases.attention(1, 2, size, pairs=16, features=["norms"])
    runs.check_byte_kv(CudaTarget(exact=False, byte_kv=True), case)


@pytest.mark.parametrize("dtype", [F32, BF16, *QUANTIZED], ids=str)
@pytest.mark.parametrize("rows", [1, 6])
@pytest.mark.parametrize("depth", [8, 1032, 8200])
def test_wide_loads_with_the_depth_split_among_warps(dtype, rows, depth):
    case = cases.linear(rows, depth, [5, 5], dtype, "norm", "gated", "residual")
    runs.check(target(exact=True), aligned(case))


@pytest.mark.parametrize("processors", [1, 12, 1000], ids=["wide", "middling", "narrow"])
@pytest.mark.parametrize(
    ("rows", "dtype"), [(2, F16), (15, "int8"), (9, "int4"), (16, F32)], ids=str
)
def test_every_tile_of_the_direct_product(processors, rows, dtype):
    case = cases.linear(rows, 296, [131, 66], dtype, "norm", "bias", "residual")
    runs.check(target(processors=processors), replace(aligned(case), rounds=True), TF32)


@pytest.mark.parametrize("rows", [1, 19])
def test_a_layer_norm_of_rows_far_from_zero(rows):
    case = aligned(cases.linear(rows, 384, [24], F16, "layer norm", "bias", "gelu"))
    shifted = [{name: values + 300 for name, values in case.sequences[0].items()}]
    runs.check(target(), replace(case, sequences=shifted), TF32)


def test_layer_norms_on_the_heads():
    case = cases.attention(2, 1, 40, pairs=9, features=["norms"])
    append, attend = case.plan.body
    q_norm = replace(append.q_norm, centered=True)
    k_norm = replace(append.k_norm, bias=append.q_norm.weight)
    body = (replace(append, q_norm=q_norm, k_norm=k_norm), attend)
    runs.check(target(exact=True), replace(case, plan=replace(case.plan, body=body)))


def test_float32_scales_keep_every_bit():
    case = cases.gather(37, "int4")
    [op] = case.plan.body
    blocks = op.table.load()
    fine = blocks._replace(scales=blocks.scales.astype(F32) * F32.type(np.pi))
    body = (replace(op, table=replace(op.table, load=lambda: fine)),)
    case = replace(case, plan=replace(case.plan, body=body))
    np.testing.assert_array_equal(runs.run(target(), case), runs.expected(case))


def test_activations_beyond_float16_do_not_overflow_on_tensor_cores():
    case = aligned(cases.linear(5, 64, [16], F16, "norm"))
    huge = [{name: rows * 1e7 for name, rows in case.sequences[0].items()}]
    runs.check(target(), replace(case, sequences=huge), TF32)


@pytest.mark.parametrize("case", CAUSAL, ids=str)
def test_a_prompt_in_chunks_that_end_anywhere(case):
    runs.check(target(), case, TF32, steps=in_chunks(case, 37))


@pytest.mark.parametrize("case", [c for c in CAUSAL if 40 < max(c.lengths) <= 150], ids=str)
def test_captured_decode_steps_with_the_append_inside_attention(case):
    runs.check(target(exact=True), case, steps=token_by_token(case), captured=True)


def test_one_sequence_that_sees_all_of_itself_on_tensor_cores():
    case = cases.full_attention(2, 1, 64, 70)
    runs.check(target(), case, TF32, steps=in_chunks(case, 70))


def test_more_splits_than_one_merge_takes():
    case = cases.attention(1, 1, 16, length=1200, pairs=8)
    runs.check(target(processors=132), case, TF32)


def test_attention_does_not_absorb_an_append_whose_input_it_would_overwrite():
    case = cases.attention(1, 13, 16)
    append, attend = case.plan.body
    q = ops.Map("copy", (append.q,), Rows.new(append.q.width))
    # The output gets q's memory. Both sets of heads read the key from where the first set writes.
    body = (q, replace(append, q=q.out, k=q.out.columns(0, 16)), attend)
    case = replace(case, plan=replace(case.plan, body=body))
    runs.check(target(exact=True), case, steps=token_by_token(case))


@pytest.mark.parametrize("case", cases.RECURRENT, ids=str)
def test_padding_rows_of_a_captured_step_touch_no_state(case):
    """The steps shrink, so the padding rows' records name blocks of sequences that are live."""
    first, second, third = ([Span(n, p, p + 1) for n in range(3)] for p in range(3))
    steps = [[*first[:2], Span(2, 0, 2)], [*second[:2], third[2]], third[:2]]
    case = replace(
        case, sequences=[{n: x[:3] for n, x in s.items()} for s in case.sequences], steps=steps
    )
    runs.check(target(), case, captured=True)


def test_a_tie_between_zeros_of_either_sign_goes_to_the_lowest_id():
    case = cases.sample(37)
    logits = np.full((16, 40), -1, np.float32)
    logits[:, 5], logits[:, 9] = -0.0, 0.0
    runs.check(target(), replace(case, sequences=[{"input0": logits}] * 2))
