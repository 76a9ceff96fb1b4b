"""Messages between the driver and the actors: msgpack, with tensors bit for bit."""

from collections.abc import Iterable
from typing import Any

import msgpack
import numpy as np
from onnx import TensorProto, helper

from greenroom.kernels.arrays import Array
from greenroom.pipeline.decode.inputs import join_parts
from greenroom.pipeline.errors import GreenroomError, one_line
from greenroom.pipeline.package.spec import PipelineSpec, Tensors

Message = dict[str, Any]

_TENSOR = 1  # an extension type: [ONNX element type, shape, data]


def pack(message: Message) -> bytes:
    data: bytes = msgpack.packb(message, default=_pack_tensor)
    return data


def unpack(data: bytes) -> Message:
    """Tensors are read-only."""
    try:
        message = msgpack.unpackb(data, ext_hook=_unpack_tensor, strict_map_key=False)
        if not isinstance(message, dict):
            raise ValueError("it is not a map")
    except (ValueError, TypeError, KeyError) as error:
        raise GreenroomError(f"a message between actors is damaged: {one_line(error)}") from error
    return message


def unpack_tensors(spec: PipelineSpec, parcels: Iterable[bytes]) -> Tensors:
    return join_parts(spec, map(unpack, parcels))


def _pack_tensor(value: object) -> msgpack.ExtType:
    if not isinstance(value, np.ndarray):
        raise TypeError(f"a {type(value).__name__} cannot cross the wire")
    if value.dtype.kind in "OU":
        content = [TensorProto.STRING, value.shape, value.ravel().tolist()]
    else:
        native = value.astype(value.dtype.newbyteorder("="), copy=False)
        content = [helper.np_dtype_to_tensor_dtype(native.dtype), value.shape, native.tobytes()]
    return msgpack.ExtType(_TENSOR, msgpack.packb(content))


def _unpack_tensor(code: int, payload: bytes) -> Array:
    if code != _TENSOR:
        raise ValueError(f"unknown extension type {code}")
    element_type, shape, data = msgpack.unpackb(payload)
    if element_type == TensorProto.STRING:
        return np.array(data, object).reshape(shape)
    return np.frombuffer(data, helper.tensor_dtype_to_np_dtype(element_type)).reshape(shape)
