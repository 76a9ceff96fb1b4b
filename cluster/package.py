"""A model's package on whichever node needs it."""

import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import ray
from filelock import FileLock
from ray.exceptions import RayError

from greenroom.pipeline.errors import ModelError, UnavailableError, one_line
from greenroom.pipeline.files import home, writing_to
from greenroom.pipeline.package import checksums
from greenroom.pipeline.package.fingerprint import file_identity, short_hash, weights_fingerprint
from greenroom.pipeline.package.graph import file_within
from greenroom.pipeline.package.reader import read_package
from greenroom.pipeline.package.spec import PipelineSpec

_CHUNK_BYTES = 32 << 20
_SETTINGS = (".json", ".jinja", ".yaml", ".yml")


@dataclass(frozen=True)
class SharedPackage:
    """Pickles. A node that lacks the files copies them through Ray, from the node that has them.

    So nodes need neither a shared disk nor a network, and all have the same bytes.
    """

    spec: PipelineSpec  # as it is on its own node
    node_id: str
    weights: str  # their fingerprint
    sizes: dict[str, int]  # by path within the package
    edition: str  # changes with any file
    pull: Callable[[], PipelineSpec] | None  # for when that node has gone
    draft: "SharedPackage | None"

    @staticmethod
    def of(spec: PipelineSpec, pull: Callable[[], PipelineSpec] | None = None) -> "SharedPackage":
        settings = [path for path in spec.folder.iterdir() if path.suffix in _SETTINGS]
        settings += spec.folder.glob("additional_chat_templates/*.jinja")
        if checksums.is_sealed(spec.folder):  # a copy without one of these would count as damaged
            settings += map(spec.folder.joinpath, checksums.read(spec.folder).sha256)
        paths = {*spec.files, *filter(Path.is_file, settings), *filter(None, [spec.tokenizer])}
        return SharedPackage(
            replace(spec, draft=None),
            ray.get_runtime_context().get_node_id(),
            weights_fingerprint(spec),
            {os.path.relpath(path, spec.folder): path.stat().st_size for path in paths},
            short_hash(*map(file_identity, sorted(paths))),
            pull,
            SharedPackage.of(spec.draft) if spec.draft else None,
        )

    def find(self) -> PipelineSpec:
        spec = self._find_own()
        with suppress(UnavailableError):  # it can do without, and a pull brings its own
            return replace(spec, draft=self.draft.find()) if self.draft else spec
        return spec

    def _find_own(self) -> PipelineSpec:
        with suppress(OSError, ModelError):
            if weights_fingerprint(self.spec) == self.weights:
                checksums.check(self.spec.folder)
                return self.spec
        folder = home() / "packages" / "copies" / self.edition
        if not (copy := self._read_copy(folder)):
            if all(node["NodeID"] != self.node_id or not node["Alive"] for node in ray.nodes()):  # type: ignore[no-untyped-call]
                if self.pull:
                    return self.pull()
                raise UnavailableError(f"the node that had {self.spec.folder} has gone")
            self._copy_to(folder)
        return copy or read_package(folder, self.spec.variant)

    def _read_copy(self, folder: Path) -> PipelineSpec | None:
        """Nothing if it is missing or damaged."""
        with suppress(ModelError):
            spec = read_package(folder, self.spec.variant)
            if weights_fingerprint(spec) == self.weights:
                return spec
        return None

    def _copy_to(self, folder: Path) -> None:
        """Once for each machine, however many of its processes ask."""
        partial = folder.with_suffix(".partial")
        with writing_to(folder.parent):
            folder.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(folder.with_suffix(".lock")):
                if not self._read_copy(folder):
                    try:
                        self._fetch_into(partial)
                        shutil.rmtree(folder, ignore_errors=True)
                        partial.replace(folder)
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
                        file.write(ray.get(read.remote(self.spec.folder, name, start)))
                    os.fsync(file.fileno())
        except RayError as error:
            cause = one_line(getattr(error, "cause", error))
            raise UnavailableError(
                f"cannot copy {self.spec.folder} to this node: {cause}"
            ) from None
        if weights_fingerprint(read_package(folder, self.spec.variant)) != self.weights:
            raise UnavailableError(f"{self.spec.folder} has changed since it was loaded")


def _read(folder: Path, name: str, start: int) -> bytes:
    with file_within(folder, name).open("rb") as file:
        file.seek(start)
        return file.read(_CHUNK_BYTES)
