"""What to tell someone whose architecture does not convert."""

import re
from difflib import get_close_matches
from typing import Any

from greenroom.pipeline.convert.families import FAMILIES
from greenroom.pipeline.errors import ModelError

# For those whose names do not tell. A family that is not in FAMILIES is never suggested.
_RELATIVES = {
    "gemma2": "gemma3_text",
    "paligemma": "gemma3",
    "idefics2": "idefics3",
    "ministral": "mistral",
    "mixtral": "mistral",
    "pixtral": "mistral3",
    "mllama": "llama",
    "qwen3_next": "qwen3_5_moe",
    "smollm3": "llama",
}
_EXPORTS = (
    "ONNX exports of other architectures load, in the layout of ONNX Runtime GenAI, Optimum, "
    "transformers.js or Mobius"
)


def unknown_architecture(config: dict[str, Any], source: str) -> ModelError:
    kind = str(config.get("model_type"))
    problem = f"{source} has the unsupported architecture {kind!r:.80}"
    if relative := _nearest(kind, config.get("text_config")):
        return ModelError(
            f"{problem}; its nearest relative that converts is {relative}. {_EXPORTS}"
        )
    return ModelError(f"{problem}; {', '.join(FAMILIES)} convert. {_EXPORTS}")


def _nearest(kind: str, text_config: object) -> str | None:
    """By name, or else by the language model inside it."""
    kin = [family for family in FAMILIES if _stem(family) == _stem(kind)]
    inner = str(text_config.get("model_type")) if isinstance(text_config, dict) else None
    candidates = (_RELATIVES.get(kind), *get_close_matches(kind, kin, 1, cutoff=0), inner)
    return next((family for family in candidates if family in FAMILIES), None)


def _stem(kind: str) -> str:
    """`qwen` of qwen2_moe."""
    return re.split("[^a-z]", kind)[0]
