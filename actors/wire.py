"""Messages between the driver and the actors: msgpack, with tensors bit for bit.

Tensors' numbers follow the msgpack, so they are copied once when packed and never when unpacked.
"""

import math
from collections.abc import Iterable
from functools import partial
from typing import Any

import msgpack
import numpy as np
from onnx import TensorProto, helper

from greenroom.kernels.arrays import Array
from greenroom.pipeline.decode.inputs import join_parts
from greenroom.pipeline.errors import GreenroomError, one_line
from greenroom.pipeline.package.spec import PipelineSpec, Tensors

Message = dict[str, Any]

_TENSOR = 1  # an extension type: [ONNX element type, shape, strings or where its numbers begin]
_LENGTH_BYTES = 4  # a message opens with the length of its msgpack
_ALIGNMENT = 16


def pack(message: Message) -> bytes:
    numbers: list[bytes | memoryview] = []

    def describe(value: object) -> msgpack.ExtType:
        if not isinstance(value, np.ndarray):
            raise TypeError(f"a {type(value).__name__} cannot cross the wire")
        if value.dtype.kind in "OU":
            content = [TensorProto.STRING, value.shape, value.ravel().tolist()]
        else:
            flat = np.ascontiguousarray(value, value.dtype.newbyteorder("=")).reshape(-1)
            element_type = helper.np_dtype_to_tensor_dtype(flat.dtype)
            content = [element_type, value.shape, sum(map(len, numbers))]
            numbers.extend([flat.view(np.uint8).data, _padding(flat.nbytes)])
        return msgpack.ExtType(_TENSOR, msgpack.packb(content))

    body = msgpack.packb(message, default=describe)
    head = len(body).to_bytes(_LENGTH_BYTES, "little") + body
    return b"".join([head, _padding(len(head)), *numbers])


def unpack(data: bytes) -> Message:
    """Tensors are read-only views of `data`."""
    end = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES], "little")
    view = memoryview(data)
    tensor = partial(_unpack_tensor, view[end + len(_padding(end)) :])
    try:
        message = msgpack.unpackb(view[_LENGTH_BYTES:end], ext_hook=tensor, strict_map_key=False)
        if not isinstance(message, dict):
            raise ValueError("it is not a map")
    except (ValueError, TypeError, KeyError, OverflowError) as error:
        raise GreenroomError(f"a message between actors is damaged: {one_line(error)}") from error
    return message


def unpack_tensors(spec: PipelineSpec, parcels: Iterable[bytes]) -> Tensors:
    return join_parts(spec, map(unpack, parcels))


def _padding(length: int) -> bytes:
    return bytes(-length % _ALIGNMENT)


def _unpack_tensor(numbers: memoryview, code: int, payload: bytes) -> Array:
    if code != _TENSOR:
        raise ValueError(f"unknown extension type {code}")
    element_type, shape, content = msgpack.unpackb(payload)
    if element_type == TensorProto.STRING:
        return np.array(content, object).reshape(shape)
    dtype = helper.tensor_dtype_to_np_dtype(element_type)
    return np.frombuffer(numbers, dtype, math.prod(map(int, shape)), offset=content).reshape(shape)
