"""A plan's constants on the device."""

from collections.abc import Callable, Hashable

import numpy as np

from greenroom.kernels.cuda.device import Device, DeviceMatrix
from greenroom.kernels.cuda.tiling import in_octets, pairs_of
from greenroom.kernels.plan import Array, Constant, Linear, Weight

_SLAB = 64  # transposing so few rows at a time stays in the cache


def pack(op: Linear) -> Array:
    """The lines of `csrc/linear.cuh`: [2 * pairs, depth], padded with zeros."""
    bits = np.dtype(f"u{np.dtype(op.format).itemsize}")  # NumPy moves integers faster than bfloat16
    lines = np.zeros((2 * pairs_of(op), in_octets(op.x.width)), bits)
    first = 0
    for weight in op.weights:
        assert isinstance(weight, Constant)
        matrix = weight.array.view(bits)
        depth, width = matrix.shape
        own = lines[first::2, :depth] if op.gated else lines[first : first + width, :depth]
        for k in range(0, depth, _SLAB):
            own[:, k : k + _SLAB] = matrix[k : k + _SLAB].T
        first += 1 if op.gated else width
    return lines


class Weights:
    """One executor's constants. The named ones live in `shared`, which outlasts it."""

    def __init__(self, device: Device, shared: dict[Hashable, DeviceMatrix]) -> None:
        self._device = device
        self._shared = shared
        self._own: dict[Hashable, DeviceMatrix] = {}

    def lines(self, op: Linear) -> DeviceMatrix:
        return self._get("gated" if op.gated else "lines", op.weights, lambda: pack(op))

    def table(self, constant: Constant) -> DeviceMatrix:
        return self._get("table", (constant,), lambda: constant.array)

    def floats(self, constant: Constant) -> DeviceMatrix:
        return self._get("floats", (constant,), lambda: constant.array.astype(np.float32).ravel())

    def _get(self, form: str, parts: tuple[Weight, ...], make: Callable[[], Array]) -> DeviceMatrix:
        names = tuple(part.name for part in parts)
        store, key = (self._shared, (form, names)) if all(names) else (self._own, (form, parts))
        if key not in store:
            store[key] = self._device.put(make())
        return store[key]
