"""Small encoders in ONNX's text form, and their comparison with plain ONNX Runtime."""

import re

import numpy as np
import onnx
from onnx import numpy_helper

from support import plain_ort

WIDTH = 48
random = np.random.default_rng(0)

_PORTS = {
    "x": f"{{dtype}}[items, frames, {WIDTH}]",
    "angles": "float[items, frames, pairs]",
    **dict.fromkeys(("first", "last", "near_first", "near_last"), "int64[items, frames]"),
}


def write_encoder(folder, body, outputs="y", dtype="float"):
    """Its inputs are those of _PORTS that it uses. Weights are named for their shapes: `w48x96`.

    A vector's numbers are near 1.
    """
    words = dict.fromkeys(re.findall(r"\w+", body))
    inputs = ", ".join(f"{port} {name}" for name, port in _PORTS.items() if name in words)
    ports = ", ".join(f"{dtype}[] {name}" for name in outputs.split())
    model = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["": 23, "com.microsoft": 1]>
        encoder ({inputs.format(dtype=dtype)}) => ({ports}) {{ {body} }}"""
    )
    for name in filter(re.compile(r"w[\dx]+").match, words):
        shape = [int(size) for size in re.findall(r"\d+", name.partition("_")[0])]
        numbers = random.normal(len(shape) == 1, shape[0] ** -0.5, shape)
        array = numbers.astype(np.float32 if dtype == "float" else dtype)
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    onnx.save(model, folder / "encoder.onnx")
    return folder / "encoder.onnx"


def mask(prefix=""):
    """`mask`, from the inputs `first` and `last`. All three names take the prefix."""
    return """
        @frames = Shape<start = 1>(@first)
        @count = Squeeze(@frames)
        @start = Constant<value = int64 {0}>()
        @step = Constant<value = int64 {1}>()
        @keys = Range(@start, @count, @step)
        @axes = Constant<value = int64[2] {1, 3}>()
        @low = Unsqueeze(@first, @axes)
        @high = Unsqueeze(@last, @axes)
        @after = GreaterOrEqual(@keys, @low)
        @before = LessOrEqual(@keys, @high)
        @is_seen = And(@after, @before)
        @seen = Constant<value = float {0}>()
        @hidden = Constant<value = float {-1e30}>()
        @mask = Where(@is_seen, @seen, @hidden)""".replace("@", prefix)


def layer(x, y, mask, size):
    """Two heads of this size, with norms, rotary, a clip, sandwich norms and a gated MLP."""
    inner = 2 * size
    return f"""
        @normed = RMSNormalization({x}, w48_@)
        @bound = Constant<value = float {{1.5}}>()
        @clipped = Clip(@normed, , @bound)
        @q = MatMul(@clipped, w48x{inner}_@q)
        @k = MatMul(@normed, w48x{inner}_@k)
        @v = MatMul(@normed, w48x{inner}_@v)
        @apart = Constant<value = int64[4] {{0, 0, 2, {size}}}>()
        @together = Constant<value = int64[3] {{0, 0, -1}}>()
        @heads = Reshape(@q, @apart)
        @normed_heads = RMSNormalization(@heads, w{size}_@q)
        @normed_q = Reshape(@normed_heads, @together)
        @turned_q = RotaryEmbedding<num_heads = 2>(@normed_q, cos, sin)
        @turned_k = RotaryEmbedding<num_heads = 2>(@k, cos, sin)
        @mixed = com.microsoft.MultiHeadAttention<num_heads = 2>(
            @turned_q, @turned_k, @v, , , {mask})
        @projected = MatMul(@mixed, w{inner}x48_@out)
        @attended = RMSNormalization(@projected, w48_@out)
        @sum = Add({x}, @attended)
        @again = RMSNormalization(@sum, w48_@again)
        @gate = MatMul(@again, w48x40_@gate)
        @up = MatMul(@again, w48x40_@up)
        @opened = Gelu(@gate)
        @gated = Mul(@opened, @up)
        @down = MatMul(@gated, w40x48_@down)
        {y} = Add(@sum, @down)""".replace("@", f"{y}_")


def windowed(size):
    """Three layers, of which the second sees whole pictures. `early` is one more way out."""
    return (
        f"cos = Cos(angles) sin = Sin(angles) {mask()} {mask('near_')}"
        + layer("x", "early", "near_mask", size)
        + layer("early", "middle", "mask", size)
        + layer("middle", "y", "near_mask", size)
    )


def convolved(attributes="group = 48, pads = [2, 0]"):
    """A causal convolution over the frames, between two layers."""
    return (
        f"cos = Cos(angles) sin = Sin(angles) {mask()} {mask('near_')}"
        + layer("x", "early", "near_mask", 16)
        + f"""
        by_channel = Transpose<perm = [0, 2, 1]>(early)
        filtered = Conv<{attributes}>(by_channel, w48x1x3, w48_bias)
        by_frame = Transpose<perm = [0, 2, 1]>(filtered)"""
        + layer("by_frame", "y", "mask", 16)
    )


def frames(count, items=2, dtype=np.float32):
    return {"x": random.standard_normal((items, count, WIDTH)).astype(dtype)}


def pictures(lengths, size, window, items=1):
    """For `windowed`: pictures of these lengths, one after another in each item."""
    count, ends = sum(lengths), np.cumsum(lengths)
    first, last = np.repeat(ends - lengths, lengths), np.repeat(ends - 1, lengths)
    near_first = first + (np.arange(count) - first) // window * window
    bounds = {"first": first, "last": last, "near_first": near_first}
    bounds["near_last"] = np.minimum(near_first + window - 1, last)
    return {
        **frames(count, items),
        "angles": random.uniform(0, 6, (items, count, size // 2)).astype(np.float32),
        **{name: np.tile(bound, (items, 1)) for name, bound in bounds.items()},
    }


def assert_close(encoder, path, feeds, share):
    plain = plain_ort.open_session(path)
    names = [port.name for port in plain.get_outputs()]
    actual = encoder.run(feeds)
    assert list(actual) == names
    for name, wanted in zip(names, plain.run(names, feeds), strict=True):
        assert (actual[name].shape, actual[name].dtype) == (wanted.shape, wanted.dtype)
        error = np.linalg.norm(actual[name] - wanted.astype(float))
        assert error <= share * np.linalg.norm(wanted.astype(float))
