"""Finding a package's processor config, and the processor that it names."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from greenroom.pipeline.errors import ModelError, one_line
from greenroom.pipeline.files import read_settings
from greenroom.pipeline.prompt.processors import genai
from greenroom.pipeline.prompt.processors.base import AudioProcessor, ImageProcessor
from greenroom.pipeline.prompt.processors.gemma import Gemma3nSquare, Gemma3Square, Gemma4Patches
from greenroom.pipeline.prompt.processors.gemma_audio import Gemma3nMel, Gemma4Mel
from greenroom.pipeline.prompt.processors.gemma_video import Gemma4Video
from greenroom.pipeline.prompt.processors.genai import Config
from greenroom.pipeline.prompt.processors.idefics3 import Idefics3Tiling
from greenroom.pipeline.prompt.processors.pixtral import PixtralLines
from greenroom.pipeline.prompt.processors.qwen import QwenPatches
from greenroom.pipeline.prompt.processors.qwen_video import Qwen2Video, Qwen3Video, Qwen25Video
from greenroom.pipeline.prompt.processors.smolvlm_video import SmolVlmVideo
from greenroom.pipeline.prompt.processors.video import VideoProcessor

_IMAGE_PROCESSORS: dict[str, type[ImageProcessor]] = {
    "Gemma3ImageProcessor": Gemma3Square,
    "Gemma4ImageProcessor": Gemma4Patches,
    "Idefics3ImageProcessor": Idefics3Tiling,
    "PixtralImageProcessor": PixtralLines,
    "Qwen2VLImageProcessor": QwenPatches,
    "Qwen2_5_VLImageProcessor": QwenPatches,
    "SiglipImageProcessor": Gemma3nSquare,
    "SmolVLMImageProcessor": Idefics3Tiling,
}
_AUDIO_PROCESSORS: dict[str, type[AudioProcessor]] = {
    "Gemma3nAudioFeatureExtractor": Gemma3nMel,
    "Gemma4AudioFeatureExtractor": Gemma4Mel,
}
# By the whole processor, which writes the prompt, or by the model, whose default that is.
_VIDEO_PROCESSORS: dict[str, type[VideoProcessor]] = {
    **dict.fromkeys(("SmolVLMProcessor", "smolvlm"), SmolVlmVideo),
    **dict.fromkeys(("Qwen2VLProcessor", "qwen2_vl"), Qwen2Video),
    **dict.fromkeys(("Qwen2_5_VLProcessor", "qwen2_5_vl"), Qwen25Video),
    **dict.fromkeys(("Qwen3VLProcessor", "qwen3_vl", "qwen3_vl_moe"), Qwen3Video),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), Qwen3Video),
    **dict.fromkeys(("Gemma4Processor", "gemma4"), Gemma4Video),
}

_P = TypeVar("_P", bound=BaseModel)


class NoProcessorError(Exception):
    """The package has none that is supported. It may still run with the operator's own."""


def image_processor(folder: Path) -> ImageProcessor:
    return _chosen(folder, _image_config, _IMAGE_PROCESSORS)


def audio_processor(folder: Path) -> AudioProcessor:
    return _chosen(folder, _audio_config, _AUDIO_PROCESSORS)


def video_processor(folder: Path) -> VideoProcessor:
    return _chosen(folder, _video_config, _VIDEO_PROCESSORS)


def _chosen(
    folder: Path, find: Callable[[Path], tuple[str, Config]], table: Mapping[str, type[_P]]
) -> _P:
    try:
        name, config = find(folder)
        if name not in table:
            raise NoProcessorError(f"{name} is not supported" if name else "it has no processor")
        return table[name].model_validate({k: v for k, v in config.items() if v is not None})
    except ValidationError as error:
        raise ModelError(f"{folder}: unsupported processor config: {one_line(error)}") from None


def _image_config(folder: Path) -> tuple[str, Config]:
    return _transformers_config(folder, "image_processor") or genai.image_config(folder)


def _audio_config(folder: Path) -> tuple[str, Config]:
    name, config = _transformers_config(folder, "feature_extractor") or genai.audio_config(folder)
    # Mobius writes out only the pictures' half of Gemma 4's processor.
    if not name and _image_config(folder)[0] == "Gemma4ImageProcessor":
        return "Gemma4AudioFeatureExtractor", {}
    return name, config


def _video_config(folder: Path) -> tuple[str, Config]:
    """Before videos had a config of their own, they had the pictures'."""
    whole, model = (read_settings(folder, f) for f in ("processor_config.json", "config.json"))
    if not isinstance(own := whole.get("video_processor"), dict):
        own = read_settings(folder, "video_preprocessor_config.json")
    own = own or read_settings(folder, "preprocessor_config.json")
    config = {"vision_config": model.get("vision_config")} | whole | own
    name = str(config.get("processor_class") or model.get("model_type"))
    if not own or name not in _VIDEO_PROCESSORS:
        raise NoProcessorError(
            "its configs name no video processor of SmolVLM2, a Qwen-VL or Gemma 4"
        )
    return name, config


def _transformers_config(folder: Path, section: str) -> tuple[str, Config] | None:
    """Newer packages nest it in the whole processor's config, and older ones keep it beside."""
    whole = read_settings(folder, "processor_config.json")
    own = whole.get(section)
    if not isinstance(own, dict):
        own = read_settings(folder, "preprocessor_config.json")
    name = str(own.get(f"{section}_type") or "").removesuffix("Fast").removesuffix("Pil")
    return (name, whole | own | {"processor": whole}) if name else None
