"""What we have brought into Hugging Face's cache, as opposed to what the user had there."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from huggingface_hub import constants, errors, scan_cache_dir

from greenroom.pipeline.errors import GreenroomError
from greenroom.pipeline.store.shelves import read_paths, shelf_of, write_paths


def snapshots_of(name: str) -> Path:
    repository = f"models--{name.replace('/', '--')}"
    return Path(constants.HF_HUB_CACHE).expanduser().resolve() / repository / "snapshots"


def ours(name: str) -> set[Path]:
    return _files(name).intersection(read_paths(shelf_of(name) / "downloads"))


@contextmanager
def noted(name: str, patterns: list[str]) -> Iterator[None]:
    """Around a download, even one that fails. What else arrives meanwhile is another program's."""

    def was_asked_for(path: Path) -> bool:
        _, *file = path.relative_to(snapshots_of(name)).parts
        return any(fnmatchcase("/".join(file), pattern) for pattern in patterns)

    before = _files(name)
    try:
        yield
    finally:
        if new := set(filter(was_asked_for, _files(name) - before)):
            with suppress(GreenroomError):  # they will pass for the user's
                write_paths(shelf_of(name) / "downloads", sorted(ours(name) | new))


def remove_if_ours(name: str, commit: str) -> None:
    """The whole snapshot or nothing: one that the user has added to needs our files too.

    So does a user of another commit, once our pull has moved the cache's `main` to this one.
    """
    snapshot, every, own = snapshots_of(name) / commit, _files(name), ours(name)
    files = {path for path in every if path.is_relative_to(snapshot)}
    if files and (every if _has_a_name(snapshot) else files) <= own:
        with suppress(errors.CacheNotFound):
            cache = scan_cache_dir(constants.HF_HUB_CACHE)
            # A copy of a repository has the same commits.
            only = frozenset(r for r in cache.repos if r.repo_path == snapshot.parents[1])
            if only:
                replace(cache, repos=only).delete_revisions(commit).execute()
        write_paths(shelf_of(name) / "downloads", sorted(ours(name)))


def _has_a_name(snapshot: Path) -> bool:
    refs = (snapshot.parents[1] / "refs").rglob("*")
    return any(read_paths(ref) == [Path(snapshot.name)] for ref in refs)


def _files(name: str) -> set[Path]:
    with suppress(OSError):
        return {path for path in snapshots_of(name).rglob("*") if not path.is_dir()}
    return set()
