"""A folder of one node, which the others copy through Ray."""

import os
import shutil
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import ray
from filelock import FileLock
from ray.exceptions import RayError

from greenroom.pipeline.errors import UnavailableError, one_line
from greenroom.pipeline.files import file_within, home, writing_to
from greenroom.pipeline.package.fingerprint import file_identity, short_hash

T = TypeVar("T")

_CHUNK_BYTES = 32 << 20


class NodeGoneError(UnavailableError):
    """Nothing is left to copy from."""


@dataclass(frozen=True)
class SharedFolder:
    folder: Path  # on its own node
    node_id: str
    sizes: dict[str, int]  # by path within it
    edition: str  # changes with any file

    @staticmethod
    def of(folder: Path, files: Collection[Path]) -> "SharedFolder":
        return SharedFolder(
            folder,
            ray.get_runtime_context().get_node_id(),
            {os.path.relpath(path, folder): path.stat().st_size for path in files},
            short_hash(*map(file_identity, sorted(files))),
        )

    def copy(self, read: Callable[[Path], T | None]) -> T:
        """What `read` makes of this node's copy. It gives None for one that is missing or wrong."""
        copy = home() / "packages" / "copies" / self.edition
        if found := read(copy):
            return found
        if all(node["NodeID"] != self.node_id or not node["Alive"] for node in ray.nodes()):  # type: ignore[no-untyped-call]
            raise NodeGoneError(f"the node that had {self.folder} has gone")
        with writing_to(copy.parent):
            copy.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(copy.with_suffix(".lock")):  # once, however many processes ask
                if not read(copy):
                    self._replace(copy, read)
        if found := read(copy):
            return found
        raise UnavailableError(f"{self.folder} has changed since it was loaded")

    def _replace(self, copy: Path, is_right: Callable[[Path], object]) -> None:
        partial = copy.with_suffix(".partial")
        try:
            self._fetch_into(partial)
            if is_right(partial):
                shutil.rmtree(copy, ignore_errors=True)
                partial.replace(copy)
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def _fetch_into(self, folder: Path) -> None:
        read = ray.remote(_read).options(
            num_cpus=0, label_selector={"ray.io/node-id": self.node_id}
        )
        try:
            for name, size in self.sizes.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                with (folder / name).open("wb") as file:
                    for start in range(0, size, _CHUNK_BYTES):
                        file.write(ray.get(read.remote(self.folder, name, start)))
                    os.fsync(file.fileno())
        except RayError as error:
            cause = one_line(getattr(error, "cause", error))
            raise UnavailableError(f"cannot copy {self.folder} to this node: {cause}") from None


def _read(folder: Path, name: str, start: int) -> bytes:
    with file_within(folder, name).open("rb") as file:
        file.seek(start)
        return file.read(_CHUNK_BYTES)
