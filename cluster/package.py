"""A model's package on whichever node needs it."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from greenroom.cluster.copies import NodeGoneError, SharedFolder
from greenroom.pipeline.errors import GreenroomError, ModelError, UnavailableError
from greenroom.pipeline.package import checksums
from greenroom.pipeline.package.adapter import Adapter, adapter_files
from greenroom.pipeline.package.fingerprint import adapter_digest, weights_fingerprint
from greenroom.pipeline.package.reader import read_package
from greenroom.pipeline.package.spec import PipelineSpec

_SETTINGS = (".json", ".jinja", ".yaml", ".yml")


@dataclass(frozen=True)
class SharedPackage:
    """Pickles. A node that lacks the files copies them through Ray, from the node that has them.

    So nodes need neither a shared disk nor a network, and all have the same bytes.
    """

    spec: PipelineSpec  # as it is on its own node
    weights: str  # their fingerprint
    files: SharedFolder
    adapters: tuple[SharedFolder, ...]
    pull: Callable[[], PipelineSpec] | None  # a server's, for when that node has gone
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
            weights_fingerprint(spec),
            SharedFolder.of(spec.folder, paths),
            tuple(SharedFolder.of(a.folder, adapter_files(a.folder)) for a in spec.adapters),
            pull,
            SharedPackage.of(spec.draft) if spec.draft else None,
        )

    def find(self) -> PipelineSpec:
        try:
            adapters = tuple(map(self._find_adapter, self.spec.adapters, self.adapters))
            spec = replace(self._find_own(), adapters=adapters)
        except NodeGoneError:
            if not self.pull:
                raise
            spec = self.pull()
        with suppress(UnavailableError):  # it can do without, and a pull brings its own
            return replace(spec, draft=self.draft.find()) if self.draft else spec
        return spec

    def _find_adapter(self, adapter: Adapter, files: SharedFolder) -> Adapter:
        """A server runs from a copy, since it outlasts the next training into the same folder."""
        read = partial(_same_in, adapter)
        if self.pull:
            with suppress(GreenroomError):  # a store may be read-only
                return files.copy(read)
        return read(adapter.folder) or files.copy(read)

    def _find_own(self) -> PipelineSpec:
        with suppress(OSError, ModelError):
            if weights_fingerprint(self.spec) == self.weights:
                checksums.check(self.spec.folder)
                return self.spec
        return self.files.copy(self._read_copy)

    def _read_copy(self, folder: Path) -> PipelineSpec | None:
        """Nothing if it is missing or damaged."""
        with suppress(ModelError):
            spec = read_package(folder, self.spec.variant)
            if weights_fingerprint(spec) == self.weights:
                return spec
        return None


def _same_in(adapter: Adapter, folder: Path) -> Adapter | None:
    with suppress(ModelError):
        if adapter_digest(folder) == adapter.digest:
            return replace(adapter, folder=folder)
    return None
