"""From what a caller gives to a `Prompt`: token ids, media, and the hashes of their content."""

import hashlib
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np

from greenroom.kernels.plan import Array
from greenroom.pipeline.errors import InputError
from greenroom.pipeline.package.spec import Component, PipelineSpec, Tensors
from greenroom.pipeline.prompt.messages import as_plain_text, normalize
from greenroom.pipeline.prompt.pictures import ImageSource, Picture
from greenroom.pipeline.prompt.positions import grid_positions
from greenroom.pipeline.prompt.preprocessor import Preprocessor
from greenroom.pipeline.prompt.template import ChatTemplate
from greenroom.pipeline.prompt.tiling import ImageProcessor, Resolution, Size, load_image_processor
from greenroom.pipeline.prompt.tokenizer import Tokenizer

_REMEMBERED_SIZES = 4096


@dataclass(frozen=True)
class Media:
    """One picture. Nothing is decoded or resized unless `feeds` is called."""

    encoder: Component
    digest: bytes
    start: int  # the position of its first token
    parts: int
    feeds: Callable[[], Iterator[Tensors]]
    grid: tuple[int, int, int] | None = None  # time, height and width, in patches


@dataclass(frozen=True)
class Prompt:
    input_ids: list[int]
    media: list[Media] = field(default_factory=list)
    tensors: Tensors = field(default_factory=dict)  # supplied, by endpoint
    positions: Array | None = None  # int64 [axes, tokens]; None means plain counting

    def content_hashes(self) -> list[tuple[int, bytes]]:
        """Each with the first position that it can affect."""
        hashes = [(media.start, media.digest) for media in self.media]
        for name, array in sorted(self.tensors.items()):
            header = repr((name, array.dtype.name, array.shape)).encode()
            hashes.append((0, hashlib.sha256(header + array.tobytes()).digest()))
        return hashes


class PromptBuilder:
    def __init__(self, spec: PipelineSpec, preprocessor: Preprocessor | None = None) -> None:
        self._spec = spec
        self._preprocessor = preprocessor
        self.tokenizer = Tokenizer(spec.tokenizer) if spec.tokenizer else None
        self._template = ChatTemplate.find(spec.folder)
        self._vision = next((c for c in spec.order if c.modality == "image"), None)
        # So that a picture whose features are cached need not even be decoded.
        self._sizes: dict[bytes, Size] = {}

    def from_ids(self, input_ids: Sequence[int]) -> Prompt:
        try:
            ids = list(map(operator.index, input_ids))
        except TypeError:
            raise InputError("input_ids must be a flat list of integers") from None
        if not ids:
            raise InputError("the prompt has no tokens")
        self.check_vocabulary(ids, "input_ids")
        return Prompt(ids)

    def from_chat(
        self,
        prompt: str | Sequence[Mapping[str, Any]],
        images: Sequence[ImageSource],
        resolution: Resolution,
    ) -> Prompt:
        if self.tokenizer is None:
            raise InputError("this package has no tokenizer, so it takes only input_ids")
        messages, sources = normalize(prompt, images)
        if sources and self._vision is None:
            raise InputError("this model takes no images: it has no vision encoder")
        if self._template is None:
            if sources or not isinstance(prompt, str):
                raise InputError("this model has no chat template, so it takes only plain text")
            return self.from_ids(self.tokenizer.encode(prompt, with_bos=True))

        takes_parts = any(component.modality for component in self._spec.order)
        shaped = messages if takes_parts else list(map(as_plain_text, messages))
        ids = self.tokenizer.encode_guarded(self._template.render(self.tokenizer.guard(shaped)))
        ids = self.from_ids(ids).input_ids
        return self._place_pictures(ids, sources, resolution) if sources else Prompt(ids)

    def check_vocabulary(self, tokens: Sequence[int], role: str) -> None:
        size = self._spec.vocab_size
        if (stray := next((t for t in tokens if not 0 <= t < size), None)) is not None:
            raise InputError(f"{role}: token {stray} is outside the vocabulary of {size}")

    def checked_tensors(self, tensors: Mapping[str, Any]) -> Tensors:
        spec, checked = self._spec, {}
        known = [c.endpoint(port) for c in spec.order for port in spec.data_inputs(c)]
        for name, value in tensors.items():
            port = spec.port(name) if name in known else None
            if port is None:
                raise InputError(
                    f"there is no input {name!r}; there are: {', '.join(known) or 'none'}"
                )
            array = np.asarray(value)
            if not (np.can_cast(array.dtype, port.dtype, "same_kind") and port.admits(array.shape)):
                raise InputError(f"{name} must be {port}, not {array.dtype}{list(array.shape)}")
            checked[name] = array.astype(port.dtype, copy=False)
        return checked

    def check_placeholders(self, prompt: Prompt) -> None:
        """Placeholders with nothing to fill them would fail deep inside the embedding."""
        for modality, token in self._spec.placeholders.items():
            if token in prompt.input_ids and not (prompt.media or prompt.tensors):
                raise InputError(f"the prompt has {modality} placeholders, but no {modality}")

    def positions(self, prompt: Prompt) -> Array | None:
        endpoint, placeholder = self._spec.io.grids, self._spec.placeholders.get("image")
        if endpoint is None or placeholder is None:
            return None
        grids = prompt.tensors.get(endpoint, np.array([m.grid for m in prompt.media if m.grid]))
        if grids.size:
            return grid_positions(prompt.input_ids, placeholder, grids)
        if placeholder in prompt.input_ids:
            raise InputError(f"the positions of the image placeholders need {endpoint}")
        return None

    @cached_property
    def _processor(self) -> ImageProcessor:
        return load_image_processor(self._spec.folder)

    def _place_pictures(
        self, ids: list[int], sources: Sequence[ImageSource], resolution: Resolution
    ) -> Prompt:
        assert self.tokenizer and self._vision
        processor, placeholder = self._processor, self._spec.placeholders.get("image")
        places = [position for position, token in enumerate(ids) if token == placeholder]
        if len(places) != len(sources):
            raise InputError(f"the chat template placed {len(places)} of {len(sources)} images")

        expanded: list[int] = []
        media, copied = [], 0
        for number, (place, source) in enumerate(zip(places, sources, strict=True), 1):
            picture = Picture.of(source, number)
            text, parts = processor.layout(self._size(picture), resolution)
            expanded += ids[copied:place]
            digest = hashlib.sha256(picture.digest + repr(resolution).encode()).digest()
            feeds = partial(self._feeds, picture, resolution)
            media.append(Media(self._vision, digest, len(expanded), parts, feeds))
            expanded += self.tokenizer.encode(text, as_text=False)
            copied = place + 1
        return Prompt(expanded + ids[copied:], media)

    def _size(self, picture: Picture) -> Size:
        if (size := self._sizes.get(picture.digest)) is None:
            if len(self._sizes) >= _REMEMBERED_SIZES:
                self._sizes.clear()
            size = self._sizes[picture.digest] = picture.decode().size
        return size

    def _feeds(self, picture: Picture, resolution: Resolution) -> Iterator[Tensors]:
        yield from self._processor.feeds(picture.decode(), resolution)
