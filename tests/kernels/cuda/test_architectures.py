"""Quantised, hybrid, mixture-of-experts and cross-attending decoders, from graphs to tokens."""

from functools import partial

import numpy as np
import pytest

from generation import Generator, Request
from gpu_models import CONTEXT, HYBRID, MIXTURE, QWEN3
from greenroom.kernels.cuda.target import CudaTarget
from greenroom.kernels.reference.target import ReferenceTarget
from greenroom.pipeline.backends.native.compile.decoder import lower_decoder
from greenroom.pipeline.backends.native.run.decoder import NativeDecoder
from greenroom.pipeline.backends.native.run.on_cuda import cuda_decoder
from greenroom.pipeline.backends.seams import DeclinedError, Limits

pytestmark = pytest.mark.usefixtures("gpu")

LIMITS = Limits(CONTEXT, chunk=8, pages=3, batch=4)


def logits_of(decoder, schedule=(3, 1, 3, 2)):
    """Three prompts, then steps of so many of them. The later steps capture among live state."""
    generator, seen = Generator(decoder), []
    prompts = [[5, 9, 2, 60, 31, 7, 7, 12, 40, 3], [8], [20, 1, 33]]
    requests = [Request(prompt, lane) for lane, prompt in enumerate(prompts)]
    for request in requests:
        generator.prefill(request, 32)
    for rows in schedule:
        generator.step(requests[:rows])
        seen.append(decoder.logits())
    return np.concatenate(seen)


@pytest.mark.parametrize(
    ("shape", "precision"),
    [(QWEN3, "int8"), (QWEN3, "int4"), (HYBRID, "f32"), (MIXTURE, "f32"), (MIXTURE, "int4")],
    ids=lambda value: getattr(value, "name", value),
)
def test_captured_steps_give_the_logits_of_the_reference(tmp_path, shape, precision):
    lowered = shape.in_miniature().lowered(tmp_path, precision)
    cuda = NativeDecoder(lowered, CudaTarget(exact=True), LIMITS, capture=True)
    reference = NativeDecoder(lowered, ReferenceTarget(), LIMITS, capture=True)
    np.testing.assert_allclose(logits_of(cuda), logits_of(reference), rtol=0, atol=1e-4)
    assert cuda.why_eager is None


def test_the_check_at_load_leaves_no_state_behind(tmp_path):
    lowered = MIXTURE.in_miniature().lowered(tmp_path, "auto")
    checked = cuda_decoder(lowered, LIMITS, exact=False, capture=True)
    fresh = NativeDecoder(lowered, CudaTarget(exact=False), LIMITS, capture=False)
    assert checked.why_eager is None
    assert logits_of(checked, [3]).tobytes() == logits_of(fresh, [3]).tobytes()


def test_cross_kv_and_shared_kv_give_the_logits_of_plain_onnx_runtime(tmp_path):
    pytest.importorskip("onnxruntime")
    pytest.importorskip("pydantic")
    from greenroom.pipeline.package.reader import read_package
    from support import architectures as models

    graph = models.Decoder
    shared = partial(graph.grouped_attention, shared=True, softcap=2.0)
    folder = models.write(tmp_path, graph.grouped_attention, graph.cross_attention, shared)
    lowered = lower_decoder(read_package(folder), with_embedding=True)
    cuda = cuda_decoder(lowered, Limits(4, 32, pages=2, batch=2), exact=True, capture=True)

    requests = [Request([3, 4, 5]).start(cuda, 4), Request([9, 8], 1).start(cuda, 4)]
    crosses = [models.cross_inputs(folder, models.sound(seed)) for seed in (0, 1)]
    both = list(zip(requests, crosses, strict=True))
    for request, cross in both:
        cuda.step([request.chunk(0, len(request.prompt) - 1, lambda _, cross=cross: cross)])
    assert cuda.step([r.chunk(len(r.prompt) - 1, len(r.prompt)) for r in requests]).was_captured
    expected = [models.plain_logits(folder, r.prompt, **cross)[-1] for r, cross in both]
    np.testing.assert_allclose(cuda.logits(), expected, rtol=0, atol=3e-4)


def test_tokens_are_aligned_in_captured_steps_that_run_ahead(tmp_path):
    pytest.importorskip("onnxruntime")
    pytest.importorskip("pydantic")
    from greenroom.pipeline.decode.loop import DecodeLoop
    from support.alignment import add_job, aligned_whisper, ends_of, plain_ends

    spec = aligned_whisper(tmp_path)
    lowered = lower_decoder(spec, with_embedding=True)
    cuda = NativeDecoder(lowered, CudaTarget(exact=True), Limits(16, 32, 4, batch=2), capture=True)
    loop = DecodeLoop(cuda, None, share_prefixes=False)
    jobs = [add_job(loop, spec, number, count) for number, count in enumerate([7, 5])]
    while loop.turn():
        pass
    assert cuda.why_eager is None
    assert [ends_of(job) for job in jobs] == [plain_ends(spec, job) for job in jobs]


def test_gemma3n_gives_the_logits_of_the_reference(tmp_path):
    pytest.importorskip("pydantic")
    from greenroom.pipeline.convert import convert
    from greenroom.pipeline.package.reader import read_package
    from support.families import RECIPES
    from support.recipes import read_record

    record = read_record(name := "gemma3n_text")
    convert(RECIPES[name].write(tmp_path / "checkpoint", record), tmp_path / "package", name)
    lowered = lower_decoder(read_package(tmp_path / "package"), with_embedding=True)

    def logits_on(target):
        decoder = NativeDecoder(lowered, target, LIMITS, capture=True)
        prompts = enumerate([([5, 9, 2, 60], 2), ([8, 3], 0), ([20, 1], 1)])
        chunks = [
            Request(prompt, lane).start(decoder, 8).chunk(0, len(prompt), None, wanted)
            for lane, (prompt, wanted) in prompts
        ]
        assert decoder.step(chunks).was_captured
        return decoder.logits()

    expected = logits_on(ReferenceTarget())
    np.testing.assert_allclose(logits_on(CudaTarget(exact=True)), expected, rtol=0, atol=3e-4)


def test_a_captured_span_gives_the_logits_of_plain_onnx_runtime(tmp_path):
    pytest.importorskip("onnxruntime")
    pytest.importorskip("pydantic")
    from greenroom.pipeline.package.reader import read_package
    from support.bidirectional import PICTURE, last_keys, plain_logits, write

    lowered = lower_decoder(read_package(write(tmp_path)), with_embedding=True)
    cuda = NativeDecoder(lowered, CudaTarget(exact=True), LIMITS, capture=True)
    prompts = [[3, *[PICTURE] * 5, 4], [PICTURE, PICTURE, 9]]
    chunks = [
        Request(prompt, lane)
        .start(cuda, 8)
        .chunk(0, len(prompt), lambda tokens: {"last_keys": last_keys(tokens)}, len(prompt))
        for lane, prompt in enumerate(prompts)
    ]
    assert cuda.step(chunks).was_captured
    expected = np.concatenate([plain_logits(tmp_path, prompt) for prompt in prompts])
    np.testing.assert_allclose(cuda.logits(), expected, rtol=0, atol=3e-4)


def test_a_long_sequence_gets_longropes_other_angles(tmp_path, small_batches):
    pytest.importorskip("pydantic")
    from greenroom import load
    from greenroom.pipeline.convert import convert
    from support.families import RECIPES
    from support.recipes import read_record

    record = read_record(name := "phi3-longrope")
    convert(RECIPES[name].write(tmp_path / "checkpoint", record), tmp_path / "package", name)
    engine = {"backend": "native", "device": "cuda", "precision": "f32", "kv_pages": 4}
    engine["prefill_chunk"] = 32
    long = record["answers"][-1]
    with load(tmp_path / "package", in_process=True, **engine) as pipe:
        result = pipe.generate(input_ids=long["input_ids"], max_tokens=2, temperature=0, logprobs=0)
    assert (result.tokens, result.captured_steps) == (long["tokens"][:2], 1)
    logprobs = [entry["logprob"] for entry in result.logprobs]
    assert logprobs == pytest.approx(long["logprobs"][:2], abs=3e-4)


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("[q * THREADS] = column[q]", "[q * THREADS] = {}", "DeltaRule was off"),
        ("(block, t) = window[t + 1]", "(block, t) = 0", "Convolve was off"),
        ("op.out.data += choice *", "op.out.data += 0 *", "Experts was off"),
    ],
    ids=["matrix", "history", "experts"],
)
def test_the_check_at_load_names_a_broken_operation(tmp_path, standin, old, new, reason):
    standin.edit_source = lambda source: source.replace(old, new)
    lowered = MIXTURE.in_miniature().lowered(tmp_path, "auto")
    with pytest.raises(DeclinedError, match=reason):
        cuda_decoder(lowered, Limits(3, 1, pages=1, batch=1), exact=True, capture=False)


def test_blocks_of_state_are_counted_against_the_budget(tmp_path, standin):
    lowered, budget = MIXTURE.in_miniature().lowered(tmp_path, "int4"), 2_600_000
    decoder = NativeDecoder(
        lowered, CudaTarget(exact=False), Limits(CONTEXT, 8, memory=budget), capture=True
    )
    decoder.executor.allocate()
    assert 1 < decoder.limits.batch < 64
    assert 0.9 * budget < sum(standin.allocations.values()) <= budget
