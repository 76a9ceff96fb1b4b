"""Encoders on the native back end, against plain ONNX Runtime."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from greenroom.kernels.cpu.library import best_library
from greenroom.kernels.cpu.target import CpuTarget
from greenroom.pipeline.backends.native.run.encoder import NativeEncoder
from greenroom.pipeline.backends.seams import DeclinedError
from greenroom.pipeline.backends.select import open_session
from greenroom.pipeline.convert import convert
from greenroom.pipeline.errors import InputError
from greenroom.pipeline.options import EngineOptions
from greenroom.pipeline.package.graph import Graph
from greenroom.pipeline.package.reader import read_package
from support import plain_ort
from support.checkpoints import write_whisper

WIDTH = 64
random = np.random.default_rng(0)


def assert_close(encoder, path, feeds, share):
    plain = plain_ort.open_session(path)
    names = [port.name for port in plain.get_outputs()]
    actual = encoder.run(feeds)
    assert list(actual) == names
    for name, wanted in zip(names, plain.run(names, feeds), strict=True):
        assert (actual[name].shape, actual[name].dtype) == (wanted.shape, wanted.dtype)
        error = np.linalg.norm(actual[name] - wanted.astype(float))
        assert error <= share * np.linalg.norm(wanted.astype(float))


@pytest.fixture(scope="module")
def tiny_whisper(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whisper")
    convert(write_whisper(folder / "checkpoint"), folder / "package", "tiny-whisper")
    return folder / "package"


@pytest.mark.parametrize(("precision", "share"), [("f32", 2e-5), ("auto", 0.03), ("int8", 0.06)])
@pytest.mark.parametrize(
    ("package", "name"), [("tiny_vlm", "vision_encoder"), ("tiny_whisper", "encoder")]
)
def test_converted_encoders(request, package, name, precision, share):
    spec = read_package(request.getfixturevalue(package))
    component = spec.components[name]
    options = EngineOptions(device="cpu", backend="native", precision=precision)
    encoder = open_session(spec, component, options).component
    assert encoder.engine.backend == "native"
    feeds = {
        name: random.uniform(-1, 1, (3, *port.shape[1:])).astype(np.float32)
        for name, port in component.inputs.items()
    }
    assert_close(encoder, component.path, feeds, share)


def write_graph(folder, body, outputs="y", dtype="float"):
    """`x` is [items, frames, WIDTH]. The weights are named for their shapes."""
    ports = ", ".join(f"{dtype}[] {name}" for name in outputs.split())
    model = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["": 23, "com.microsoft": 1]>
        encoder ({dtype}[items, frames, {WIDTH}] x) => ({ports}) {{ {body} }}"""
    )
    shapes = {"vector": [WIDTH], "square": [WIDTH] * 2, "places": [50, WIDTH]}
    shapes |= {"qkv": [WIDTH, 3 * WIDTH], "qkv_bias": [3 * WIDTH]}
    for name, shape in shapes.items():
        numbers = random.normal(name == "vector", WIDTH**-0.5, shape)
        array = numbers.astype(np.float32 if dtype == "float" else dtype)
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    onnx.save(model, folder / "encoder.onnx")
    return folder / "encoder.onnx"


def native(path):
    return NativeEncoder(Graph(path), CpuTarget(best_library(), threads=2, exact=True), "f32", 1)


def frames(count, items=2, dtype=np.float32):
    return {"x": random.standard_normal((items, count, WIDTH)).astype(dtype)}


LAYER = """
    normed = LayerNormalization(x, vector, vector)
    k = MatMul(normed, square)
    attended = Attention<q_num_heads = 4, kv_num_heads = 4>(normed, k, k)
    y = Add(x, attended)"""
WITH_PLACES = """
    normed, a, b, sum = com.microsoft.SkipLayerNormalization(x, places, vector, vector)
    attended = com.microsoft.Attention<num_heads = 2>(normed, qkv, qkv_bias)
    y = Add(sum, attended)"""


def test_the_length_may_change_from_call_to_call(tmp_path):
    path = write_graph(tmp_path, LAYER)
    encoder = native(path)
    for count in (70, 1, 300, 70):
        assert_close(encoder, path, frames(count), 2e-5)


def test_an_earlier_result_outlives_the_next_call(tmp_path):
    path, feeds = write_graph(tmp_path, LAYER), frames(40)
    encoder = native(path)
    first = encoder.run(feeds)["y"]
    encoder.run(frames(40))
    np.testing.assert_allclose(first, plain_ort.open_session(path).run(None, feeds)[0], atol=1e-4)


def test_positions_added_by_the_first_norm_and_attention_with_its_own_product(tmp_path):
    path = write_graph(tmp_path, WITH_PLACES)
    assert_close(native(path), path, frames(50), 2e-5)
    with pytest.raises(InputError, match="cannot run its layers"):
        native(path).run(frames(1))


def test_the_tail_may_mix_items_and_read_the_inputs(tmp_path):
    tail = """
        pooled = ReduceMean(y)
        shape = Shape(x)
        z = Expand(pooled, shape)"""
    path = write_graph(tmp_path, LAYER + tail, "z y")
    assert_close(native(path), path, frames(9, items=3), 1e-4)


def test_a_16_bit_graph(tmp_path):
    path = write_graph(tmp_path, LAYER, dtype="float16")
    assert_close(native(path), path, frames(33, dtype=np.float16), 5e-3)


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("(normed, k, k)", "(normed, k, k, x)", "masks"),
        ("kv_num_heads = 4", "kv_num_heads = 4, is_causal = 1", "masks"),
        ("kv_num_heads = 4", "kv_num_heads = 4, left_window_size = 3", "left_window_size=3"),
        ("kv_num_heads = 4", "kv_num_heads = 4, novelty = 1", "attribute novelty"),
        ("MatMul(normed, square)", "Softmax<axis = 1>(normed)", "more than products and norms"),
        ("LayerNormalization(x, vector, vector)", "Relu(x)", "no norm"),
        ("Attention<q_num_heads = 4, kv_num_heads = 4>", "Sum", "no attention"),
    ],
)
def test_what_it_cannot_run_is_declined(tmp_path, old, new, reason):
    with pytest.raises(DeclinedError, match=reason):
        native(write_graph(tmp_path, LAYER.replace(old, new)))
