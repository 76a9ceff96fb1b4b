"""Weights that come quantised, against plain ONNX Runtime."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from greenroom.kernels.cpu.library import best_library
from greenroom.kernels.cpu.target import CpuTarget
from greenroom.kernels.plan import Plan
from greenroom.kernels.step import Segment
from greenroom.kernels.storage import Capacity
from greenroom.pipeline.backends.native.compile.walk import Lowering, per_token_input
from greenroom.pipeline.backends.seams import DeclinedError
from greenroom.pipeline.package.graph import Graph
from support import plain_ort

LINES = 37
random = np.random.default_rng(0)


def weights(bits, block, depth, *, zeros):
    blocks = -(-depth // block)
    return {
        "codes": random.integers(0, 256, (LINES, blocks, block * bits // 8), np.uint8),
        "scales": random.standard_normal((LINES, blocks), np.float32) / 2**bits,
        "zeros": random.integers(0, 256, (LINES, -(-blocks * bits // 8)), np.uint8)
        if zeros
        else None,
    }


def write(folder, operator, inputs, x, arrays, **attributes):
    arrays = {name: array for name, array in arrays.items() if array is not None}
    names = [name if name in {"x", *arrays} else "" for name in inputs.split()]
    code = helper.np_dtype_to_tensor_dtype(x.dtype)
    graph = helper.make_graph(
        [helper.make_node(operator, names, ["y"], domain="com.microsoft", **attributes)],
        "quantised",
        [helper.make_tensor_value_info("x", code, x.shape)],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(array, name) for name, array in arrays.items()],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), folder / "model.onnx")
    return folder / "model.onnx"


def write_product(folder, x, bits, block, arrays):
    sizes = {"bits": bits, "block_size": block, "K": x.shape[2], "N": LINES}
    return write(folder, "MatMulNBits", "x codes scales zeros groups bias", x, arrays, **sizes)


def run_native(path, x, *, exact=True):
    graph, rows = Graph(path), x.shape[1]
    value = per_token_input("x", graph.inputs["x"])
    lowering = Lowering(graph, {"x": value})
    y = lowering.outputs(["y"])["y"].rows
    plan = Plan({"x": value.rows}, {"y": y}, tuple(lowering.ops))
    executor = CpuTarget(best_library(), threads=1, exact=exact).load(plan, Capacity(rows))
    segment = Segment(0, 0, rows, inputs={"x": x.reshape(rows, -1)})
    executor.run(plan.body, executor.begin([segment]))
    return executor.read(y, rows)


def check(path, x, share, **options):
    [[wanted]] = plain_ort.open_session(path).run(None, {"x": x})
    actual = run_native(path, x, **options)
    np.testing.assert_allclose(actual, wanted, rtol=0, atol=share * np.abs(wanted).max())


@pytest.mark.parametrize("zeros", [False, True])
@pytest.mark.parametrize(("block", "depth"), [(32, 96), (32, 50), (128, 300), (256, 256)])
@pytest.mark.parametrize("bits", [4, 8])
def test_products(tmp_path, bits, block, depth, zeros):
    x = random.standard_normal((1, 9, depth), np.float32)
    bias = random.standard_normal(LINES, np.float32) if zeros else None
    path = write_product(
        tmp_path, x, bits, block, weights(bits, block, depth, zeros=zeros) | {"bias": bias}
    )
    check(path, x, 1e-5)
    check(path, x, 0.01, exact=False)


@pytest.mark.parametrize("zeros", [False, True])
@pytest.mark.parametrize(("block", "depth"), [(32, 96), (64, 128)])
@pytest.mark.parametrize("bits", [4, 8])
def test_tables(tmp_path, bits, block, depth, zeros):
    x, arrays = random.integers(-LINES, LINES, (1, 20)), weights(bits, block, depth, zeros=zeros)
    arrays["codes"] = arrays["codes"].reshape(LINES, -1)
    sizes = {"bits": bits, "block_size": block}
    check(
        write(tmp_path, "GatherBlockQuantized", "codes x scales zeros", x, arrays, **sizes), x, 1e-6
    )


@pytest.mark.parametrize(
    ("bits", "block", "changes", "reason"),
    [
        (2, 32, {}, "2-bit"),
        (4, 16, {}, "blocks of 16"),
        (4, 32, {"zeros": np.ones((LINES, 2), np.float32)}, "must be integers"),
        (4, 32, {"zeros": np.ones(3, np.uint8)}, "bad zero points"),
        (4, 32, {"scales": np.ones(3, np.float32)}, "bad scales"),
        (4, 32, {"codes": np.ones((LINES, 1, 16), np.uint8)}, "do not fit"),
        (4, 32, {"groups": np.zeros(64, np.int32)}, "reordered"),
    ],
)
def test_other_layouts_are_declined(tmp_path, bits, block, changes, reason):
    x = np.ones((1, 1, 64), np.float32)
    path = write_product(tmp_path, x, bits, block, weights(bits, block, 64, zeros=False) | changes)
    with pytest.raises(DeclinedError, match=reason):
        run_native(path, x)
