"""What we have brought into Hugging Face's cache, as opposed to what the user had there."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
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
def noted(name: str) -> Iterator[None]:
    """Around a download, even one that fails."""
    before = _files(name)
    try:
        yield
    finally:
        if new := _files(name) - before:
            with suppress(GreenroomError):  # they will pass for the user's
                write_paths(shelf_of(name) / "downloads", sorted(ours(name) | new))


def remove_if_ours(name: str, commit: str) -> None:
    """The whole snapshot or nothing: one that the user has added to needs our files too."""
    snapshot, own = snapshots_of(name) / commit, ours(name)
    files = {path for path in _files(name) if path.is_relative_to(snapshot)}
    if files and files <= own:
        with suppress(errors.CacheNotFound):
            cache = scan_cache_dir(constants.HF_HUB_CACHE)
            # A copy of a repository has the same commits.
            only = frozenset(r for r in cache.repos if r.repo_path == snapshot.parents[1])
            if only:
                replace(cache, repos=only).delete_revisions(commit).execute()
        write_paths(shelf_of(name) / "downloads", sorted(ours(name)))


def _files(name: str) -> set[Path]:
    with suppress(OSError):
        return {path for path in snapshots_of(name).rglob("*") if not path.is_dir()}
    return set()
