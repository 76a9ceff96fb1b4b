"""Where a component ends up for each `--device`, and what the user is told."""

import sys

import numpy as np
import pytest

from generation import Generator
from greenroom.kernels.cpu import fitting
from greenroom.kernels.cuda import probe
from greenroom.pipeline.errors import InputError, ModelError
from toy_on_cuda import TOY, greedy, requests

pytest.importorskip("pydantic", reason="options and manifests need pydantic")

from greenroom.pipeline.backends import select
from greenroom.pipeline.backends.native.run import loader, on_cuda
from greenroom.pipeline.backends.ort import cuda as ort_cuda
from greenroom.pipeline.options import EngineOptions
from greenroom.pipeline.package import packed
from greenroom.pipeline.package.reader import read_package
from support import plain_ort
from support.checkpoints import TOKEN_IDS


@pytest.fixture
def open_toy(tmp_path, small_batches):
    spec = read_package(TOY.write(tmp_path))
    return lambda **options: select.open_decoder(spec, EngineOptions(threads=1, **options))


@pytest.fixture
def without_provider(monkeypatch):
    """ONNX Runtime lists the provider, fails to load it, and carries on with the CPU."""
    monkeypatch.setattr("greenroom.pipeline.backends.ort.session.load_libraries", lambda: None)
    monkeypatch.setattr(ort_cuda.CudaSettings, "provider", lambda _: "CPUExecutionProvider")


@pytest.mark.parametrize(
    ("options", "device"),
    [
        ({}, "cuda"),
        ({"device": "cpu"}, "cpu"),
        ({"device": "cuda", "components": {"decoder": {"gpu_share": 0}}}, "cpu"),
    ],
    ids=str,
)
def test_the_device_follows_the_options(standin, open_toy, options, device):
    opened = open_toy(prefill_chunk=32, **options)
    engine = opened.component.engine
    assert (engine.backend, engine.device, opened.declined) == ("native", device, None)
    assert Generator(opened.component, TOY.extras).generate(requests(30), 4) == greedy(
        requests(30), 4
    )


def test_weights_are_quantised_once(standin, open_toy, tmp_path, monkeypatch):
    def logits():
        cuda = Generator(open_toy(precision="int4", prefill_chunk=8).component, TOY.extras)
        cuda.prefill(*requests(5))
        return cuda.decoder.logits()

    monkeypatch.setattr(on_cuda, "check", lambda *_: None)
    monkeypatch.setattr(packed, "home", lambda: tmp_path / "decoder.onnx")  # no folder fits in it
    without_cache = logits()
    monkeypatch.setattr(packed, "home", lambda: tmp_path / "home")
    np.testing.assert_equal(logits(), without_cache)
    monkeypatch.setattr(fitting, "fit", lambda *_: pytest.fail("it quantised again"))
    np.testing.assert_equal(logits(), without_cache)


def test_a_larger_card_takes_longer_chunks_unless_told_otherwise(standin, open_toy, monkeypatch):
    standin.properties |= {"multiProcessorCount": 132, "totalGlobalMem": 80 << 30}
    monkeypatch.setattr(loader, "cuda_decoder", lambda _, limits, **options: limits)
    assert open_toy().component.chunk == 2048
    assert open_toy(prefill_chunk=100).component.chunk == 100
    assert open_toy(device="cpu").component.limits.chunk == 256


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_kv_in_8_bits_is_chosen_by_an_option(standin, open_toy, device):
    decoder = open_toy(device=device, kv_precision="int8", prefill_chunk=24).component
    assert (decoder.engine.backend, decoder.engine.fallbacks) == ("native", ())
    assert {keys.dtype.name for keys, _ in decoder.executor.pools.values()} == {"int8"}
    [request] = requests(30)
    Generator(decoder, TOY.extras).generate([request], 4)
    expected = TOY.logits(request.prompt + request.answer)[-2:-1]
    np.testing.assert_allclose(decoder.logits(), expected, atol=0.1)


def test_a_memory_budget_holds_on_the_cpu_too(open_toy):
    def pool_bytes(gib):
        decoder = open_toy(device="cpu", components={"decoder": {"memory_gib": gib}}).component
        return sum(half.nbytes for halves in decoder.executor.pools.values() for half in halves)

    assert pool_bytes(3 / 1024) - pool_bytes(2 / 1024) == pytest.approx(1 << 20, rel=0.02)
    with pytest.raises(InputError, match="memory_gib"):
        pool_bytes(1e-5)


def test_a_picture_model_runs_on_the_device(standin, tiny_vlm, small_batches):
    spec = read_package(tiny_vlm)
    options = EngineOptions(device="cuda", precision="f32", prefill_chunk=32)
    embedding = spec.components["embedding"]
    session = select.open_session(spec, embedding, options).component
    decoder = select.open_decoder(spec, options).component
    assert (session.engine.device, decoder.engine.device, decoder.embeds_tokens) == (
        "cuda",
        "cuda",
        True,
    )

    [request], model = requests(30), plain_ort.Model(tiny_vlm)
    request.prompt[3:7] = [TOKEN_IDS["<image>"]] * 4
    pixels = {
        "vision_encoder.pixel_values": TOY.weights["cos"]
        .reshape(-1)[:1024]
        .repeat(3)
        .reshape(1, 3, 32, 32)
    }
    features = {"vision_encoder.image_features": model._image_features(pixels)}
    cuda = Generator(decoder, lambda tokens: session.run(spec.feeds(embedding, tokens, features)))
    assert cuda.generate([request], 4) == [plain_ort.greedy(tiny_vlm, request.prompt, 4, pixels)]


def no_driver(standin, monkeypatch):
    monkeypatch.setattr(probe, "has_driver", lambda: False)


def no_cupy(standin, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr(probe, "cupy", lambda: __import__("cupy"))


def no_gpu(standin, monkeypatch):
    standin.cuda.runtime.getDeviceCount = lambda: 0


def old_gpu(standin, monkeypatch):
    standin.properties |= {"major": 7, "minor": 5}


def no_headers(standin, monkeypatch):
    def fail(source):
        raise RuntimeError("Failed to find CUDA headers.")

    standin.edit_source = fail


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (no_driver, "no NVIDIA driver"),
        (no_cupy, "CuPy is not installed"),
        (no_gpu, "no GPU is visible"),
        (old_gpu, "sm_75.* is too old"),
        (no_headers, "Failed to find CUDA headers"),
    ],
)
def test_cuda_names_what_is_missing_and_auto_says_so(
    standin, monkeypatch, open_toy, caplog, spoil, reason
):
    spoil(standin, monkeypatch)
    with pytest.raises(InputError, match=f"decoder cannot run on CUDA: .*{reason}"):
        open_toy(device="cuda")
    assert open_toy().component.engine.device == "cpu"
    assert ("decoder runs on the CPU" in caplog.text) == (spoil is not no_driver)


@pytest.mark.filterwarnings("ignore:Duplicate provider")
def test_a_provider_that_does_not_load_never_means_a_silent_cpu(
    standin, without_provider, open_toy, caplog
):
    with pytest.raises(InputError, match="CUDA provider did not start"):
        open_toy(device="cuda", backend="ort")
    assert open_toy(backend="ort").component.engine.device == "cpu"
    assert "decoder runs on the CPU: ONNX Runtime's CUDA provider" in caplog.text


def test_missing_libraries_are_named(standin, open_toy, monkeypatch):
    report = "Failed to load libcublas.so.13: cannot open shared object file"
    monkeypatch.setattr(ort_cuda.ort, "get_available_providers", lambda: [ort_cuda.PROVIDER])
    monkeypatch.setattr(ort_cuda.ort, "preload_dlls", lambda: print(report))
    with pytest.raises(InputError, match=r"cannot load libcublas\.so\.13: pip install"):
        open_toy(device="cuda", backend="ort")


@pytest.mark.filterwarnings("ignore:Duplicate provider")
def test_a_failed_check_gives_its_reason_and_its_memory_back(standin, without_provider, open_toy):
    standin.edit_source = lambda source: source.replace("? sin : -sin", "? -sin : -sin")
    opened = open_toy()
    assert opened.component.engine.backend == "ort"
    assert "off the reference" in opened.declined
    assert standin.free_bytes() == standin.properties["totalGlobalMem"]
    with pytest.raises(ModelError, match=r"native declines decoder: .*off the reference"):
        open_toy(backend="native")


def test_a_kernel_that_faults_at_load_leaves_the_cpu_and_the_reason(standin, open_toy, caplog):
    standin.edit_source = lambda source: source.replace(
        "best_bids + number", "best_bids + number - 1"
    )
    opened = open_toy()
    assert (opened.component.engine.backend, opened.component.engine.device) == ("ort", "cpu")
    assert "heap-buffer-overflow" in opened.declined
    assert "decoder runs on the CPU: the CUDA target failed" in caplog.text
