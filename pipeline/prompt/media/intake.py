"""From pictures, videos or sounds to their text in the prompt, and to their encoder's inputs."""

import hashlib
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from cachetools import LRUCache, cached

from greenroom.pipeline.errors import InputError, ModelError
from greenroom.pipeline.package.spec import Component, PipelineSpec, Tensors
from greenroom.pipeline.prompt import tensors
from greenroom.pipeline.prompt.media.audio.source import Sound
from greenroom.pipeline.prompt.media.image.source import Picture
from greenroom.pipeline.prompt.media.preprocessor import Preprocessor, preprocess
from greenroom.pipeline.prompt.media.video.source import Video, open_video
from greenroom.pipeline.prompt.processors import choice
from greenroom.pipeline.prompt.processors.base import Layout, Markup, Processor, Resolution
from greenroom.pipeline.prompt.text.tokenizer import Tokenizer

_REMEMBERED_EXTENTS = 1024

_Item = Picture | Video | Sound


@dataclass(frozen=True)
class Deferred:
    """`open` is called just before it is decoded, and may raise to end the work on its prompt."""

    open: Callable[[], bytes]
    is_low_detail: bool  # whatever its request says of the others


@dataclass(frozen=True)
class _Modality:
    noun: str
    sense: str
    carrier: str  # the modality whose encoder and whose input of the embedding it takes
    open: Callable[[Any, int], _Item]
    processor: Callable[[Path, Component], Processor[Any]]
    bound: str | None = None  # the field of a `Resolution` that shrinks it


_MODALITIES = {
    "image": _Modality(
        "images",
        "vision",
        "image",
        Picture.of,
        lambda folder, encoder: choice.image_processor(folder).suited_to(encoder),
        "max_pixels",
    ),
    "video": _Modality(
        "videos",
        "vision",
        "image",
        open_video,
        lambda folder, encoder: choice.video_processor(folder).suited_to(encoder),
        "video_pixels",
    ),
    "audio": _Modality(
        "audio", "audio", "audio", Sound.of, lambda folder, _: choice.audio_processor(folder)
    ),
}


@dataclass(frozen=True)
class Attachment:
    layout: Layout
    digest: bytes  # of all that its features depend on
    feeds: Callable[[], Iterator[Tensors]]
    # The same picture or video within so many pixels. None for what cannot be shrunk.
    shrink: Callable[[int], "Attachment"] | None = None

    def within(self, pixels: int) -> "Attachment":
        """Itself if that changes nothing, so that its features are still found in the cache."""
        smaller = self.shrink(pixels) if self.shrink else self
        return self if smaller.layout == self.layout else smaller


class Intake:
    """One modality of one package. The operator's preprocessor has the first word."""

    def __init__(
        self, spec: PipelineSpec, name: str, tokenizer: Tokenizer, preprocessor: Preprocessor | None
    ) -> None:
        modality = self._modality = _MODALITIES[name]
        encoder = next((c for c in spec.order if c.modality == modality.carrier), None)
        if encoder is None:
            cause = f"it has no {modality.sense} encoder"
            raise InputError(f"this model takes no {modality.noun}: {cause}")
        placeholder = tokenizer.special_token(spec.placeholders.get(modality.carrier))
        if placeholder is None:
            cause = f"none of its special tokens is the {modality.carrier} placeholder"
            cause += "; for speech, use `greenroom transcribe`" if name == "audio" else ""
            raise InputError(f"this model takes {modality.noun} only as `tensors`: {cause}")

        self.name = name
        self.encoder = encoder
        self.carrier = tokenizer.added[placeholder]  # the placeholder that the embedding knows
        self._spec = spec
        self._tokenizer = tokenizer
        self._ports = {port: encoder.inputs[port] for port in spec.data_inputs(encoder)}
        self._preprocessor = None if name == "video" else preprocessor
        # So that media whose features are cached need not even be decoded.
        self._measure = cached(
            LRUCache(_REMEMBERED_EXTENTS), key=lambda _, item: item.digest, lock=threading.Lock()
        )(lambda processor, item: processor.measure(item))
        self._processor: Processor[Any] | None = None
        self.markup = Markup(placeholder, placeholder)
        try:
            self._processor = self._own_processor(placeholder)
            self.markup = self._processor.markup
        except (InputError, ModelError):
            if self._preprocessor is None:
                raise
        self.placeholder = tokenizer.added[self.markup.placeholder]

    def attach(self, sources: Sequence[Any], resolution: Resolution) -> list[Attachment]:
        return [self._attach(each, number, resolution) for number, each in enumerate(sources, 1)]

    def count_tokens(self, attachment: Attachment) -> int:
        """Of its layout. A run of placeholders is counted, and only its first is tokenised."""
        text, slot = attachment.layout.text, self.markup.placeholder
        short = re.sub(f"(?:{re.escape(slot)})++", lambda _: slot, text)
        others = len(self._tokenizer.encode(short, as_text=False)) - short.count(slot)
        return others + text.count(slot)

    def _attach(self, source: Any, number: int, resolution: Resolution) -> Attachment:
        if isinstance(source, Deferred):
            if source.is_low_detail:
                resolution = resolution.model_copy(update={"detail": "low"})
            source = source.open()
        item = self._modality.open(source, number)
        return self._by_operator(item) or self._by_package(item, resolution)

    def _own_processor(self, placeholder: str) -> Processor[Any]:
        is_carried = self._modality is not _MODALITIES[self._modality.carrier]
        try:
            processor = self._modality.processor(self._spec.folder, self.encoder)
            if (theirs := processor.markup.placeholder) == placeholder:
                return processor
            if is_carried and self._tokenizer.special_tokens_in(theirs):
                return processor
            cause = f"its placeholder is {placeholder}, and its processor's is {theirs}"
        except choice.NoProcessorError as error:
            cause = str(error)
        if is_carried:
            raise InputError(f"this model takes no {self._modality.noun}: {cause}")
        ways = "as `tensors` or through a `preprocessor`"
        raise InputError(f"this model takes {self._modality.noun} only {ways}: {cause}")

    def _by_operator(self, item: _Item) -> Attachment | None:
        if not isinstance(item, Picture | Sound):
            return None
        result = self._preprocessor and preprocess(self._preprocessor, item, self._spec.context)
        if not result:
            return None
        (given, tokens), encoder = result, self.encoder
        try:
            feed = tensors.checked(given, self._ports)
            if missing := sorted(self._ports.keys() - feed.keys() - encoder.optional.keys()):
                raise InputError(f"{missing[0]} is missing")
        except InputError as error:
            raise InputError(f"the preprocessor does not fit {encoder.name}: {error}") from None
        by_endpoint = {encoder.endpoint(port): array for port, array in feed.items()}
        grid = by_endpoint.get(self._spec.io.grids or "")
        layout = Layout(self.markup.spell(tokens), grid=None if grid is None else tuple(grid.flat))
        return Attachment(layout, tensors.digest(by_endpoint), partial(iter, [feed]))

    def _by_package(self, item: _Item, resolution: Resolution) -> Attachment:
        processor = self._processor or self._own_processor(self.markup.placeholder)  # says why not
        return self._at(resolution, processor, item, self._measure(processor, item))

    def _at(
        self, resolution: Resolution, processor: Processor[Any], item: _Item, extent: Any
    ) -> Attachment:
        field = self._modality.bound or ""

        def shrink(pixels: int) -> Attachment:
            bound = {field: min(pixels, getattr(resolution, field) or pixels)}
            return self._at(resolution.model_copy(update=bound), processor, item, extent)

        def feeds() -> Iterator[Tensors]:
            for feed in processor.prepare(item, resolution):
                absent = self.encoder.optional.keys() - feed.keys()
                yield tensors.bound(feed, {n: p for n, p in self._ports.items() if n not in absent})

        layout = processor.layout(extent, resolution)
        is_picture = isinstance(item, Picture)
        # A video's is the same for all bounds that give one layout, as those of a chat's turns may.
        seen = (resolution.detail, resolution.max_pixels) if is_picture else ()
        digest = hashlib.sha256(item.digest + repr((seen, layout.excerpt, layout.grid)).encode())
        return Attachment(layout, digest.digest(), feeds, shrink if field else None)
