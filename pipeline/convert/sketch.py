"""A package from a config alone. It cannot run, but it lowers to a plan of the real one's sizes.

Its weight file is sparse, so it takes no time to write and no room on the disk.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from onnx import TensorProto

from greenroom.kernels.arrays import Array
from greenroom.pipeline.convert import finish_package, read_recipe
from greenroom.pipeline.convert.checkpoint import Checkpoint
from greenroom.pipeline.convert.quantized.choice import quantization_of, scheme_of
from greenroom.pipeline.convert.quantized.schemes import Awq, Float8, Gptq
from greenroom.pipeline.convert.weight_file import WeightFile
from greenroom.pipeline.convert.writer import WEIGHT_FILE, PackageWriter
from greenroom.pipeline.files import read_mapping
from greenroom.pipeline.options import Precision
from greenroom.pipeline.package.spec import PipelineSpec

_ANY_WEIGHT = 0.1  # which no narrower type holds, so float32 stays float32
_WRITTEN_BYTES = 1 << 16  # a vector is written whole, since a lowering may look at it


def sketch(checkpoint: Path, folder: Path, source: str) -> PipelineSpec:
    """It has the decoder and the embedding, without what a checkpoint may or may not hold."""
    recipe, config = read_recipe(checkpoint, source), read_mapping(checkpoint / "config.json")
    types = (
        place.get(key)
        for place in (config, config.get("text_config") or {})
        for key in ("dtype", "torch_dtype")
    )
    dtype = np.float32 if next(filter(None, types), None) == "float32" else ml_dtypes.bfloat16
    with _Writer(_Unread(dtype), folder, lambda _: None) as writer:
        content = recipe.model.write(writer)
    return finish_package(folder, recipe, content, source)


def precisions_of_codes(checkpoint: Path) -> tuple[Precision, ...]:
    """Those at which its sketch, which has floats, is as large as a quantised checkpoint can be.

    Integers stay as they are, MXFP4 is loaded as 8 bits, and only FP8 can be rounded again.
    """
    config = read_mapping(checkpoint / "config.json")
    match scheme_of(config, checkpoint.name):
        case Float8():
            return "int8", "int4"
        case Awq() | Gptq(bits=4):
            return ("int4",)
    return ("int8",) if quantization_of(config) else ()


class _Unread(Checkpoint):
    """It has each tensor that it is asked for, and none that it is asked about."""

    def __init__(self, dtype: type[Any]) -> None:
        self._weight = np.array(_ANY_WEIGHT, dtype)

    def __contains__(self, name: str) -> bool:
        return False

    def has_module(self, name: str) -> bool:
        return True

    def find(self, prefixes: Sequence[str], *, having: str = "") -> str:
        return prefixes[0]

    def layers(self, prefix: str, count: int) -> Iterator[str]:
        return (f"{prefix}.{number}" for number in range(count))

    def tensor(self, name: str, shape: tuple[int, ...], entry: int | None = None) -> Array:
        return np.broadcast_to(self._weight, shape if entry is None else shape[1:])

    def coded(self, name: str, shape: tuple[int, ...], entry: int | None = None) -> None:
        return None


class _Writer(PackageWriter):
    writes_encoders = False  # a MobileNet's shapes are in no config

    def _open_file(self) -> WeightFile:
        return _SparseFile(self.folder / WEIGHT_FILE, lambda _: None)


class _SparseFile(WeightFile):
    def close(self) -> None:
        self._file.truncate()
        super().close()

    def write(self, name: str, array: Array) -> TensorProto:
        if array.nbytes <= _WRITTEN_BYTES:
            return super().write_pieces(name, [array], array.shape)
        return self.write_pieces(name, [array], array.shape)

    def write_pieces(self, name: str, pieces: Iterable[Array], shape: Sequence[int]) -> TensorProto:
        start, first = self._align(), next(iter(pieces))
        self._file.write(first.flat[:1].tobytes())
        self._file.seek(start + math.prod(shape) * first.itemsize)
        return self._written(name, shape, first.dtype, start)
