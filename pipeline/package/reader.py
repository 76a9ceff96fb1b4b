"""From a folder to a `PipelineSpec`, by the reader of its layout."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

from pydantic import ValidationError

from greenroom.pipeline.errors import ModelError, one_line
from greenroom.pipeline.files import is_file
from greenroom.pipeline.package import checksums
from greenroom.pipeline.package.layouts import from_genai, from_manifest, from_optimum, manifest
from greenroom.pipeline.package.layouts.variants import (
    graph_files,
    names_folder,
    refuse_variant,
    variants,
)
from greenroom.pipeline.package.spec import PipelineSpec

# The files that describe a package's graphs, in order of precedence.
DESCRIPTIONS = (*manifest.FILE_NAMES, from_genai.FILE_NAME)


def find_manifest(folder: Path) -> Path | None:
    return next((folder / name for name in manifest.FILE_NAMES if is_file(folder / name)), None)


def is_described(folder: Path) -> bool:
    return any(is_file(folder / name) for name in DESCRIPTIONS)


def is_export(folder: Path) -> bool:
    """Whether it has graphs as Optimum and transformers.js name them."""
    return is_file(folder / "config.json") and bool(variants(graph_files(folder)))


def read_package(folder: Path, variant: str | None = None) -> PipelineSpec:
    """`variant` chooses among an export's quantised files; by default, the most exact."""
    folder = folder.absolute()
    checksums.check(folder)
    if variant and names_folder(variant, folder) and not _has_variant(folder, variant):
        variant = None  # it has chosen this package among a repository's
    read: Callable[[], PipelineSpec]
    if is_described(folder):
        refuse_variant(folder, variant)
    if source := find_manifest(folder):
        read = partial(from_manifest.read, source)
    elif is_file(source := folder / from_genai.FILE_NAME):
        read = partial(from_genai.read, folder)
    elif is_export(source := folder):
        read = partial(from_optimum.read, folder, variant)
    else:
        raise not_a_package(folder)
    try:
        return replace(read(), variant=variant) if variant else read()
    except (ValidationError, ModelError) as error:
        problem = one_line(error)
        names_a_file = str(source) in problem or f"{folder}/" in problem
        raise ModelError(problem if names_a_file else f"{source}: {problem}") from None


def _has_variant(folder: Path, variant: str) -> bool:
    return not is_described(folder) and variant in variants(graph_files(folder))


def has_graphs(folder: Path) -> bool:
    return any(chain(folder.glob("*.onnx"), folder.glob("*/*.onnx")))


def not_a_package(folder: Path) -> ModelError:
    problem = f"{folder} has no {manifest.FILE_NAMES[0]}"
    if has_graphs(folder):
        return ModelError(f"{problem} for its graphs; `greenroom inspect --draft` writes one")
    return ModelError(f"{problem}, {from_genai.FILE_NAME} or config.json")
