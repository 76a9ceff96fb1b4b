"""The real compiler, which needs no GPU, on every kernel."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pytest

from greenroom.kernels import plan as ops
from greenroom.kernels.cuda import source, tiling
from greenroom.kernels.plan import MAP_ARITY, WEIGHT_DTYPES, Constant, Rows
from greenroom.kernels.step import Extent
from support import kernel_cases as cases

nvrtc = pytest.importorskip("cupy_backends.cuda.libs.nvrtc", reason="CuPy is not installed")
nvrtc.getVersion()  # loaded by ONNX Runtime first, NVRTC would not find its own built-ins

F32, F16, _ = WEIGHT_DTYPES
FORMATS = (*WEIGHT_DTYPES, *cases.QUANTIZED)
PROCESSORS = 132
IS_THOROUGH = "GREENROOM_TEST_GPU" in os.environ
BY_COLUMN = ("mix", "select_columns", "take")
# (query heads for each KV head, head size): real models', then the widest and the oddest.
HEADS = [(2, 128), (3, 64), (7, 128), (8, 128), (8, 256), (1, 80), (3, 512), (13, 2)]


def product_of(dtype, width, *features):
    """Only the shape of its weights counts."""
    [op] = cases.linear(1, 1024, [1], dtype, *features).plan.body
    [weight] = op.weights
    if dtype in cases.QUANTIZED:
        weight = replace(weight, lines=width)
    else:
        weight = Constant(None, np.empty((1024, width), dtype))
    return replace(op, weights=(weight,), out=Rows.new(width))


def linear_tilings():
    """Every tile in every format, and each other way to read x on the tile with most registers."""
    for dtype in FORMATS:
        for rows, width in product((1, 32), (8, 2048, 8192)):
            op = product_of(dtype, width, "norm")
            yield tiling.gemv(op, rows, aligned=True)
            yield tiling.gemm(op, PROCESSORS, aligned=True)
        yield from (tiling.staged_gemm(op, rows, PROCESSORS) for rows in (32, 64, 128))
        yield from (tiling.narrow(op, 1, 1), tiling.finish_product(op, 1))
        for norm, aligned in [("no norm", True), ("layer norm", True), ("norm", False)]:
            op = product_of(dtype, 8192, norm)
            yield tiling.gemv(op, 1, aligned=aligned)
            yield tiling.gemm(op, PROCESSORS, aligned=aligned)
    op = product_of("int4", 8192, "gains")
    yield from (tiling.gemv(op, 1, aligned=True), tiling.gemm(op, PROCESSORS, aligned=True))


def attention_tilings():
    for (group, size), dtype in [
        *product(HEADS, (F16, F32)),
        *product(HEADS[2::2], [np.dtype(np.int8)]),
    ]:
        cache, q, kv = ops.Cache(1, size), Rows.new(group * size), Rows.new(size)
        yield tiling.append_kv(ops.AppendKV(q, kv, kv, cache, q), 1, dtype)
        attend = ops.Attend(q, cache, 1, q, softcap=50 * (group % 2 == 0))
        yield tiling.attend(attend, 1, dtype, PROCESSORS)
        if dtype != F32 and size <= tiling.MAX_PROMPT_HEAD:
            yield tiling.attend_prompt(attend, Extent(1), dtype)


def other_tilings():
    x = Rows.new(1)
    for function, arity in MAP_ARITY.items():
        yield tiling.elementwise(ops.Map(function, (x,) * arity, x), 1)
    for dtype in FORMATS:
        yield tiling.gather(*cases.gather(1, dtype).plan.body, 1)
    yield tiling.normalize(ops.Normalize(x, ops.Norm(Constant(None, np.ones(1)), 0), x), 1)
    yield tiling.norm_scale(*cases.norm_scale(1, 1, 1).plan.body, 1)
    yield from (tiling.over_logits(name, x, 1) for name in ("sample", "score"))
    yield tiling.feed(1)
    for case, rows in product((cases.LOW_RANK[0], cases.NARROW_LOW_RANK[0]), (1, 128)):
        yield tiling.low_rank_down(*case.plan.adapters, rows)
        yield tiling.low_rank_up(*case.plan.adapters, rows)
    yield from (tiling.by_row(name, 1) for name in ("cumsum", "top_k", "softmax"))
    yield from (tiling.by_column(name, ops.CumSum(x, x), 1) for name in BY_COLUMN)
    yield from (tiling.rotate(*cases.rotate(1, size, 1).plan.body, 1) for size in (2, 256, 512))
    yield from (tiling.convolve(*cases.convolve(1, taps).plan.body, 1) for taps in (2, 4))
    for sizes in [(21, 70), (128, 128), (256, 512)]:
        yield tiling.delta_rule(*cases.delta_rule(1, 1, *sizes).plan.body, 1)
    for sizes in [(21, 70), (128, 128)]:
        yield from tiling.delta_chunks(*cases.delta_rule(1, 1, *sizes).plan.body, Extent(1))
    for dtype in FORMATS:
        [op] = cases.experts(1, 1, 1, 1024, 8, dtype).plan.body
        yield from (tiling.experts_gemv(op, 1, aligned=True), tiling.list_members(op))
        yield from (tiling.staged_experts(op, rows) for rows in (2, 128))


KERNELS = list({t.kernel: 0 for t in [*linear_tilings(), *attention_tilings(), *other_tilings()]})
NAMES = sorted(path.stem for path in (Path(source.__file__).parent / "csrc").glob("*.cu"))


def assembler_report(code, architecture):
    """With the options that CuPy adds. A cache hit would skip the assembler, and its report."""
    options = ["--std=c++17", "-ftz=true", "--device-as-default-execution-space", "--no-cache"]
    program = nvrtc.createProgram(code, "kernel.cu", [], [])
    try:
        nvrtc.compileProgram(program, [*options, f"-arch={architecture}", "--ptxas-options=-v"])
        return nvrtc.getProgramLog(program)
    except nvrtc.NVRTCError:
        pytest.fail(nvrtc.getProgramLog(program))
    finally:
        nvrtc.destroyProgram(program)


def local_bytes(report):
    """Spills, and arrays that a run-time index has pushed out of the registers."""
    sizes = re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", report)
    assert sizes, report
    return sum(map(int, sizes))


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90", *["sm_89", "sm_120"] * IS_THOROUGH])
@pytest.mark.parametrize("name", NAMES)
def test_kernel_compiles_without_spills_or_warnings(name, architecture):
    kernels = [kernel for kernel in KERNELS if kernel.name == name]
    assert kernels
    if architecture == "sm_80" and not IS_THOROUGH:
        kernels = kernels[::12]  # `make gpu-check` takes the time for them all
    with ThreadPoolExecutor() as threads:
        reports = threads.map(
            lambda kernel: assembler_report(kernel.source(), architecture), kernels
        )
    found = zip(kernels, reports, strict=True)
    assert {
        str(k): report for k, report in found if local_bytes(report) or "warning" in report
    } == {}


def test_a_spill_is_noticed():
    [widest] = (k for k in KERNELS if k.name == "attend_prompt" and ("GROUP", "2") in k.constants)
    starved = widest.source().replace("KERNEL(WARPS * WARP, 2)", "KERNEL(WARPS * WARP, 6)")
    assert local_bytes(assembler_report(starved, "sm_90")) > 0
