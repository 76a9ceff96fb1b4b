"""Downloading from the Hugging Face Hub: a checkpoint, or a package as it is."""

import glob
import posixpath
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from huggingface_hub import errors, list_repo_files, snapshot_download, try_to_load_from_cache
from huggingface_hub.utils.tqdm import disable_progress_bars

from greenroom.pipeline.convert import CONFIG_FILES, COPIED_FILES, read_recipe
from greenroom.pipeline.convert.shards import INDEX, SINGLE_FILE, weight_files
from greenroom.pipeline.errors import GreenroomError, ModelError, UnavailableError, one_line
from greenroom.pipeline.package import adapter
from greenroom.pipeline.store import downloads


def listing(name: str, revision: str | None) -> list[str]:
    """Empty if it cannot be had. Downloading the name as a checkpoint then tells why."""
    try:
        return list_repo_files(name, revision=revision)
    except Exception:
        return []


def cached_snapshot(name: str, commit: str) -> Path | None:
    """If Hugging Face's cache still has its config. This asks no server."""
    config = try_to_load_from_cache(name, "config.json", revision=commit)
    return Path(config).parent if isinstance(config, str) else None


def fetch_configs(name: str, revision: str | None) -> Path:
    snapshot = _fetch(name, revision, list(CONFIG_FILES), progress=False)
    if not (snapshot / "config.json").is_file():
        raise ModelError(f"{name} has no config.json, so it is not a transformers checkpoint")
    return snapshot


def fetch_without_weights(name: str, revision: str | None) -> Path:
    """The snapshot's folder, whose name is the commit."""
    read_recipe(fetch_configs(name, revision), name)  # refuses before any weights come
    return _fetch(name, revision, [*COPIED_FILES, INDEX], progress=False)


@contextmanager
def with_weights(name: str, snapshot: Path, spare: Path, *, progress: bool) -> Iterator[Path]:
    """The whole checkpoint: the snapshot, if the user's cache has its weights.

    If not, they come to `spare`, which goes once they have served. After a failure it stays, so
    that the next pull need not download them again.
    """

    def download(folder: Path | None) -> Path:
        patterns = [*CONFIG_FILES, *COPIED_FILES, SINGLE_FILE, INDEX]
        checkpoint = _fetch(name, snapshot.name, patterns, progress=progress, into=folder)
        if missing := _missing(checkpoint):
            _fetch(name, snapshot.name, _literal(missing), progress=progress, into=folder)
        return checkpoint

    if _has_weights(name, snapshot):
        yield snapshot
    else:
        yield download(None if _has_blobs(name, snapshot) else spare)
    shutil.rmtree(spare, ignore_errors=True)


def _has_weights(name: str, snapshot: Path) -> bool:
    """Shards do not count beside a single file, which the cache may lack."""
    if _missing(snapshot):
        return False
    return (snapshot / SINGLE_FILE).is_file() or SINGLE_FILE not in listing(name, snapshot.name)


def _has_blobs(name: str, snapshot: Path) -> bool:
    """Of an earlier commit with the same weights, as when only the README has changed."""
    if not any(snapshot.parent.glob("*/*.safetensors")):
        return False
    patterns = _literal([SINGLE_FILE, *weight_files(snapshot)])
    with suppress(Exception), disable_progress_bars():  # the download tells what is wrong
        files = snapshot_download(
            name, revision=snapshot.name, allow_patterns=patterns, dry_run=True
        )
        return not any(file.will_download for file in files)
    return False


def _missing(checkpoint: Path) -> list[str]:
    return [file for file in weight_files(checkpoint) if not (checkpoint / file).is_file()]


def _literal(files: Iterable[str]) -> list[str]:
    return sorted(map(glob.escape, files))


def has_adapter(name: str, revision: str | None) -> bool:
    """Whether Hugging Face's cache has one by this name. This asks no server."""
    with suppress(errors.HFValidationError):
        return isinstance(try_to_load_from_cache(name, adapter.CONFIG_FILE, revision=revision), str)
    return False


def fetch_adapter(name: str, revision: str | None, folder: str = "", *, progress: bool) -> Path:
    patterns = [posixpath.join(folder, pattern) for pattern in adapter.FILES]
    found = _fetch(name, revision, patterns, progress=progress) / folder
    if not (found / adapter.CONFIG_FILE).is_file():
        raise adapter.not_an_adapter(name, listing(name, revision), folder)
    return found


def fetch(name: str, revision: str | None, files: Iterable[str], *, progress: bool) -> Path:
    return _fetch(name, revision, _literal(files), progress=progress)


def _fetch(
    name: str,
    revision: str | None,
    patterns: list[str],
    *,
    progress: bool,
    into: Path | None = None,
) -> Path:
    """The snapshot's folder: by default, in Hugging Face's own cache."""
    noted = nullcontext() if into else downloads.noted(name, patterns)
    try:
        with noted, nullcontext() if progress else disable_progress_bars():
            return Path(
                snapshot_download(name, revision=revision, allow_patterns=patterns, local_dir=into)
            )
    except errors.GatedRepoError:
        raise ModelError(f"{name} is gated: accept its terms, and set HF_TOKEN") from None
    except errors.RevisionNotFoundError:
        raise ModelError(f"{name} has no revision {revision!r}") from None
    except Exception as error:
        raise _explain(name, error) from error


def _explain(name: str, error: Exception) -> GreenroomError:
    causes = [error, error.__cause__]
    statuses = {getattr(getattr(e, "response", None), "status_code", None) for e in causes}
    if statuses & {401, 403, 404} or isinstance(error, errors.HFValidationError):
        return ModelError(f"unknown model {name!r}: no such folder, and not on Hugging Face")
    if isinstance(error, errors.LocalEntryNotFoundError | errors.OfflineModeIsEnabled):
        problem = "no such folder, not downloaded, and Hugging Face cannot be reached"
        return ModelError(f"unknown model {name!r}: {problem}")
    return UnavailableError(f"could not download {name}: {one_line(error)}")
