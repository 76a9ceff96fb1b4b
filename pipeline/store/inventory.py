"""What the store holds, and the room that each model takes."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

from greenroom.pipeline.files import home
from greenroom.pipeline.package.packed import owners_by_folder
from greenroom.pipeline.store import downloads
from greenroom.pipeline.store.shelves import local_package, read_paths, shelf_of

# Beside a package: a conversion and a download that have not finished, and notes about it.
_COMPANIONS = (".partial", ".download", ".reviewed", ".source")


@dataclass
class Entry:
    """One commit of a model from the Hub, or one state of a folder."""

    name: str  # on the Hub, or a path
    package: Path | None  # its place in the store, which is empty if it needed no converting
    snapshot: Path | None = None  # its place in Hugging Face's cache
    refs: dict[Path, Path] = field(default_factory=dict)  # each with the folder that it leads to
    packed: list[Path] = field(default_factory=list)

    @property
    def folders(self) -> set[Path]:
        """The real paths that it runs from."""
        return {path.resolve() for path in (self.package or Path(self.name), *self.refs.values())}

    @property
    def paths(self) -> list[Path]:
        """Ours, under `packages/`."""
        own = self.package
        return [own, *(own.with_name(own.name + end) for end in _COMPANIONS)] if own else []

    @property
    def revisions(self) -> list[str]:
        return sorted(unquote(ref.name) for ref in self.refs)

    @property
    def state(self) -> str:
        if not self.package:
            return "in place"
        if not any(folder.is_dir() for folder in self.folders) and not self._was_replaced:
            return "unfinished"
        if self.snapshot:
            return f"{self.snapshot.name[:7]} {', '.join(self.revisions) or 'outdated'}"
        with suppress(OSError):
            if self.package == local_package(Path(self.name)):
                return "converted"
        return "converted" if self.name == str(self.package) else "outdated"

    @property
    def _was_replaced(self) -> bool:
        """Of one that needed no converting, only the snapshot is left once its ref has moved."""
        has_leftovers = any(path.exists() for path in self.paths)
        return bool(self.snapshot) and not has_leftovers and any(shelf_of(self.name).glob("refs/*"))


def inventory() -> list[Entry]:
    shelves = sorted(path for path in (home() / "packages").glob("*") if path.is_dir())
    entries = [entry for shelf in shelves for entry in _on(shelf)]
    for folder, owners in owners_by_folder().items():
        known = {path for entry in entries for path in entry.folders}
        entries += [Entry(str(owner), None) for owner in sorted(owners - known)]
        for entry in entries:
            entry.packed += [folder] * bool(entry.folders & owners)
    return sorted(entries, key=lambda entry: entry.name.lower())


def stale_packed() -> list[Path]:
    return [folder for folder, owners in owners_by_folder().items() if not owners]


def bytes_in(paths: Iterable[Path]) -> int:
    """A file counts once, however many links lead to it."""
    sizes = {}
    for path in paths:
        for file in (path, *(Path(top, name) for top, _, names in os.walk(path) for name in names)):
            with suppress(OSError):  # it has just gone
                if not file.is_dir():
                    found = file.stat()
                    sizes[found.st_dev, found.st_ino] = found.st_size
    return sum(sizes.values())


def _on(shelf: Path) -> Iterator[Entry]:
    keys = {path.stem for path in shelf.glob("*") if _is_key(path.stem) and path.is_dir()}
    if shelf in (shelf_of("local"), shelf_of("copies")):
        for package in (shelf / key for key in sorted(keys)):
            yield Entry(str([*read_paths(package.with_suffix(".source")), package][0]), package)
        return
    name = shelf.name.replace("--", "/")
    snapshots, refs = downloads.snapshots_of(name), dict[str, dict[Path, Path]]()
    for ref in shelf.glob("refs/[!.]*"):
        for folder in (shelf / path for path in read_paths(ref)):
            if commit := _commit_of(folder, shelf):
                refs.setdefault(commit, {})[ref] = folder
    keys |= {path.relative_to(snapshots).parts[0] for path in downloads.ours(name)}
    for commit in sorted(keys | refs.keys()):
        yield Entry(name, shelf / commit, snapshots / commit, refs.get(commit, {}))


def _commit_of(folder: Path, shelf: Path) -> str | None:
    """Nothing for a damaged ref, which could lead anywhere."""
    for path in (folder, *folder.parents):
        if path.parent == shelf or path.parent.name == "snapshots":
            return path.name if _is_key(path.name) else None
    return None


def _is_key(name: str) -> bool:
    """A commit or a hash. Any other folder on a shelf is the user's."""
    return bool(re.fullmatch("[0-9a-f]+", name))
