"""What the configs of all families share."""

from typing import Literal

from pydantic import ValidationError

from greenroom.pipeline.errors import one_line
from greenroom.pipeline.package.layouts.manifest import Section, Unsupported


class ModelConfig(Section):
    """transformers obeys these in any model. Defaults are its own, which it may leave unsaved."""

    per_layer_config: Unsupported = None
    transformers_weights: Unsupported = None
    is_causal: Literal[True] = True


def with_value(error: ValidationError) -> str:
    """The first problem, with the field's name and what it holds."""
    first = error.errors()[0]
    if first["type"] == "missing" or not first["loc"]:
        return one_line(error)
    return f"{one_line(error)} (it is {first['input']!r:.120})"
