"""A checkpoint's safetensors files, read one tensor at a time."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy, and so safetensors, the name "bfloat16")
import numpy as np
from safetensors import SafetensorError, safe_open

from greenroom.kernels.arrays import Array
from greenroom.pipeline.errors import ModelError, one_line
from greenroom.pipeline.files import is_file, read_mapping_if_present

SINGLE_FILE, INDEX = "model.safetensors", "model.safetensors.index.json"
_DTYPES = ("F32", "F16", "BF16")


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.size = 0
        self._aliases: dict[str, str] = {}
        self._shards: dict[str, Any] = {}
        for path in map(folder.joinpath, weight_files(folder)):
            if not is_file(path):
                raise ModelError(f"{path} is missing; only safetensors checkpoints convert")
            try:
                shard: Any = safe_open(path, framework="numpy")
            except (SafetensorError, OSError) as error:
                raise ModelError(f"{path} is damaged: {one_line(error)}") from error
            self._shards |= dict.fromkeys(shard.keys(), shard)
            self.size += path.stat().st_size

    def __contains__(self, name: str) -> bool:
        return name in self._shards

    def find(self, prefixes: Sequence[str], *, having: str = "") -> str:
        """Where this checkpoint keeps a module that has had several names; else the first."""
        has = (
            p for p in prefixes if any(name.startswith(f"{p}.{having}") for name in self._shards)
        )
        return next(has, prefixes[0])

    def layers(self, prefix: str, count: int) -> Iterator[str]:
        """The layers' names. Leaving some out would give a model that runs, and is wrong."""
        if any(name.startswith(f"{prefix}.{count}.") for name in self._shards):
            raise ModelError(f"{prefix} has more layers than the config's {count}")
        return (f"{prefix}.{number}" for number in range(count))

    def tie(self, table: str, shape: tuple[int, ...], *, head: str) -> bool:
        """Whether two tensors that the config ties are one. Either stands in for the other."""
        if head not in self:
            return True
        if table not in self:
            self._aliases[table] = head
            return True
        return np.array_equal(self.tensor(table, shape), self.tensor(head, shape))

    def tensor(self, name: str, shape: tuple[int, ...], entry: int | None = None) -> Array:
        """All of it, or one entry of its first axis."""
        name = self._aliases.get(name, name)
        if name not in self:
            raise ModelError(f"the checkpoint in {self.folder} has no tensor {name}")
        header = self._shards[name].get_slice(name)
        if (found := tuple(header.get_shape())) != shape:
            raise ModelError(f"{name} has the shape {found}, but the config says {shape}")
        if header.get_dtype() not in _DTYPES:
            raise ModelError(f"{name} is {header.get_dtype()}; {', '.join(_DTYPES)} are supported")
        array: Array = self._shards[name].get_tensor(name) if entry is None else header[entry]
        return array


def weight_files(folder: Path) -> list[str]:
    """As in transformers, a single file comes before an index, which names only its neighbours."""
    if is_file(folder / SINGLE_FILE):
        return [SINGLE_FILE]
    index = folder / INDEX
    shard_of = read_mapping_if_present(index).get("weight_map", {})
    if not isinstance(shard_of, dict):
        raise ModelError(f"{index}: `weight_map` should map tensors to files")
    names = sorted(set(map(str, shard_of.values()))) or [SINGLE_FILE]
    for name in names:
        if Path(name).name != name:
            raise ModelError(f"{index} names a file outside its folder: {name!r}")
    return names
