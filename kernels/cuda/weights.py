"""A plan's constants on the device."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from itertools import chain

import numpy as np

from greenroom.kernels.arrays import Array
from greenroom.kernels.cuda import abi
from greenroom.kernels.cuda.device import Device, DeviceMatrix
from greenroom.kernels.cuda.packing import Line, line_of, pack_columns, pack_entries
from greenroom.kernels.plan import Adapters, Constant, Linear, Weight, format_of
from greenroom.kernels.weights import low_rank
from greenroom.kernels.weights.blocks import Quantized


class Weights:
    """One executor's constants. The named ones live in `shared`, which outlasts it."""

    def __init__(self, device: Device, shared: dict[Hashable, DeviceMatrix]) -> None:
        self._device = device
        self._shared = shared
        self._own: dict[Hashable, DeviceMatrix] = {}

    def products(self, products: Sequence[Linear]) -> Array:
        """The first one's `abi.Matrix`. The others, of its shape, follow it in memory."""
        return self._columns([op.weights for op in products], gated=products[0].gated)

    def table(self, table: Weight) -> Array:
        if isinstance(table, Quantized):  # so a head that is tied to it shares its memory
            return self._columns([[table]], gated=False)
        line, count = Line(format_of(table), table.shape[1]), table.shape[0]
        pack = partial(pack_entries, table.array)
        return _matrix(self._get("table", [table], (count, line.nbytes), [pack]), count, line)

    def factors(self, adapters: Adapters) -> int:
        if adapters not in self._own:
            matrix = self._device.empty((1, low_rank.packed_bytes(adapters)), np.uint8)
            self._device.fill(matrix, lambda: low_rank.pack(adapters)[None])
            self._own[adapters] = matrix
        return self._own[adapters].address

    def floats(self, constant: Constant | None) -> int:
        """Its address as float32, or null."""
        if constant is None:
            return 0

        def widen() -> Array:
            return constant.array.astype(np.float32, order="C").reshape(1, -1).view(np.uint8)

        return self._get("floats", [constant], (1, 4 * constant.array.size), [widen])

    def _columns(self, sets: Sequence[Sequence[Weight]], *, gated: bool) -> Array:
        line, count = line_of(sets[0][0]), sum(weight.shape[1] for weight in sets[0])
        packers = [partial(pack_columns, weights, interleaved=gated) for weights in sets]
        form, parts = "gated" if gated else "columns", list(chain.from_iterable(sets))
        return _matrix(self._get(form, parts, (count, line.nbytes), packers), count, line)

    def _get(
        self,
        form: str,
        parts: Sequence[Weight],
        shape: tuple[int, int],
        pieces: Sequence[Callable[[], Array]],
    ) -> int:
        """The address of the pieces, each of `shape` bytes. The host holds one at a time."""
        names = [part.name for part in parts]
        store, key = (self._shared, (form, *names)) if all(names) else (self._own, (form, *parts))
        if key not in store:
            height, width = shape
            matrix = self._device.empty((len(pieces) * height, width), np.uint8)
            for number, make in enumerate(pieces):
                self._device.fill(matrix[number * height : (number + 1) * height], make)
            store[key] = matrix
        return store[key].address


def _matrix(address: int, count: int, line: Line) -> Array:
    return abi.Matrix(data=address, line_bytes=line.nbytes, lines=count, strips=line.strips)
