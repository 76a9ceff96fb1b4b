import numpy as np
import pytest
from onnx import TensorProto, helper

from greenroom.actors import wire
from greenroom.pipeline.package.reader import read_package
from support import toy_graphs

NUMERIC = [code for code in helper.get_all_tensor_dtypes() if code != TensorProto.STRING]


def every_kind_of_tensor():
    """Random bits, so that NaN payloads and negative zeros are among them."""
    rng, tensors = np.random.default_rng(0), {}
    for code in NUMERIC:
        dtype = helper.tensor_dtype_to_np_dtype(code)
        bits = rng.integers(0, 2 if dtype.kind == "b" else 256, 600 * dtype.itemsize, np.uint8)
        array = bits.view(dtype).reshape(20, 30)
        views = {
            "whole": array,
            "strided": array.T[::2],
            "empty": array[:0],
            "scalar": array[0, 0, ...],
        }
        tensors |= {f"{dtype} {name}": view for name, view in views.items()}
    return tensors


def bits(tensors):
    return {name: (array.dtype, array.shape, array.tobytes()) for name, array in tensors.items()}


def test_every_dtype_crosses_bit_for_bit():
    sent = every_kind_of_tensor()
    assert {"bool", "int32", "float16", "bfloat16"} <= {array.dtype.name for array in sent.values()}
    assert bits(wire.unpack(wire.pack(wire.unpack(wire.pack(sent))))) == bits(sent)


def test_strings_and_foreign_byte_orders_keep_their_values():
    sent = {"text": np.array([["é", ""]], object), "big": np.array([1, 258], ">i4")}
    received = wire.unpack(wire.pack(sent))
    assert {name: a.tolist() for name, a in received.items()} == {
        "text": [["é", ""]],
        "big": [1, 258],
    }


def test_parts_join_in_order_along_their_symbolic_axis(tmp_path):
    spec, name = read_package(toy_graphs.cross_attending(tmp_path / "p")), "encoder.cross_out"
    parts = [wire.pack({name: np.full((1, 1, n, 1), n)}) for n in (3, 1)]
    assert wire.unpack_tensors(spec, parts)[name].tolist() == [[[[3], [3], [3], [1]]]]


def test_other_objects_are_refused():
    with pytest.raises(TypeError, match="set cannot cross"):
        wire.pack({"x": {1}})
