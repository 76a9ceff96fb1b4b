"""A LoRA adapter's folder, as a part of a model."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path, PurePath

from greenroom.pipeline.errors import ModelError

CONFIG_FILE, WEIGHT_FILE = "adapter_config.json", "adapter_model.safetensors"
# Patterns. A trainer saves these beside the adapter, and may have changed them.
TEXT_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
)
FILES = (CONFIG_FILE, WEIGHT_FILE, *TEXT_FILES)

UNNAMED = ""  # an adapter that was given as the model, and so serves requests that name none


@dataclass(frozen=True)
class Adapter:
    name: str
    folder: Path
    digest: str  # of its files, when it was loaded


def adapter_files(folder: Path) -> list[Path]:
    return [path for pattern in FILES for path in sorted(folder.glob(pattern))]


def not_an_adapter(source: str, files: Iterable[str], folder: str = "") -> ModelError:
    """A trainer leaves its checkpoints in folders, which may be among the source's `files`."""
    paths = (PurePath(source, file) for file in sorted(files))
    others = ", ".join(str(path.parent) for path in paths if path.name == CONFIG_FILE)
    problem = f"{PurePath(source, folder)} is not an adapter: it has no {CONFIG_FILE}"
    return ModelError(f"{problem}; these have one: {others:.500}" if others else problem)


def holds_adapter(files: Collection[str]) -> bool:
    """Whether these files are an adapter's, without a model of their own."""
    models = (file for file in files if "/" not in file and fnmatch(file, "model*.safetensors"))
    return CONFIG_FILE in files and not any(models) and not any(f.endswith(".onnx") for f in files)
