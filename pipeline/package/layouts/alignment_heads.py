"""Finding a decoder's alignment heads, from its config."""

from collections.abc import Collection, Mapping

from pydantic import BaseModel, Field, NonNegativeInt, ValidationError, field_validator

from greenroom.pipeline.package.alignment import Alignment, Head
from greenroom.pipeline.package.graph import Graph, attributes


class _Settings(BaseModel):
    alignment_heads: list[tuple[NonNegativeInt, NonNegativeInt]] = Field(min_length=1)
    median_filter_width: int = Field(default=7, ge=1, le=99)

    @field_validator("median_filter_width")
    @classmethod
    def _has_a_middle(cls, width: int) -> int:
        if width % 2 == 0:
            raise ValueError("it must be odd")
        return width


def find_alignment(
    settings: Mapping[str, object], decoder: Graph, held: Collection[str]
) -> Alignment | str:
    """Or why there is none, which is no error: distilled models keep their teacher's list.

    `held` are the decoder's inputs that last a whole request.
    """
    try:
        named = _Settings.model_validate(settings)
    except ValidationError as error:
        problem = error.errors()[0]
        return f"its config has no valid `{problem['loc'][0]}`"
    layers = [
        node
        for node in decoder.nodes("MultiHeadAttention")
        if node.input[1] in held and not any(node.input[3:])  # no bias, and no mask
    ]
    shapes = [decoder.inputs[node.input[1]].shape or () for node in layers]
    if len(set(shapes)) != 1 or len(shapes[0]) != 4:
        return "its decoder does not take the keys of its cross-attention from the encoder"
    _, count, _, size = shapes[0]
    heads = []
    for layer, number in named.alignment_heads:
        if layer >= len(layers) or number >= (count or 0) or not size:
            return f"`alignment_heads` names head {number} of layer {layer}, which it does not have"
        scale = attributes(layers[layer]).get("scale") or size**-0.5
        heads.append(Head(layers[layer].input[0], layers[layer].input[1], number, scale))
    return Alignment(tuple(heads), size or 0, named.median_filter_width)
