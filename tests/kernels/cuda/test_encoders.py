"""Encoders on the CUDA target, against plain ONNX Runtime."""

from functools import partial

import numpy as np
import pytest

pytest.importorskip("pydantic", reason="options and manifests need pydantic")
pytest.importorskip("onnxruntime", reason="it runs what surrounds the layers")

from greenroom.pipeline.backends import select
from greenroom.pipeline.backends.native.run import trunk
from greenroom.pipeline.backends.native.run.encoder import NativeEncoder
from greenroom.pipeline.backends.native.run.on_cuda import cuda_trunk
from greenroom.pipeline.options import EngineOptions
from greenroom.pipeline.package.graph import Graph
from greenroom.pipeline.package.reader import read_package
from support.encoders import assert_close, convolved, pictures, random, windowed, write_encoder


@pytest.fixture(autouse=True)
def small_steps(monkeypatch):
    monkeypatch.setattr(trunk, "STEP_ROWS", 80)
    monkeypatch.setattr(trunk, "_LANES", 12)


def on_cuda(path, precision="auto"):
    open_trunk = partial(cuda_trunk, exact=precision == "f32", memory=None)
    return NativeEncoder(Graph(path), open_trunk, precision, 1)


@pytest.mark.parametrize(("precision", "share"), [("f32", 2e-5), ("auto", 5e-3)])
def test_rotary_windows_and_packed_pictures(tmp_path, gpu, precision, share):
    path = write_encoder(tmp_path, windowed(72), "y early")
    encoder = on_cuda(path, precision)
    assert_close(encoder, path, pictures([9, 1, 17, 82], 72, window=10), share)


def test_a_convolution_between_layers(tmp_path, gpu):
    path = write_encoder(tmp_path, convolved())
    assert_close(on_cuda(path, "f32"), path, pictures([9, 17], 16, window=10, items=2), 2e-5)


def test_attention_that_ignores_its_ranges_gives_way(tmp_path, standin):
    standin.edit_source = lambda source: source.replace("key >= first && ", "").replace(
        "(key >= oldest || key < sinks)", "true"
    )
    path = write_encoder(tmp_path, windowed(72))
    encoder = on_cuda(path)
    [fallback] = encoder.engine.fallbacks
    assert "gave way to attend: Attend was off the reference" in fallback
    assert_close(encoder, path, pictures([9, 17], 72, window=10), 5e-3)


@pytest.fixture
def open_vision(tiny_vlm):
    spec = read_package(tiny_vlm)
    vision = spec.components["vision_encoder"]
    return vision, partial(select.open_session, spec, vision, EngineOptions(threads=1))


def test_auto_takes_it(gpu, open_vision):
    vision, open_it = open_vision
    encoder = open_it().component
    assert (encoder.engine.backend, encoder.engine.device) == ("native", "cuda")
    pixels = random.uniform(-1, 1, (2, 3, 32, 32)).astype(np.float32)
    assert_close(encoder, vision.path, {"pixel_values": pixels}, 5e-3)


def test_auto_goes_on_with_ort_when_the_card_is_full(standin, open_vision):
    standin.properties["totalGlobalMem"] = 10_000
    opened = open_vision[1]()
    assert opened.component.engine.backend == "ort"
    assert "out of memory" in opened.declined
