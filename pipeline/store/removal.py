"""Removing a model from the store: only what we wrote or downloaded, and nothing in use."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from greenroom.pipeline.errors import GreenroomError, InputError
from greenroom.pipeline.files import home, typed_path, writing_to
from greenroom.pipeline.package import packed
from greenroom.pipeline.package.holds import Hold
from greenroom.pipeline.store import downloads
from greenroom.pipeline.store.inventory import Entry, inventory
from greenroom.pipeline.store.shelves import local_package

_SHORTEST_COMMIT = 3


def find(model: str, revision: str | None = None) -> list[Entry]:
    """By a name that `list` shows, or by any path to the same folder."""
    entries, folder = inventory(), Path(os.path.realpath(typed_path(model)))
    places = {folder}
    with suppress(OSError):  # converted before sources were noted
        places.add(local_package(folder).resolve())
    found = [e for e in entries if e.name == model] or [
        e for e in entries if model and (e.name == str(folder) or e.folders & places)
    ]
    if not found:
        raise InputError(f"the store has nothing of {model!r}; `greenroom list` shows what it has")
    if revision is not None and not (found := _at(found, revision)):
        raise InputError(f"the store has no revision {revision!r} of {model}")
    return found


def remove(entries: Sequence[Entry]) -> None:
    """All of them, or none if one is in use."""
    with writing_to(home()), _alone(entries):
        for entry in entries:
            for folder in entry.folders:
                packed.disown(folder)
            for ref in entry.refs:
                ref.unlink(missing_ok=True)
            if entry.package:
                _discard(entry.package, entry.paths)
            if entry.snapshot:
                downloads.remove_if_ours(entry.name, entry.snapshot.name)
    for name, shelf in {(e.name, e.package.parent) for e in entries if e.package and e.snapshot}:
        with suppress(OSError):  # it has other commits
            if not any(shelf.glob("refs/*")) and not downloads.ours(name):
                (shelf / "downloads").unlink(missing_ok=True)
        for empty in (shelf / "refs", shelf):
            with suppress(OSError):
                empty.rmdir()
    packed.evict_stale()


def _at(entries: Sequence[Entry], revision: str) -> list[Entry]:
    """A tag may look like the start of another's commit, and then the tag is meant."""
    named = [e for e in entries if any(revision in (n, n.partition("@")[0]) for n in e.revisions)]
    plain, _, variant = revision.partition("@")
    for entry in named:
        if variant and (others := [name for name in entry.revisions if name != revision]):
            problem = f"{revision} cannot go without {', '.join(others)}, of the same commit"
            raise InputError(f"{problem}; `--revision {plain}` removes them all")
    if named or len(revision) < _SHORTEST_COMMIT:
        return named
    return [e for e in entries if e.snapshot and e.snapshot.name.startswith(revision)]


@contextmanager
def _alone(entries: Sequence[Entry]) -> Iterator[None]:
    """A pull holds its shelf and its package's lock, and a running model its folder."""
    with ExitStack() as stack:
        held: set[Path] = set()
        for entry in entries:
            if not entry.package:  # only packed weights will go
                continue
            folders = entry.folders
            if entry.snapshot:  # a model may run from any part of it, though its ref has moved on
                parts = (Path(top) for top, _, _ in os.walk(entry.snapshot))
                folders |= {folder.resolve() for folder in (entry.package.parent, *parts)}
            lock = entry.package.with_suffix(".lock")
            try:
                stack.enter_context(closing(Hold(*folders - held, alone=True)))
                stack.enter_context(FileLock(lock, timeout=0))
            except (BlockingIOError, Timeout):
                problem = f"{entry.name} is in use: end what runs or pulls it, and try again"
                raise GreenroomError(problem) from None
            held |= folders
            stack.callback(lock.unlink, missing_ok=True)
        yield


def _discard(package: Path, paths: Sequence[Path]) -> None:
    """By way of a rename, so that nobody finds half a package. No link is followed."""
    partial = package.with_suffix(".partial")
    _delete(partial)
    with suppress(FileNotFoundError):
        package.rename(partial)
    for path in paths:
        _delete(path)


def _delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
