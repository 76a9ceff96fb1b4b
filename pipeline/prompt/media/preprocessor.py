"""An operator's own way from a picture or a sound to its encoder's inputs."""

import operator
from collections.abc import Callable, Mapping

from numpy.typing import ArrayLike
from PIL import Image

from greenroom.pipeline.errors import GreenroomError, InputError, one_line
from greenroom.pipeline.prompt.media.audio.source import Sound
from greenroom.pipeline.prompt.media.image.source import Picture

# The encoder's inputs by port, and how many placeholder tokens their features fill.
Preprocessed = tuple[Mapping[str, ArrayLike], int]
# None leaves this picture or sound to the package's own processor.
Preprocessor = Callable[[Image.Image | Sound], Preprocessed | None]


def preprocess(
    preprocessor: Preprocessor, item: Picture | Sound, max_tokens: int
) -> Preprocessed | None:
    # A copy, as Pillow's `thumbnail` and `paste` work in place.
    name, content = item.name, item.decode().copy() if isinstance(item, Picture) else item
    try:
        result = preprocessor(content)
    except GreenroomError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {one_line(error)}"
        raise InputError(f"the preprocessor failed on {name}: {cause}") from error
    if result is None:
        return None
    try:
        tensors, tokens = result
        tensors, tokens = dict(tensors), operator.index(tokens)
    except (TypeError, ValueError):
        expected = "(a dict of tensors, a number of tokens), or None"
        raise InputError(f"the preprocessor must return {expected}") from None
    if not 1 <= tokens <= max_tokens:
        raise InputError(f"the preprocessor gave {name} {tokens} tokens, not 1 to {max_tokens}")
    return tensors, tokens
