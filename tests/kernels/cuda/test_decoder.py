"""Whole models through the real host code, against the CPU target and a NumPy model."""

from dataclasses import replace

import numpy as np
import pytest

from generation import Generator, Request, spec_of
from greenroom.kernels.cpu.library import Library, best_library
from greenroom.kernels.cpu.target import CpuTarget
from greenroom.kernels.cuda.device import Device
from greenroom.pipeline.backends.native.run.decoder import NativeDecoder
from greenroom.pipeline.backends.native.run.on_cuda import cuda_session
from greenroom.pipeline.backends.seams import Limits
from support.c_builds import compile_library
from support.toy_decoder import CONTEXT, VOCABULARY, Toy
from toy_on_cuda import LIMITS, TOY, greedy, lowered, on_cuda, requests, unchecked

pytestmark = pytest.mark.usefixtures("gpu")

both_routes = pytest.mark.parametrize("routed", [False, True], ids=["embedding inside", "routed"])


@pytest.fixture(scope="module")
def on_cpu(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cpu")
    library = best_library() or Library(
        "portable", compile_library("portable", folder / "c.so", [])
    )
    target = CpuTarget(library, threads=1, exact=True)
    return Generator(NativeDecoder(lowered(folder), target, LIMITS, capture=True), TOY.extras)


def fill_pools(decoder, value):
    device = Device()
    decoder.logits()  # waits for the decoder's own stream
    for pool in (half for halves in decoder.executor.pools.values() for half in halves):
        device.copy(pool, np.full(pool.shape, value, pool.dtype))
    device.wait()


@pytest.mark.parametrize(  # every pair of settings meets once
    ("routed", "capture", "exact"),
    [(False, True, False), (False, False, True), (True, True, True), (True, False, False)],
    ids=["inside-captured-auto", "inside-eager-f32", "routed-captured-f32", "routed-eager-auto"],
)
def test_one_request_then_another_then_a_padded_batch(tmp_path, on_cpu, routed, capture, exact):
    cuda = on_cuda(tmp_path, routed=routed, capture=capture, exact=exact)
    assert (cuda.decoder.engine.device, cuda.decoder.embeds_tokens) == ("cuda", not routed)
    assert cuda.captured_steps == 0
    for turn, lengths in enumerate([[30], [30], [30, 5, 45]], 1):
        answers = cuda.generate(requests(*lengths, seed=turn), 4)
        assert answers == on_cpu.generate(requests(*lengths, seed=turn), 4)
        assert answers == greedy(requests(*lengths, seed=turn), 4)
        assert (cuda.captured_steps, cuda.eager_steps) == (
            3 * turn * capture,
            3 * turn * (not capture),
        )


@pytest.mark.parametrize("lengths", [(20, 2, 1), (90, 1, 9)], ids=["captured", "eager"])
def test_prompts_and_running_answers_share_a_step(tmp_path, lengths):
    cuda, batch = unchecked(tmp_path, limits=replace(LIMITS, chunk=100)), requests(*lengths, 30)
    *prompts, running = batch
    cuda.prefill(running, 96)
    chunks = [r.start(cuda.decoder, 96).chunk(0, len(r.prompt), TOY.extras) for r in prompts]
    outcome = cuda.decoder.step([chunks[0], running.chunk(30, 31), *chunks[1:]])
    assert outcome.was_captured == (sum(lengths) < 64)
    expected = [TOY.logits(r.prompt + r.answer)[-1] for r in (prompts[0], running, *prompts[1:])]
    np.testing.assert_allclose(cuda.decoder.logits(), expected, atol=0.03)


def test_the_tokens_depend_on_the_kv(tmp_path):
    cuda, [request] = unchecked(tmp_path), requests(30, seed=1)
    [expected] = greedy([request], 4)
    cuda.prefill(request)
    fill_pools(cuda.decoder, 0)
    for _ in range(3):
        cuda.step([request])
    assert request.answer[0] == expected[0]
    assert request.answer != expected


@pytest.mark.parametrize("port", ["inputs_embeds", "extra"])
def test_every_routed_tensor_is_refreshed_on_each_replay(tmp_path, on_cpu, port):
    cuda, [request], seen = unchecked(tmp_path, routed=True, exact=True), requests(1), []
    for token in (3, 4):

        def extras(_, token=token):
            return TOY.extras([0]) | {port: TOY.extras([token])[port]}

        for decoder in (cuda.decoder, on_cpu.decoder):
            assert decoder.step([request.start(decoder).chunk(0, 1, extras)]).was_captured
        seen.append(cuda.decoder.logits())
        np.testing.assert_allclose(seen[-1], on_cpu.decoder.logits(), atol=1e-4)
    assert np.abs(seen[0] - seen[1]).max() > 0.1


def test_draws_at_a_temperature_are_the_cpu_targets(tmp_path, on_cpu):
    answers = unchecked(tmp_path, exact=True).generate(requests(7, 29, temperature=1.5), 8)
    assert answers == on_cpu.generate(requests(7, 29, temperature=1.5), 8)
    assert answers != greedy(requests(7, 29), 8)


@both_routes
def test_nan_in_padding_rows_and_fresh_pages_touches_no_real_row(tmp_path, routed):
    cuda, batch = unchecked(tmp_path, routed=routed), requests(30, 5, 45)
    fill_pools(cuda.decoder, np.nan)
    for request in batch:
        cuda.prefill(request)
    executor = cuda.decoder.executor
    executor.records["inputs"], executor.records["segment"]["lane"][3:] = np.nan, 2**30
    for _ in range(3):
        cuda.step(batch)
    assert cuda.captured_steps == 3
    assert [request.answer for request in batch] == greedy(batch, 4)


def test_a_capture_among_live_sequences_advances_none_of_them(tmp_path):
    cuda, batch = unchecked(tmp_path), requests(30, 5, 45)
    for request in batch:
        cuda.prefill(request)
    for rows in (1, 2, 3, 2, 1):  # each of the first three is a new bucket
        cuda.step(batch[:rows])
    assert cuda.captured_steps == 5
    assert [r.answer for r in batch] == [greedy([r], len(r.answer))[0] for r in batch]


def test_chunks_that_read_nothing_back_do_not_overtake_their_uploads(tmp_path):
    decoder, [request] = unchecked(tmp_path, exact=True).decoder, requests(60)
    request.start(decoder)
    for start in (0, 20):
        decoder.step([request.chunk(start, start + 20, TOY.extras, wanted=0)])
    decoder.step([request.chunk(40, 60, TOY.extras, wanted=20)])
    np.testing.assert_allclose(decoder.logits(), TOY.logits(request.prompt)[40:], atol=1e-4)


@pytest.mark.parametrize(
    "toy",
    [Toy(packed_qkv=True, interleaved=True, skip_norms=True), Toy(graph_windows=(5, 40))],
    ids=str,
)
def test_a_long_sequence_never_needs_another_capture(tmp_path, toy):
    cuda = on_cuda(tmp_path, toy=toy, exact=True)
    [request] = requests(60)
    assert cuda.generate([request], 75, length=160) == greedy([request], 75, toy)
    assert cuda.eager_steps == 0


@pytest.mark.parametrize(
    "limits", [Limits(2, 1, 1, batch=3), Limits(CONTEXT, 256, 1, batch=64)], ids=["least", "most"]
)
def test_the_check_at_load_fits_any_limits(tmp_path, limits):
    cuda, request = on_cuda(tmp_path, limits=limits), Request([7])
    assert cuda.generate([request], 2, length=2) == greedy([request], 2)
    assert cuda.decoder.why_eager is None


def test_the_embedding_alone_runs_on_the_device(tmp_path):
    spec = spec_of(TOY.write(tmp_path), CONTEXT)
    session = cuda_session(spec, spec.components["embedding"], exact=False)
    assert session.engine.device == "cuda"
    for count in (1, 300):
        tokens = np.arange(count) % VOCABULARY
        np.testing.assert_equal(session.run({"input_ids": tokens[None]}), TOY.extras(tokens))
