"""From a Hugging Face checkpoint to an ONNX package, without torch."""

import errno
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError
from tqdm.auto import tqdm

from greenroom.pipeline.convert.checkpoint import Checkpoint
from greenroom.pipeline.convert.config import Model
from greenroom.pipeline.convert.families import FAMILIES
from greenroom.pipeline.convert.quantized.choice import scheme_of
from greenroom.pipeline.convert.quantized.schemes import Scheme
from greenroom.pipeline.convert.relatives import unknown_architecture
from greenroom.pipeline.convert.writer import PackageWriter
from greenroom.pipeline.errors import ModelError
from greenroom.pipeline.files import is_file, read_mapping
from greenroom.pipeline.package.layouts import manifest
from greenroom.pipeline.package.layouts.completion import named_token
from greenroom.pipeline.package.layouts.generation import Generation
from greenroom.pipeline.package.reader import read_package
from greenroom.pipeline.package.settings import with_value
from greenroom.pipeline.package.spec import PipelineSpec

# All that decides whether a model converts, short of its weights.
CONFIG_FILES = ("config.json", "generation_config.json")

# Patterns, for the files beside the weights that bear on an answer.
COPIED_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "processor_config.json",
    *CONFIG_FILES,
)


@dataclass(frozen=True)
class Recipe:
    model: Model
    scheme: Scheme | None
    settings: dict[str, Any]  # for the manifest


def read_recipe(checkpoint: Path, source: str) -> Recipe:
    """From `CONFIG_FILES` alone. Refuses what cannot be converted."""
    raw = read_mapping(checkpoint / "config.json")
    kind = str(raw.get("model_type"))
    if kind not in FAMILIES:
        raise unknown_architecture(raw, source)
    scheme = scheme_of(raw, source)
    try:
        model = FAMILIES[kind].model_validate(raw).model()
        generation = _generation_config(checkpoint, raw)
        defaults = Generation.model_validate(generation)
        settings = {"generation": defaults.model_dump(exclude_none=True)}
        if generation.get("eos_token_id") is not None:
            settings["tokens"] = manifest.Tokens.model_validate(generation).model_dump()
    except ValidationError as error:
        raise ModelError(f"the config of {source} is not supported: {with_value(error)}") from None
    return Recipe(model, scheme, settings)


def copied_files(checkpoint: Path) -> list[Path]:
    """Relative to it."""
    paths = (path for pattern in COPIED_FILES for path in checkpoint.glob(pattern))
    return [path.relative_to(checkpoint) for path in paths if is_file(path)]


def convert(source_folder: Path, folder: Path, source: str, *, progress: bool = False) -> None:
    recipe = read_recipe(source_folder, source)
    checkpoint = Checkpoint(source_folder, recipe.scheme)
    folder.mkdir(parents=True)
    if (size := checkpoint.shards.size) > (free := shutil.disk_usage(folder).free):
        problem = (
            f"converting {source} needs about {size / 1e9:.1f} GB, and {free / 1e9:.1f} are free"
        )
        raise OSError(errno.ENOSPC, problem)
    for name in copied_files(source_folder):
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(source_folder / name, folder / name)

    bar = tqdm(desc="Converting", total=size, unit="B", unit_scale=True, disable=not progress)
    with bar, PackageWriter(checkpoint, folder, bar.update) as writer:
        content = recipe.model.write(writer)
        bar.update(size - bar.n)
    finish_package(folder, recipe, content, source)


def finish_package(
    folder: Path, recipe: Recipe, content: dict[str, Any], source: str
) -> PipelineSpec:
    """Adds the manifest to a folder of graphs. `content` is their part of it."""
    header = {
        "schema_version": "v1",
        "greenroom": {"format": manifest.PACKAGE_FORMAT, "source": source},
    }
    content = header | content | recipe.settings
    content["tokens"] = {"eos_token_id": _end_tokens(folder, content)}
    text = yaml.safe_dump(content, sort_keys=False, default_flow_style=None, width=100)
    (folder / manifest.FILE_NAMES[0]).write_text(text, encoding="utf-8")
    return read_package(folder)


def _end_tokens(folder: Path, content: dict[str, Any]) -> list[int]:
    """Those that can be drawn. `config.json` may name a text's end but not a turn's."""
    tokens, tokenizer = content.get("tokens", {}).get("eos_token_id", []), folder / "tokenizer.json"
    if is_file(tokenizer) and not is_file(folder / "generation_config.json"):
        tokens = [*tokens, named_token(folder, tokenizer, "eos_token")]
    vocabulary = range(content["model"]["vocab_size"])
    return [token for token in dict.fromkeys(tokens) if token is not None and token in vocabulary]


def _generation_config(checkpoint: Path, config: dict[str, Any]) -> dict[str, Any]:
    """Without the file, transformers looks in the config, and then in its language model's."""
    if is_file(path := checkpoint / "generation_config.json"):
        return read_mapping(path)
    inner = config.get("text_config")
    outer = {key: value for key, value in config.items() if value is not None}
    return (inner if isinstance(inner, dict) else {}) | outer
