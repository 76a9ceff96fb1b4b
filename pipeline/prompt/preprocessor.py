"""An operator's own way from a picture or a sound to its encoder's inputs."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from numpy.typing import ArrayLike
from PIL import Image

if TYPE_CHECKING:
    from greenroom.pipeline.prompt.sounds import Sound

# It returns the encoder's inputs by port, and how many placeholder tokens their features fill.
# None leaves this picture or sound to the package's own processor.
Preprocessor = Callable[["Image.Image | Sound"], tuple[Mapping[str, ArrayLike], int] | None]
