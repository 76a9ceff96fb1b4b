"""What every family's video processor provides. Its fields are the keys of transformers' config."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, Field, model_validator

from greenroom.pipeline.package.spec import Component, Tensors
from greenroom.pipeline.prompt.media.video.source import Reel, Video
from greenroom.pipeline.prompt.processors.base import Layout, Markup, Resolution

FrameCount = Annotated[int, Field(ge=1, le=4096)]


class VideoProcessor(BaseModel):
    """Its frames go through the vision encoder, so their features come out as a picture's do."""

    markup: ClassVar[Markup]

    @model_validator(mode="before")
    @classmethod
    def _share_the_config(cls, config: dict[str, Any]) -> dict[str, Any]:
        """A family's `still` is the picture processor that resizes and scales each frame."""
        return config | {"still": config}

    def suited_to(self, encoder: Component) -> Self:
        """With any limits that the encoder's graph has and the config does not state."""
        return self

    def measure(self, video: Video) -> Reel:
        return video.reel

    @abstractmethod
    def layout(self, reel: Reel, resolution: Resolution) -> Layout: ...

    @abstractmethod
    def prepare(self, video: Video, resolution: Resolution) -> Iterator[Tensors]: ...
