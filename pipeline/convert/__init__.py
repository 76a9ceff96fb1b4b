"""From a Hugging Face checkpoint to an ONNX package, without torch."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError
from tqdm.auto import tqdm

from greenroom.pipeline.convert.checkpoint import Checkpoint
from greenroom.pipeline.convert.families import idefics3, llama, qwen, whisper
from greenroom.pipeline.convert.writer import PackageWriter
from greenroom.pipeline.errors import ModelError, one_line
from greenroom.pipeline.files import read_mapping, read_mapping_if_present
from greenroom.pipeline.package.layouts import manifest
from greenroom.pipeline.package.reader import read_package

# A family writes its graphs, and returns its part of the manifest.
Family = Callable[[dict[str, Any], PackageWriter], dict[str, Any]]
FAMILIES: dict[str, Family] = {
    "llama": llama.convert,
    "qwen2": qwen.convert_qwen2,
    "qwen3": qwen.convert_qwen3,
    "idefics3": idefics3.convert,
    "whisper": whisper.convert,
}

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
    "processor_config.json",
    "generation_config.json",
)


def family_of(config: dict[str, Any], source: str) -> Family:
    kind = str(config.get("model_type"))
    if kind not in FAMILIES:
        known = ", ".join(FAMILIES)
        raise ModelError(f"{source} has the unsupported architecture {kind!r}; {known} convert")
    if "quantization_config" in config:
        raise ModelError(f"{source} is a quantised checkpoint, which is not supported")
    return FAMILIES[kind]


def convert(source_folder: Path, folder: Path, source: str, *, progress: bool = False) -> None:
    config = read_mapping(source_folder / "config.json")
    family = family_of(config, source)
    checkpoint = Checkpoint(source_folder)
    generation = read_mapping_if_present(source_folder / "generation_config.json")
    folder.mkdir(parents=True)
    for pattern in COPIED_FILES:
        for path in filter(Path.is_file, source_folder.glob(pattern)):
            copy = folder / path.relative_to(source_folder)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)

    bar = tqdm(
        desc="Converting", total=checkpoint.size, unit="B", unit_scale=True, disable=not progress
    )
    try:
        with bar, PackageWriter(checkpoint, folder, bar.update) as writer:
            content = family(config, writer)
            bar.update(checkpoint.size - bar.n)
        if generation.get("eos_token_id") is not None:
            content["tokens"] = manifest.Tokens.model_validate(generation).model_dump()
        defaults = manifest.Generation.model_validate(generation)
    except ValidationError as error:
        raise ModelError(f"the config of {source} is not supported: {one_line(error)}") from None

    header = {
        "schema_version": "v1",
        "greenroom": {"format": manifest.PACKAGE_FORMAT, "source": source},
    }
    content = header | content | {"generation": defaults.model_dump(exclude_none=True)}
    text = yaml.safe_dump(content, sort_keys=False, default_flow_style=None, width=100)
    (folder / manifest.FILE_NAMES[0]).write_text(text, encoding="utf-8")
    read_package(folder)
