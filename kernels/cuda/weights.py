"""A plan's constants on the device."""

from collections.abc import Callable, Hashable, Sequence

import numpy as np

from greenroom.kernels.blocks import Quantized
from greenroom.kernels.cuda import abi
from greenroom.kernels.cuda.device import Device, DeviceMatrix
from greenroom.kernels.cuda.packing import Line, line_of, pack_columns, pack_entries
from greenroom.kernels.plan import Array, Constant, Weight, format_of


class Weights:
    """One executor's constants. The named ones live in `shared`, which outlasts it."""

    def __init__(self, device: Device, shared: dict[Hashable, DeviceMatrix]) -> None:
        self._device = device
        self._shared = shared
        self._own: dict[Hashable, DeviceMatrix] = {}

    def columns(self, weights: Sequence[Weight], *, gated: bool = False) -> Array:
        """An `abi.Matrix`, as is a table."""
        line, count = line_of(weights[0]), sum(weight.shape[1] for weight in weights)
        form, shape = "gated" if gated else "columns", (count, line.nbytes)
        lines = self._get(form, weights, shape, lambda: pack_columns(weights, interleaved=gated))
        return _matrix(lines, line)

    def table(self, table: Weight) -> Array:
        if isinstance(table, Quantized):  # so a head that is tied to it shares its memory
            return self.columns([table])
        line = Line(format_of(table), table.shape[1])
        shape = table.shape[0], line.nbytes
        return _matrix(self._get("table", [table], shape, lambda: pack_entries(table.array)), line)

    def floats(self, constant: Constant | None) -> int:
        """Its address as float32, or null."""
        if constant is None:
            return 0

        def widen() -> Array:
            return constant.array.astype(np.float32, order="C").reshape(1, -1).view(np.uint8)

        return self._get("floats", [constant], (1, 4 * constant.array.size), widen).address

    def _get(
        self, form: str, parts: Sequence[Weight], shape: tuple[int, int], make: Callable[[], Array]
    ) -> DeviceMatrix:
        names = [part.name for part in parts]
        store, key = (self._shared, (form, *names)) if all(names) else (self._own, (form, *parts))
        if key not in store:
            matrix = self._device.empty(shape, np.uint8)
            self._device.fill(matrix, make)
            store[key] = matrix
        return store[key]


def _matrix(lines: DeviceMatrix, line: Line) -> Array:
    count = lines.shape[0]
    return abi.Matrix(data=lines.address, line_bytes=line.nbytes, lines=count, strips=line.strips)
