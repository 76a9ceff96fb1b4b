"""A wrong kernel gives way to a plain one, or declines. A bad capture leaves the eager path."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from generation import Generator, Request
from gpu_models import MIXTURE, SMOLVLM
from greenroom.kernels.cuda.fast import PLAIN_KERNELS
from greenroom.kernels.reference.target import ReferenceTarget
from greenroom.pipeline.backends.native.run.decoder import NativeDecoder
from greenroom.pipeline.backends.native.run.on_cuda import cuda_decoder
from greenroom.pipeline.backends.seams import DeclinedError
from standin import cupy
from support.toy_decoder import Toy
from toy_on_cuda import LIMITS, greedy, on_cuda, requests

# What to replace in the kernels' source, with what, and the reason that must be given.
BREAKAGES = {
    "rotation": ("is_second ? sin : -sin", "is_second ? -sin : -sin", "in prefill, Attend was off"),
    "one-row product": ("[w][2 * lane + 1]", "[w][2 * lane]", "Linear was off the reference by"),
    "decode's new key": ("split == splits - 1", "split == splits", "a step of 1, Attend was off"),
    "merge of splits": ("part.sums[column] = block.sum", "part.sums[column] = 0", "Attend was off"),
    "noise": ("-logf(-log1pf", "logf(-log1pf", "Sample made another choice"),
    "syntax": ("return all;", "return all", "NVRTC cannot compile attend"),
}


@pytest.mark.parametrize(("old", "new", "reason"), BREAKAGES.values(), ids=BREAKAGES)
def test_a_broken_kernel_is_declined_at_load(tmp_path, standin, old, new, reason):
    standin.edit_source = lambda source: source.replace(old, new)
    with pytest.raises(DeclinedError, match=reason):
        on_cuda(tmp_path)


# Two lanes' places in a fragment are mistaken for each other.
WRONG_FRAGMENT = (
    "#define mma_tf32(c, a0, a1, a2, a3, ...) mma_tf32(c, a0, a2, a1, a3, __VA_ARGS__)\n"
)
WRONG_16_BIT_FRAGMENT = """
static void mistaken(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    mma_bfloats(c, a, b1, b0);
}
#undef mma_bfloats
#define mma_bfloats mistaken
"""
FAULTS = {
    "gemm": WRONG_FRAGMENT,
    "staged_gemm": WRONG_16_BIT_FRAGMENT,
    "staged_experts": WRONG_16_BIT_FRAGMENT,
    "attend_prompt": "#undef load_transposed\n#define load_transposed load_matrices\n",
    "delta_chunks": WRONG_FRAGMENT,
}
EAGER_LIMITS = replace(LIMITS, chunk=66, batch=1)  # a step can be too large to capture


def plant(standin, kernel, fault):
    def edit(source):
        return fault + source if f'#line 1 "{kernel}.cu"' in source else source

    standin.edit_source = edit


@pytest.mark.parametrize("kernel", PLAIN_KERNELS)
def test_a_wrong_fast_kernel_gives_way_and_the_tokens_are_right(tmp_path, standin, caplog, kernel):
    if kernel == "cublas":
        standin.cuda.cublas.edit_result = lambda sums: sums[::-1]
    else:
        plant(standin, kernel, FAULTS[kernel])
    limits = EAGER_LIMITS if kernel in ("cublas", "delta_chunks") else LIMITS
    lowered = MIXTURE.in_miniature().lowered(tmp_path, "auto")
    decoder = cuda_decoder(lowered, limits, exact=False, capture=True)
    [fallback] = decoder.engine.fallbacks
    assert fallback.startswith(f"{kernel} gave way to {PLAIN_KERNELS[kernel]}: ")
    assert "off the reference" in fallback
    assert fallback in caplog.text
    assert (decoder.engine.device, decoder.why_eager) == ("cuda", None)
    reference = NativeDecoder(lowered, ReferenceTarget(), limits, capture=False)
    prompt = list(range(limits.chunk))
    answers = [Generator(own).generate([Request(prompt)], 4, 96) for own in (decoder, reference)]
    assert answers[0] == answers[1]


def test_a_fast_kernel_that_does_not_compile_gives_way(tmp_path, standin):
    plant(standin, "attend_prompt", "#error\n")
    cuda = on_cuda(tmp_path)
    [fallback] = cuda.decoder.engine.fallbacks
    assert "NVRTC cannot compile attend_prompt" in fallback
    assert cuda.generate(requests(30), 2) == greedy(requests(30), 2)


def test_without_cublas_the_staged_product_takes_its_place(tmp_path, standin):
    class WithoutCublas(SimpleNamespace):
        @property
        def cublas(self):
            raise ImportError("libcublas.so.13")

    standin.cuda = WithoutCublas(**vars(standin.cuda))
    lowered = SMOLVLM.in_miniature().lowered(tmp_path, "auto")
    [fallback] = cuda_decoder(lowered, EAGER_LIMITS, exact=False, capture=True).engine.fallbacks
    assert fallback == "cublas gave way to staged_gemm: cuBLAS cannot be loaded: libcublas.so.13"


def test_no_request_compiles_a_kernel(tmp_path, standin):
    standin.properties["multiProcessorCount"] = 40  # so that the tiles change with the rows
    cuda = on_cuda(tmp_path, limits=replace(LIMITS, chunk=200, batch=2))
    standin.counts.clear()
    for rows, wanted in [(3, 3), (17, 1), (40, 40), (200, 1)]:
        [request] = requests(rows)
        chunk = request.start(cuda.decoder, rows).chunk(0, rows, cuda.extras, wanted)
        cuda.decoder.step([chunk]).picks()
    assert not standin.counts["compilation"]


def test_large_biases_on_q_and_k_cost_neither_the_gpu_nor_accuracy(tmp_path, gpu):
    toy = Toy(biases=True, outliers=(14, 106))  # a head's rms are Qwen2.5's: 3.4 and 26.6
    cuda, [request] = on_cuda(tmp_path, toy=toy), requests(20)
    assert not cuda.decoder.engine.fallbacks
    assert list(cuda.decoder.executor.kv_formats.values()) == [np.float32, np.float16]
    cuda.decoder.step([request.start(cuda.decoder).chunk(0, 20, toy.extras, wanted=20)])
    np.testing.assert_allclose(cuda.decoder.logits(), toy.logits(request.prompt), atol=0.1)


def test_a_card_that_is_full_is_declined(tmp_path, standin):
    standin.properties["totalGlobalMem"] = 100_000
    with pytest.raises(DeclinedError, match=r"the CUDA target failed: .*out of memory"):
        on_cuda(tmp_path)


def assert_runs_eagerly(cuda, reason, log):
    assert reason in cuda.decoder.why_eager
    assert reason in log.text
    assert cuda.generate(requests(30, 5), 4) == greedy(requests(30, 5), 4)
    assert (cuda.captured_steps, cuda.eager_steps) == (0, 3)


def test_a_failed_capture_leaves_the_eager_path(tmp_path, standin, monkeypatch, caplog):
    launch = cupy.RawKernel.__call__

    def launch_and_wait(*arguments, **options):
        launch(*arguments, **options)
        standin.cuda.runtime.deviceSynchronize()

    monkeypatch.setattr(cupy.RawKernel, "__call__", launch_and_wait)
    assert_runs_eagerly(on_cuda(tmp_path), "wait during a capture", caplog)


@pytest.mark.parametrize("dropped", [0, 4, -1], ids=["embedding", "layer", "draw"])
def test_a_replay_that_differs_leaves_the_eager_path(
    tmp_path, standin, monkeypatch, caplog, dropped
):
    end_capture = cupy.Stream.end_capture

    def lose_a_launch(stream):
        graph = end_capture(stream)
        del graph.launches[dropped]
        return graph

    monkeypatch.setattr(cupy.Stream, "end_capture", lose_a_launch)
    assert_runs_eagerly(on_cuda(tmp_path), "differed from an eager one", caplog)
