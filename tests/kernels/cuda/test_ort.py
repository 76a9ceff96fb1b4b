"""The `ort` back end with its KV on the device.

Without a GPU the CPU provider plays the CUDA one, and the stand-in's memory lies in this process.
That tests greenroom's copies, bindings and waits, and nothing of the CUDA provider itself.
"""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

from generation import Generator, spec_of
from greenroom.kernels.cuda.device import Device
from greenroom.pipeline.package.graph import Graph
from standin.chip import HostChip
from standin.cupy import StandIn
from support.toy_decoder import CONTEXT, Toy
from toy_on_cuda import LIMITS, greedy, requests

onnxruntime = pytest.importorskip("onnxruntime")

from greenroom.pipeline.backends.ort import cuda, memory, session  # noqa: E402
from greenroom.pipeline.backends.ort.decoder import OrtDecoder  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:Duplicate provider")

EXACT = cuda.CudaSettings(exact=True)
TOYS = {
    "in place": Toy(),
    "in place, with freed pages": Toy(graph_windows=(5, 20)),
    "concatenated": Toy(concat_kv=True),
    "cut to a window": Toy(concat_kv=True, manifest_window=20, sinks=4),
}


@pytest.fixture
def pretend_provider(install, monkeypatch):
    monkeypatch.setattr(cuda, "PROVIDER", "CPUExecutionProvider")
    monkeypatch.setattr(session, "load_libraries", lambda: None)
    monkeypatch.setattr(memory.CudaMemory, "ort_device", "cpu")
    return install(StandIn(HostChip()))


@pytest.fixture
def real_provider(real_gpu):
    if cuda.PROVIDER not in onnxruntime.get_available_providers():
        pytest.skip("onnxruntime-gpu is not installed")


def open_toy(folder, toy, settings=EXACT):
    window = {"window": toy.manifest_window, "sinks": toy.sinks or 0}
    spec = spec_of(toy.write(folder), CONTEXT, **window)
    return OrtDecoder(spec, LIMITS, threads=1, cuda=settings)


@pytest.mark.parametrize("provider", ["pretend_provider", "real_provider"])
@pytest.mark.parametrize("toy", TOYS.values(), ids=TOYS)
def test_tokens_and_a_restart_from_the_mirrored_pages(request, tmp_path, provider, toy):
    request.getfixturevalue(provider)
    decoder, batch = open_toy(tmp_path, toy), requests(30, 55)
    assert decoder.engine.device == "cuda"
    assert Generator(decoder, toy.extras).generate(batch, 6) == greedy(batch, 6, toy)

    request = batch[1]
    decoder.release(request.lane)
    for group, pages in request.track.pages.items():
        for page in group.hidden_pages(58):
            pages[page] = -1
    decoder.step([request.chunk(58, 61, toy.extras, wanted=3)])
    expected = toy.logits(request.prompt + request.answer)[58:]
    np.testing.assert_allclose(decoder.logits(), expected, atol=1e-4)


@pytest.mark.parametrize("provider", ["pretend_provider", "real_provider"])
@pytest.mark.parametrize("toy", [*TOYS.values(), Toy(packed_qkv=True)], ids=[*TOYS, "packed"])
def test_attention_is_in_float16_which_the_provider_has(request, tmp_path, provider, toy):
    request.getfixturevalue(provider)
    decoder, [answering] = open_toy(tmp_path, toy, cuda.CudaSettings(exact=False)), requests(30)
    assert "on the CPU" not in decoder.engine.detail
    dtypes = {pool.matrix.dtype.name for pool in decoder._pool.values()}
    assert dtypes == {"float32" if toy.concat_kv else "float16"}
    Generator(decoder, toy.extras).generate([answering], 4)
    expected = toy.logits(answering.prompt + answering.answer)[-2:-1]
    np.testing.assert_allclose(decoder.logits(), expected, atol=0.03)


def test_kv_in_place_is_never_reallocated_or_downloaded(tmp_path, pretend_provider):
    generator, batch = Generator(open_toy(tmp_path, Toy()), Toy().extras), requests(20)
    generator.prefill(batch[0])
    pretend_provider.counts.clear()
    generator.step(batch)
    # Four new rows go to the pool. The logits, which ONNX Runtime allocated, count as the upload.
    assert pretend_provider.counts == {"copy": 4, "upload": 1}


def test_attention_that_is_left_on_the_cpu_is_reported(
    tmp_path, pretend_provider, monkeypatch, caplog
):
    monkeypatch.setattr(onnxruntime.InferenceSession, "get_providers", lambda _: ["Absent"])
    monkeypatch.setattr(cuda.CudaSettings, "provider", lambda _: "CPUExecutionProvider")
    monkeypatch.setattr(cuda, "PROVIDER", "Absent")
    decoder = open_toy(tmp_path, Toy())
    assert "GroupQueryAttention and MatMul on the CPU" in decoder.engine.detail
    assert decoder.engine.detail in caplog.text
    assert not pretend_provider.allocations  # so the KV stays beside it


def test_a_run_on_another_thread_waits_for_a_capture(tmp_path, pretend_provider, monkeypatch):
    run = onnxruntime.InferenceSession.run_with_iobinding

    def run_and_wait_for_the_device(*arguments):
        run(*arguments)
        pretend_provider.cuda.runtime.deviceSynchronize()

    monkeypatch.setattr(
        onnxruntime.InferenceSession, "run_with_iobinding", run_and_wait_for_the_device
    )
    encoder = session.OrtSession(
        Graph(Toy().write(tmp_path) / "embedding.onnx"), threads=1, cuda=EXACT
    )
    outputs = {}
    other = threading.Thread(
        target=lambda: outputs.update(encoder.run({"input_ids": np.array([[3]])}))
    )

    def give_the_other_thread_its_chance():
        other.start()
        other.join(0.3)

    Device().capture(give_the_other_thread_its_chance)
    other.join()
    np.testing.assert_equal(outputs, Toy().extras([3]))


def test_two_encoders_that_open_at_once_leave_stdout_alone(monkeypatch):
    both, streams = threading.Barrier(2), []

    def preload():
        with suppress(threading.BrokenBarrierError):
            both.wait(0.2)
        streams.append(sys.stdout)

    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [cuda.PROVIDER])
    monkeypatch.setattr(onnxruntime, "preload_dlls", preload, raising=False)
    before = sys.stdout
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: cuda.load_libraries(), range(2)))
    assert both.broken, "they were inside together"
    assert sys.stdout is before not in streams
