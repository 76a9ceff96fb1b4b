"""Choosing among the files of an Optimum or transformers.js export, from their names alone."""

from collections.abc import Collection
from pathlib import Path, PurePath

from greenroom.pipeline.errors import InputError

# Each variant's suffix, the most exact first.
SUFFIXES = {"fp32": "", "fp16": "_fp16", "int8": "_int8", "uint8": "_uint8", "q8": "_quantized"}
SUFFIXES |= {name: f"_{name}" for name in ("q4", "bnb4", "q4f16", "q2", "q2f16", "q1", "q1f16")}

# The graphs that can decode, in order of preference, and those that may stand before one.
DECODERS = ("decoder_model_merged", "model", "decoder_with_past_model", "decoder_model")
_FEEDERS = ("encoder_model", "vision_encoder", "audio_encoder", "embed_tokens")
_PLACES = ("", "onnx/")


def graph_files(folder: Path) -> set[str]:
    return {f"{place}{path.name}" for place in _PLACES for path in (folder / place).glob("*.onnx")}


def variants(files: Collection[str]) -> list[str]:
    """Those in which there is a decoder."""
    return [name for name in SUFFIXES if any(_find(files, stem, [name]) for stem in DECODERS)]


def choose(files: Collection[str], variant: str | None) -> dict[str, str]:
    """The file of each graph that will run, by stem. One that lacks the variant is at its best."""
    there = variants(files)
    variant = "q8" if variant == "quantized" else variant or there[0]
    if variant not in there:
        raise InputError(f"there is no variant {variant!r}; there are: {', '.join(there)}")
    decoder = next(stem for stem in DECODERS if _find(files, stem, [variant]))
    stems = [*_FEEDERS, decoder]
    if decoder == "decoder_with_past_model" and _find(files, "encoder_model", SUFFIXES):
        stems.insert(-1, "decoder_model")
    found = {stem: _find(files, stem, [variant, *SUFFIXES]) for stem in stems}
    return {stem: file for stem, file in found.items() if file}


def names_folder(variant: str, folder: PurePath) -> bool:
    """Whether it is the folder's path, or the end of it."""
    parts = PurePath(variant).parts
    return bool(parts) and folder.parts[-len(parts) :] == parts


def refuse_variant(model: object, variant: str | None) -> None:
    if variant:
        raise InputError(f"there is no variant {variant!r}: {model} comes in one form only")


def _find(files: Collection[str], stem: str, among: Collection[str]) -> str | None:
    names = (f"{place}{stem}{SUFFIXES[variant]}.onnx" for variant in among for place in _PLACES)
    return next((name for name in names if name in files), None)
