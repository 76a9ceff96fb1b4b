"""The file of a package's weights. No tensor is ever in memory whole unless it came so."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from greenroom.kernels.arrays import Array

_ALIGNMENT = 64
_PIECE_BYTES = 64 << 20
_TILE = 256  # lines that are transposed together, so that they stay in the processor's cache


class WeightFile:
    """`advance` is told the size of each piece, once that is written."""

    def __init__(self, path: Path, advance: Callable[[int], object]) -> None:
        self._location = path.name
        self._file = path.open("wb")
        self._advance = advance

    def close(self) -> None:
        self._file.close()

    def write(self, name: str, array: Array) -> TensorProto:
        if array.ndim == 2 and array.strides[0] < array.strides[1]:
            return self._write_transposed(name, array)
        return self.write_pieces(name, pieces_of(array), array.shape)

    def write_pieces(self, name: str, pieces: Iterable[Array], shape: Sequence[int]) -> TensorProto:
        """One after another, and in the type of the first."""
        start, dtype = self._align(), None
        for piece in pieces:
            dtype = piece.dtype if dtype is None else dtype
            self._file.write(np.ascontiguousarray(piece, dtype).view(np.uint8).data)
            self._advance(piece.nbytes)
        return self._written(name, shape, np.dtype(dtype), start)

    def _write_transposed(self, name: str, matrix: Array) -> TensorProto:
        """Its source is read once and in order, and each piece is spread over the file's rows."""
        start, done = self._align(), 0
        bits = np.dtype(f"u{matrix.itemsize}")  # NumPy moves integers faster than bfloat16
        for lines in pieces_of(matrix.T.view(bits)):
            piece = np.empty(lines.shape[::-1], bits)
            for first in range(0, len(lines), _TILE):
                piece[:, first : first + _TILE] = lines[first : first + _TILE].T
            for number, row in enumerate([piece] if piece.shape == matrix.shape else piece):
                self._file.seek(start + (number * matrix.shape[1] + done) * matrix.itemsize)
                self._file.write(row.data)
            done += len(lines)
            self._advance(piece.nbytes)
        return self._written(name, matrix.shape, matrix.dtype, start)

    def _align(self) -> int:
        self._file.write(bytes(-self._file.tell() % _ALIGNMENT))
        return self._file.tell()

    def _written(
        self, name: str, shape: Sequence[int], dtype: np.dtype[Any], start: int
    ) -> TensorProto:
        place = {"location": self._location, "offset": start, "length": self._file.tell() - start}
        return TensorProto(
            name=name,
            dims=shape,
            data_type=helper.np_dtype_to_tensor_dtype(dtype),
            data_location=TensorProto.EXTERNAL,
            external_data=[{"key": key, "value": str(value)} for key, value in place.items()],
        )


def pieces_of(array: Array) -> list[Array]:
    """Views, along the first axis."""
    step = max(1, _PIECE_BYTES * len(array) // max(1, array.nbytes))
    return np.split(array, range(step, len(array), step))
