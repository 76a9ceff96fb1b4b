"""A LoRA adapter's folder, as a part of a model."""

from collections.abc import Collection
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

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


def holds_adapter(files: Collection[str]) -> bool:
    """Whether these files are an adapter's, without a model of their own."""
    models = (file for file in files if "/" not in file and fnmatch(file, "model*.safetensors"))
    return CONFIG_FILE in files and not any(models) and not any(f.endswith(".onnx") for f in files)
