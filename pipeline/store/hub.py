"""Downloading from the Hugging Face Hub: a checkpoint, or a package as it is."""

import glob
from collections.abc import Iterable
from contextlib import nullcontext, suppress
from pathlib import Path

from huggingface_hub import errors, list_repo_files, snapshot_download, try_to_load_from_cache
from huggingface_hub.utils.tqdm import disable_progress_bars

from greenroom.pipeline.convert import CONFIG_FILES, COPIED_FILES, read_recipe
from greenroom.pipeline.convert.shards import INDEX, SINGLE_FILE, weight_files
from greenroom.pipeline.errors import GreenroomError, ModelError, UnavailableError, one_line
from greenroom.pipeline.package import adapter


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


def fetch_checkpoint(name: str, revision: str | None, *, progress: bool) -> Path:
    """The snapshot's folder, whose name is the commit."""
    read_recipe(fetch_configs(name, revision), name)  # refuses before any weights come
    snapshot = _fetch(name, revision, [*COPIED_FILES, SINGLE_FILE, INDEX], progress=progress)
    if missing := [file for file in weight_files(snapshot) if not (snapshot / file).is_file()]:
        fetch(name, revision, missing, progress=progress)
    return snapshot


def has_adapter(name: str, revision: str | None) -> bool:
    """Whether Hugging Face's cache has one by this name. This asks no server."""
    with suppress(errors.HFValidationError):
        return isinstance(try_to_load_from_cache(name, adapter.CONFIG_FILE, revision=revision), str)
    return False


def fetch_adapter(name: str, revision: str | None, *, progress: bool) -> Path:
    snapshot = _fetch(name, revision, list(adapter.FILES), progress=progress)
    if not (snapshot / adapter.CONFIG_FILE).is_file():
        raise ModelError(f"{name} has no {adapter.CONFIG_FILE}, so it is not an adapter")
    return snapshot


def fetch(name: str, revision: str | None, files: Iterable[str], *, progress: bool) -> Path:
    return _fetch(name, revision, sorted(map(glob.escape, files)), progress=progress)


def _fetch(name: str, revision: str | None, patterns: list[str], *, progress: bool) -> Path:
    """The snapshot's folder, in Hugging Face's own cache."""
    try:
        with nullcontext() if progress else disable_progress_bars():
            return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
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
