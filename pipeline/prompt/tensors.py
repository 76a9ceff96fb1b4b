"""Tensors from outside the graphs, made to fit the ports that they feed."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from greenroom.kernels.arrays import Array
from greenroom.pipeline.errors import InputError, ModelError
from greenroom.pipeline.package.graph import Port
from greenroom.pipeline.package.spec import Tensors


def digest(tensors: Tensors) -> bytes:
    hasher = hashlib.sha256()
    for name, array in sorted(tensors.items()):
        hasher.update(repr((name, array.dtype.name, array.shape)).encode())
        hasher.update(array.tobytes())
    return hasher.digest()


def checked(tensors: Mapping[str, Any], ports: Mapping[str, Port]) -> Tensors:
    """A caller's tensors, which go by the ports' own names, as copies in the ports' types."""
    if unknown := [name for name in tensors if name not in ports]:
        known = ", ".join(ports) or "none"
        raise InputError(f"there is no input {unknown[0]!r}; there are: {known}")
    return {name: _checked(value, name, ports[name]) for name, value in tensors.items()}


def bound(tensors: Tensors, ports: Mapping[str, Port]) -> Tensors:
    """A processor's tensors, by port.

    Exporters rename the ports and add batch axes, but every processor makes just one tensor of
    floats and at most one other, so a port's type tells which it takes.
    """
    spare = {name: array for name, array in tensors.items() if name not in ports}
    feeds = {}
    for name, port in ports.items():
        alike = (n for n, array in spare.items() if _is_whole(array.dtype) == _is_whole(port.dtype))
        array = tensors[name] if name in tensors else spare.pop(next(alike, ""), None)
        if array is None:
            raise ModelError(f"the package's processor makes nothing for its encoder's {name}")
        array = array.reshape((1,) * (len(port.shape or ()) - array.ndim) + array.shape)
        if not port.admits(array.shape):
            made = list(array.shape)
            raise ModelError(f"the package's processor makes {made} for {name}, which is {port}")
        feeds[name] = np.ascontiguousarray(array, port.dtype)
    return feeds


def _checked(value: Any, name: str, port: Port) -> Array:
    try:
        array = np.asarray(value)
    except ValueError:
        raise InputError(f"{name} must be {port}, but its rows differ in length") from None
    if not (np.can_cast(array.dtype, port.dtype, "same_kind") and port.admits(array.shape)):
        raise InputError(f"{name} must be {port}, not {array.dtype}{list(array.shape)}")
    return array.astype(port.dtype)


def _is_whole(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biu"
