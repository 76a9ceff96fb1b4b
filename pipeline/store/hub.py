"""Downloading from the Hugging Face Hub: a checkpoint, or a package as it is."""

from collections.abc import Collection, Iterable
from contextlib import nullcontext
from fnmatch import fnmatch
from pathlib import Path

from huggingface_hub import errors, list_repo_files, snapshot_download
from huggingface_hub.utils.tqdm import disable_progress_bars

from greenroom.pipeline.convert import COPIED_FILES, family_of
from greenroom.pipeline.errors import GreenroomError, ModelError, UnavailableError, one_line
from greenroom.pipeline.files import read_mapping
from greenroom.pipeline.package.layouts.variants import choose, refuse_variant, variants
from greenroom.pipeline.package.reader import DESCRIPTIONS

# Not `model.*`: some repositories keep a second copy of the weights, as `model.fp32-*`.
_WEIGHTS = ["model.safetensors", "model.safetensors.index.json", "model-*.safetensors"]
_SETTINGS = (".json", ".jinja")
_CHECKPOINTS = ("*.safetensors", "*.gguf", "*.h5", "*.msgpack", "*.pt", "*.pth", "*pytorch_model*")


def listing(name: str, revision: str | None) -> list[str]:
    """Empty if it cannot be had. Downloading the name as a checkpoint then tells why."""
    try:
        return list_repo_files(name, revision=revision)
    except Exception:
        return []


def has_weights(files: Iterable[str]) -> bool:
    return any(fnmatch(file, "model*.safetensors") for file in files)


def package_files(name: str, files: Collection[str], variant: str | None) -> list[str]:
    """Those that running it needs; none if the repository is not a package."""
    if any(description in files for description in DESCRIPTIONS):
        refuse_variant(name, variant)
        # A graph's weight files may have any name, so we can only leave out what is surely not one.
        return [file for file in files if not any(fnmatch(file, other) for other in _CHECKPOINTS)]
    if "config.json" in files and variants(files):
        settings = [file for file in files if file.endswith(_SETTINGS) and "/" not in file]
        # Weight files continue their graph's name: model.onnx_data, model.onnx_data_1 and so on.
        graphs = tuple(choose(files, variant).values())
        return [*settings, *(file for file in files if file.startswith(graphs))]
    inner = [file.rpartition("/")[0] for file in files if Path(file).name in DESCRIPTIONS]
    if inner and not has_weights(files):
        raise ModelError(f"{name} has its packages in folders; download one of: {', '.join(inner)}")
    return []


def fetch_checkpoint(name: str, revision: str | None, *, progress: bool) -> Path:
    """The snapshot's folder, whose name is the commit."""
    # The config comes first, so that an unsupported model is refused before its weights come.
    snapshot = fetch(name, revision, ["config.json"], progress=False)
    if not (snapshot / "config.json").is_file():
        raise ModelError(f"{name} has no config.json, so it is not a transformers checkpoint")
    family_of(read_mapping(snapshot / "config.json"), name)
    return fetch(name, revision, [*COPIED_FILES, "config.json", *_WEIGHTS], progress=progress)


def fetch(name: str, revision: str | None, files: list[str], *, progress: bool) -> Path:
    """The snapshot's folder, in Hugging Face's own cache."""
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
