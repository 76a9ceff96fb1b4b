"""A checkpoint's safetensors files, read one tensor at a time."""

from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from greenroom.kernels.plan import WEIGHT_DTYPES, Array
from greenroom.pipeline.errors import ModelError, one_line
from greenroom.pipeline.files import read_mapping_if_present
from greenroom.pipeline.package.graph import file_within


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        index = read_mapping_if_present(folder / "model.safetensors.index.json")
        names = sorted(set(index.get("weight_map", {}).values())) or ["model.safetensors"]
        paths = [file_within(folder, name) for name in names]
        self.size = sum(path.stat().st_size for path in paths)
        self._shards: dict[str, Any] = {}
        for path in paths:
            try:
                shard = safe_open(path, framework="numpy")
            except SafetensorError as error:
                raise ModelError(f"{path} is damaged: {one_line(error)}") from error
            self._shards |= dict.fromkeys(shard.keys(), shard)

    def __contains__(self, name: str) -> bool:
        return name in self._shards

    def tensor(self, name: str, shape: tuple[int, ...]) -> Array:
        if name not in self:
            raise ModelError(f"the checkpoint in {self.folder} has no tensor {name}")
        array: Array = self._shards[name].get_tensor(name)
        if array.shape != shape:
            raise ModelError(f"{name} has the shape {array.shape}, but the config says {shape}")
        if array.dtype not in WEIGHT_DTYPES:
            raise ModelError(f"{name} is {array.dtype}, which is not supported")
        return array
