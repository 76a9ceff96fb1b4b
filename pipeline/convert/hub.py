"""Downloading a checkpoint from the Hugging Face Hub."""

from contextlib import nullcontext
from pathlib import Path

from huggingface_hub import errors, snapshot_download
from huggingface_hub.utils.tqdm import disable_progress_bars

from greenroom.pipeline.convert import COPIED_FILES, family_of
from greenroom.pipeline.errors import GreenroomError, ModelError, UnavailableError, one_line
from greenroom.pipeline.files import read_mapping

# Not `model.*`: some repositories keep a second copy of the weights, as `model.fp32-*`.
_WEIGHTS = ["model.safetensors", "model.safetensors.index.json", "model-*.safetensors"]
_NEEDED = [*COPIED_FILES, "config.json", *_WEIGHTS]


def download(name: str, revision: str | None, *, progress: bool) -> Path:
    """The snapshot's folder, whose name is the commit."""
    # The config comes first, so that an unsupported model is refused before its weights come.
    snapshot = _fetch(name, revision, ["config.json"], progress=False)
    if not (snapshot / "config.json").is_file():
        raise ModelError(f"{name} has no config.json, so it is not a transformers checkpoint")
    family_of(read_mapping(snapshot / "config.json"), name)
    return _fetch(name, revision, _NEEDED, progress=progress)


def _fetch(name: str, revision: str | None, files: list[str], *, progress: bool) -> Path:
    try:
        with nullcontext() if progress else disable_progress_bars():
            return Path(snapshot_download(name, revision=revision, allow_patterns=files))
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
