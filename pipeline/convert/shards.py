"""A checkpoint's safetensors files. Tensors are mapped, so they take no memory of our own."""

import json
import mmap
from collections.abc import Collection, Iterator
from math import prod
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike
from safetensors import SafetensorError, safe_open

from greenroom.kernels.arrays import Array
from greenroom.pipeline.errors import ModelError, one_line
from greenroom.pipeline.files import is_file, read_mapping

SINGLE_FILE, INDEX = "model.safetensors", "model.safetensors.index.json"
FLOATS, FLOAT8 = ("F32", "F16", "BF16"), ("F8_E4M3", "F8_E5M2")
_DTYPES: dict[str, DTypeLike] = {
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E8M0": np.uint8,
    "U8": np.uint8,
    "I32": np.int32,
    "I64": np.int64,
}


class _Place(NamedTuple):
    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]


class Shards:
    def __init__(self, folder: Path, files: Collection[str] = ()) -> None:
        self._folder = folder
        paths = [folder / name for name in files or weight_files(folder)]
        self._places = {name: place for path in paths for name, place in _read_header(path)}
        self._mapped: dict[Path, mmap.mmap] = {}
        self.size = sum(path.stat().st_size for path in paths)

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def dtype(self, name: str) -> str | None:
        return self._places[name].dtype if name in self else None

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self:
            raise ModelError(f"the checkpoint in {self._folder} has no tensor {name}")
        return self._places[name].shape

    def array(self, name: str, shape: tuple[int, ...] | None, dtypes: Collection[str]) -> Array:
        """Read-only, after checking its type and, if one is given, its shape."""
        if (found := self.shape(name)) != shape and shape is not None:
            raise ModelError(f"{name} has the shape {found}, but the config says {shape}")
        path, offset, dtype, _ = self._places[name]
        if dtype not in dtypes:
            raise ModelError(f"{name} is {dtype}; {', '.join(dtypes)} are supported")
        if path not in self._mapped:
            with path.open("rb") as file:
                self._mapped[path] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return np.frombuffer(self._mapped[path], _DTYPES[dtype], prod(found), offset).reshape(found)

    def release(self) -> None:
        """Have what was read so far no longer count as resident. Arrays stay valid."""
        for region in self._mapped.values():
            region.madvise(mmap.MADV_DONTNEED)


def _read_header(path: Path) -> Iterator[tuple[str, _Place]]:
    """The library checks it, but tells no offsets."""
    if not is_file(path):
        raise ModelError(f"{path} is missing; only safetensors checkpoints convert")
    try:
        safe_open(path, framework="numpy")
        with path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            start = file.tell()
    except (SafetensorError, OSError) as error:
        raise ModelError(f"{path} is damaged: {one_line(error)}") from error
    header.pop("__metadata__", None)
    for name, it in header.items():
        yield name, _Place(path, start + it["data_offsets"][0], it["dtype"], tuple(it["shape"]))


def weight_files(folder: Path) -> list[str]:
    """As in transformers, a single file comes before an index, which names only its neighbours."""
    if is_file(folder / SINGLE_FILE):
        return [SINGLE_FILE]
    index = folder / INDEX
    shard_of = read_mapping(index).get("weight_map", {}) if is_file(index) else {}
    if not isinstance(shard_of, dict):
        raise ModelError(f"{index}: `weight_map` should map tensors to files")
    names = sorted(set(map(str, shard_of.values()))) or [SINGLE_FILE]
    for name in names:
        if Path(name).name != name:
            raise ModelError(f"{index} names a file outside its folder: {name!r}")
    return names
