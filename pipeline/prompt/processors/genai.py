"""ONNX Runtime GenAI's processor configs, which list operations, put into transformers' terms."""

from pathlib import Path
from typing import Any

from PIL import Image
from pydantic import AliasChoices, AliasPath, BaseModel, Field

from greenroom.pipeline.files import read_settings

Config = dict[str, Any]

# These set nothing: pictures are always RGB, and a family fixes the order of its axes.
_IMPLIED = {"DecodeImage", "ConvertRGB", "Permute3D", "AudioDecoder", "AudioDecoderEx"}
_RESIZING = {"Resize", "Rescale", "Normalize", "PatchImage"}
_FILTERS = {
    "NEAREST": Image.Resampling.NEAREST,
    "LINEAR": Image.Resampling.BILINEAR,
    "CUBIC": Image.Resampling.BICUBIC,
    "LANCZOS": Image.Resampling.LANCZOS,
}


class _Package(BaseModel):
    family: str = Field(default="", validation_alias="type")
    image_file: str = Field(
        default="processor_config.json", validation_alias=AliasPath("vision", "config_filename")
    )
    audio_file: str = Field(
        default="audio_processor_config.json",
        validation_alias=AliasPath("speech", "config_filename"),
    )


class _Step(BaseModel):
    kind: str = Field(validation_alias=AliasPath("operation", "type"))
    attributes: Config = Field(default={}, validation_alias=AliasPath("operation", "attrs"))


class _Program(BaseModel):
    steps: list[_Step] = Field(
        default=[],
        validation_alias=AliasChoices(
            AliasPath("processor", "transforms"), AliasPath("feature_extraction", "sequence")
        ),
    )


def image_config(folder: Path) -> tuple[str, Config]:
    """The processor's name and settings. An unknown one is named by its operations."""
    package = _package(folder)
    steps = _steps(folder, package.image_file)
    if steps.keys() == {"Gemma4ImageTransform"}:
        return "Gemma4ImageProcessor", steps["Gemma4ImageTransform"]
    if "Resize" in steps and steps.keys() <= _RESIZING:
        if steps["Resize"].get("smart_resize"):
            return "Qwen2VLImageProcessor", _resizing(steps)
        if package.family.startswith("gemma3"):
            is_3n = package.family.startswith("gemma3n")
            return "SiglipImageProcessor" if is_3n else "Gemma3ImageProcessor", _resizing(steps)
    return " + ".join(steps), {}


def audio_config(folder: Path) -> tuple[str, Config]:
    steps = _steps(folder, _package(folder).audio_file)
    if steps.keys() == {"Gemma4LogMel"}:
        return "Gemma4AudioFeatureExtractor", steps["Gemma4LogMel"]
    return " + ".join(steps), {}


def _package(folder: Path) -> _Package:
    return _Package.model_validate(read_settings(folder, "genai_config.json").get("model", {}))


def _steps(folder: Path, name: str) -> dict[str, Config]:
    program = _Program.model_validate(read_settings(folder, name))
    return {step.kind: step.attributes for step in program.steps if step.kind not in _IMPLIED}


def _resizing(steps: dict[str, Config]) -> Config:
    """Most attributes already have transformers' names."""
    given = {name: value for attributes in steps.values() for name, value in attributes.items()}
    interpolation = str(given.get("interpolation", "CUBIC"))
    return given | {
        "size": steps["Resize"],
        "resample": _FILTERS.get(interpolation, interpolation),
        "do_rescale": "Rescale" in steps,
        "do_normalize": "Normalize" in steps,
        "image_mean": given.get("mean"),
        "image_std": given.get("std"),
    }
