"""Encoders on the native back end, against plain ONNX Runtime."""

import re
from functools import partial

import numpy as np
import pytest

from greenroom.kernels.cpu.library import best_library
from greenroom.kernels.cpu.target import CpuTarget
from greenroom.kernels.plan import Linear
from greenroom.pipeline.backends.native.compile.encoder import cut_encoder
from greenroom.pipeline.backends.native.run import trunk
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
from support.encoders import (
    assert_close,
    convolved,
    frames,
    mask,
    pictures,
    random,
    windowed,
    write_encoder,
)
from support.families import RECIPES
from support.recipes import read_record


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


def native(path, threads=2, **options):
    target = CpuTarget(best_library(), threads=threads, exact=True)
    return NativeEncoder(
        Graph(path), partial(trunk.TrunkSession, target=target, **options), "f32", 1
    )


LAYER = """
    normed = LayerNormalization(x, w48, w48)
    q = MatMul(normed, w48x48_q)
    k = MatMul(normed, w48x48_k)
    attended = Attention<q_num_heads = 4, kv_num_heads = 4>(q, k, k)
    y = Add(x, attended)"""
MASKED = mask() + LAYER.replace("(q, k, k)", "(q, k, k, mask)")
WITH_PLACES = """
    normed, a, b, sum = com.microsoft.SkipLayerNormalization(x, w50x48, w48, w48)
    attended = com.microsoft.Attention<num_heads = 2>(normed, w48x144, w144)
    y = Add(sum, attended)"""


def test_the_length_may_change_from_call_to_call(tmp_path):
    path = write_encoder(tmp_path, LAYER)
    encoder = native(path)
    for count in (70, 1, 300, 70):
        assert_close(encoder, path, frames(count), 2e-5)


def test_an_earlier_result_outlives_the_next_call(tmp_path):
    path, feeds = write_encoder(tmp_path, LAYER), frames(40)
    encoder = native(path)
    first = encoder.run(feeds)["y"]
    encoder.run(frames(40))
    np.testing.assert_allclose(first, plain_ort.open_session(path).run(None, feeds)[0], atol=1e-4)


def test_positions_added_by_the_first_norm_and_attention_with_its_own_product(tmp_path):
    path = write_encoder(tmp_path, WITH_PLACES)
    assert_close(native(path), path, frames(50), 2e-5)


def test_a_16_bit_graph(tmp_path):
    path = write_encoder(tmp_path, LAYER, dtype="float16")
    assert_close(native(path), path, frames(33, dtype=np.float16), 5e-3)


@pytest.mark.parametrize("size", [16, 72, 80])
def test_rotary_windows_and_packed_pictures(tmp_path, size):
    path = write_encoder(tmp_path, windowed(size), "y early")
    assert_close(native(path), path, pictures([600, 1, 37], size, window=50, items=2), 2e-5)


@pytest.fixture
def small_steps(monkeypatch):
    monkeypatch.setattr(trunk, "STEP_ROWS", 64)
    monkeypatch.setattr(trunk, "_LANES", 3)


@pytest.mark.parametrize("lengths", [[30, 34, 5, 1, 1, 1, 64], [9, 150, 9]], ids=str)
def test_pictures_that_take_several_steps_or_outgrow_one(tmp_path, small_steps, lengths):
    path = write_encoder(tmp_path, windowed(16), "y early")
    assert_close(native(path), path, pictures(lengths, 16, window=8), 2e-5)


@pytest.mark.parametrize(
    ("attributes", "trunks"),
    [("pads = [2, 0]", 1), ("pads = [1, 1]", 2), ("pads = [4, 0], dilations = [2]", 2)],
)
def test_a_causal_convolution_reads_across_ranges_but_not_items(tmp_path, attributes, trunks):
    path = write_encoder(tmp_path, convolved(f"group = 48, {attributes}"))
    assert sum(isinstance(part, trunk.Trunk) for part in cut_encoder(Graph(path))) == trunks
    assert_close(native(path), path, pictures([20, 1, 7], 16, window=8, items=2), 2e-5)


@pytest.mark.parametrize("name", ["gemma4", "gemma3n"])
def test_a_conformers_layers_are_one_trunk(tmp_path, name):
    convert(RECIPES[name].write(tmp_path / "checkpoint", read_record(name)), tmp_path / "p", name)
    graph = Graph(tmp_path / "p" / "audio_encoder.onnx")
    _, layers, _ = cut_encoder(graph)
    assert len(layers.ranges) == len(layers.plan.recurrent) == 2
    shape = 2, 150, graph.inputs["input_features"].shape[2]
    sounds = {
        "input_features": random.standard_normal(shape, np.float32),
        "input_features_mask": np.arange(150) < np.array([[150], [61]]),
    }
    assert_close(native(graph.path), graph.path, sounds, 2e-5)


def test_a_picture_that_outgrows_the_budget_is_refused(tmp_path, small_steps):
    encoder = native(write_encoder(tmp_path, windowed(16)), memory=2**20)
    encoder.run(pictures([64] * 20, 16, window=8))
    with pytest.raises(InputError, match="for 1,280 frames, and its memory_gib"):
        encoder.run(pictures([1280], 16, window=8))


def test_a_pictures_bits_do_not_depend_on_what_it_is_packed_with(tmp_path):
    path, packed = write_encoder(tmp_path, windowed(16)), pictures([45, 300], 16, window=20)
    alone = pictures([300], 16, window=20) | {n: packed[n][:, 45:] for n in ("x", "angles")}
    together = native(path).run(packed)["y"][:, 45:]
    np.testing.assert_array_equal(together, native(path, threads=1).run(alone)["y"])


@pytest.mark.parametrize(
    ("first", "last"),
    [
        (np.arange(600) - 280, np.arange(600) + 3),
        (np.zeros(600, int), np.array([[599], [17]])),
        (599 - np.arange(600), 610 - np.arange(600)),
    ],
    ids=["sliding", "padded", "not its own key"],
)
def test_any_ranges(tmp_path, first, last):
    path = write_encoder(tmp_path, MASKED)
    bounds = {"first": first + np.zeros((2, 600), int), "last": last + np.zeros((2, 600), int)}
    assert_close(native(path), path, frames(600) | bounds, 2e-5)


def test_padding_that_sees_nothing_spoils_no_other_frame(tmp_path):
    path, feeds = write_encoder(tmp_path, windowed(16)), pictures([20], 16, window=10)
    feeds["near_last"][:, 10:], feeds["last"][:] = -1, 9
    [expected] = plain_ort.open_session(path).run(None, feeds)
    np.testing.assert_allclose(native(path).run(feeds)["y"][:, :10], expected[:, :10], atol=1e-4)


def test_onnx_runtime_gets_neither_the_mask_nor_the_layers_weights(tmp_path):
    graph = Graph(write_encoder(tmp_path, windowed(16), "y early"))
    stem, layers = cut_encoder(graph)
    left = stem.graph(graph, {})
    assert not left.nodes("Where")
    assert all(len(weight.dims) == 1 for weight in left.initializers.values())
    assert sum(len(op.weights) for op in layers.plan.ops if isinstance(op, Linear)) == 3 * 7


@pytest.mark.parametrize(
    "tail",
    [
        "pooled = ReduceMean(y) shape = Shape(x) z = Expand(pooled, shape)",
        "shape = Constant<value = int64[3] {1, -1, 48}>() one = Reshape(y, shape) z = Relu(one)",
        "first_item = Constant<value = int64[1] {0}>() z = Gather(y, first_item)",
        "a = Constant<value = int64[1] {0}>() b = Constant<value = int64[1] {7}>()"
        "axis = Constant<value = int64[1] {1}>() z = Slice(y, a, b, axis)",
        "mixed = Softmax<axis = 1>(y) z = Add(mixed, normed)",
    ],
    ids=["pooling", "joining items", "one item", "the first frames", "the stem's tensor"],
)
def test_what_mixes_frames_or_items_is_left_to_the_tail(tmp_path, tail):
    path = write_encoder(tmp_path, f"{LAYER} {tail}", "z y")
    assert_close(native(path), path, frames(9, items=3), 1e-4)


def test_layers_go_on_after_a_node_that_does_not_lower(tmp_path):
    again = re.sub(r"\b(normed|q|k|attended|y)\b", r"\1_2", LAYER).replace("(x", "(mixed")
    path = write_encoder(tmp_path, f"{LAYER} mixed = Softmax<axis = 1>(y) {again}", "y_2")
    assert_close(native(path), path, frames(9), 2e-5)


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("k, mask)", "k, x)", "'x' is not a range of keys"),
        ("{-1e30}", "{-1}", "not a range of keys"),
        ("int64 {0}", "int64 {1}", "not a range of keys"),
        ("And(", "Or(", "not a range of keys"),
        ("= LessOrEqual", "= Less", "not a range of keys"),
        ("kv_num_heads = 4", "kv_num_heads = 4, is_causal = 1", "it is causal"),
        ("kv_num_heads = 4", "kv_num_heads = 4, left_window_size = 3", "left_window_size=3"),
        ("kv_num_heads = 4", "kv_num_heads = 4, novelty = 1", "attribute novelty"),
        ("MatMul(normed, w48x48_k)", "Softmax<axis = 1>(q)", "Softmax"),
        ("Attention<q_num_heads = 4, kv_num_heads = 4>", "Sum", "no attention"),
    ],
)
def test_what_it_cannot_run_is_declined(tmp_path, old, new, reason):
    with pytest.raises(DeclinedError, match=reason):
        native(write_encoder(tmp_path, MASKED.replace(old, new)))
