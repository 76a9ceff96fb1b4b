"""Downloading a Hugging Face repository that is a package already."""

from collections.abc import Collection, Iterable
from contextlib import nullcontext
from fnmatch import fnmatch
from pathlib import Path

from huggingface_hub import errors, list_repo_files, snapshot_download
from huggingface_hub.utils.tqdm import disable_progress_bars

from greenroom.pipeline.errors import ModelError, UnavailableError, one_line
from greenroom.pipeline.package.reader import DESCRIPTIONS
from greenroom.pipeline.package.variants import choose, refuse_variant, variants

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


def fetch(name: str, revision: str | None, files: list[str], *, progress: bool) -> Path:
    """The snapshot's folder, in Hugging Face's own cache."""
    try:
        with nullcontext() if progress else disable_progress_bars():
            return Path(snapshot_download(name, revision=revision, allow_patterns=files))
    except errors.GatedRepoError:
        raise ModelError(f"{name} is gated: accept its terms, and set HF_TOKEN") from None
    except Exception as error:
        raise UnavailableError(f"could not download {name}: {one_line(error)}") from error
