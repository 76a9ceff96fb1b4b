"""From pictures or sounds to their text in the prompt, and to the inputs of their encoder."""

import hashlib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from greenroom.pipeline.errors import InputError, ModelError
from greenroom.pipeline.package.spec import Component, PipelineSpec, Tensors
from greenroom.pipeline.prompt import tensors
from greenroom.pipeline.prompt.media.pictures import DeferredPicture, Picture
from greenroom.pipeline.prompt.media.preprocessor import Preprocessor, preprocess
from greenroom.pipeline.prompt.media.sounds import Sound
from greenroom.pipeline.prompt.processors import choice
from greenroom.pipeline.prompt.processors.base import Layout, Markup, Processor, Resolution
from greenroom.pipeline.prompt.text.tokenizer import Tokenizer

_REMEMBERED_EXTENTS = 1024


@dataclass(frozen=True)
class _Modality:
    noun: str
    sense: str
    open: Callable[[Any, int], Picture | Sound]
    processor: Callable[[Path, Component], Processor[Any]]


_MODALITIES = {
    "image": _Modality(
        "images",
        "vision",
        Picture.of,
        lambda folder, encoder: choice.image_processor(folder).suited_to(encoder),
    ),
    "audio": _Modality(
        "audio", "audio", Sound.of, lambda folder, _: choice.audio_processor(folder)
    ),
}


@dataclass(frozen=True)
class Attachment:
    layout: Layout
    digest: bytes  # of all that its features depend on
    feeds: Callable[[], Iterator[Tensors]]
    # The same picture within so many pixels. None for what cannot be shrunk.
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
        encoder = next((c for c in spec.order if c.modality == name), None)
        if encoder is None:
            cause = f"it has no {modality.sense} encoder"
            raise InputError(f"this model takes no {modality.noun}: {cause}")
        placeholder = tokenizer.special_token(spec.placeholders.get(name))
        if placeholder is None:
            cause = f"none of its special tokens is the {name} placeholder"
            cause += "; for speech, use `greenroom transcribe`" if name == "audio" else ""
            raise InputError(f"this model takes {modality.noun} only as `tensors`: {cause}")

        self.encoder = encoder
        self._spec = spec
        self._tokenizer = tokenizer
        self._ports = {port: encoder.inputs[port] for port in spec.data_inputs(encoder)}
        self._preprocessor = preprocessor
        # So that media whose features are cached need not even be decoded.
        self._extents: dict[bytes, Any] = {}
        self._processor: Processor[Any] | None = None
        self.markup = Markup(placeholder, placeholder)
        try:
            self._processor = self._own_processor(placeholder)
            self.markup = self._processor.markup
        except (InputError, ModelError):
            if preprocessor is None:
                raise

    def attach(self, sources: Sequence[Any], resolution: Resolution) -> list[Attachment]:
        return [self._attach(each, number, resolution) for number, each in enumerate(sources, 1)]

    def count_tokens(self, attached: Sequence[Attachment]) -> int:
        """Of their layouts. A run of placeholders is counted, and only its first is tokenised."""
        text, slot = "".join(each.layout.text for each in attached), self.markup.placeholder
        short = re.sub(f"(?:{re.escape(slot)})++", lambda _: slot, text)
        others = len(self._tokenizer.encode(short, as_text=False)) - short.count(slot)
        return others + text.count(slot)

    def _attach(self, source: Any, number: int, resolution: Resolution) -> Attachment:
        if isinstance(source, DeferredPicture):
            if source.is_low_detail:
                resolution = resolution.model_copy(update={"detail": "low"})
            source = source.open()
        item = self._modality.open(source, number)
        return self._by_operator(item) or self._by_package(item, resolution)

    def _own_processor(self, placeholder: str) -> Processor[Any]:
        try:
            processor = self._modality.processor(self._spec.folder, self.encoder)
            if (theirs := processor.markup.placeholder) == placeholder:
                return processor
            cause = f"its placeholder is {placeholder}, and its processor's is {theirs}"
        except choice.NoProcessorError as error:
            cause = str(error)
        ways = "as `tensors` or through a `preprocessor`"
        raise InputError(f"this model takes {self._modality.noun} only {ways}: {cause}")

    def _by_operator(self, item: Picture | Sound) -> Attachment | None:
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

    def _by_package(self, item: Picture | Sound, resolution: Resolution) -> Attachment:
        processor = self._processor or self._own_processor(self.markup.placeholder)  # says why not
        if (extent := self._extents.get(item.digest)) is None:
            if len(self._extents) >= _REMEMBERED_EXTENTS:
                self._extents.clear()
            extent = self._extents[item.digest] = processor.measure(item)
        return self._at(resolution, processor, item, extent)

    def _at(
        self, resolution: Resolution, processor: Processor[Any], item: Picture | Sound, extent: Any
    ) -> Attachment:
        def shrink(pixels: int) -> Attachment:
            bound = {"max_pixels": min(pixels, resolution.max_pixels or pixels)}
            return self._at(resolution.model_copy(update=bound), processor, item, extent)

        def feeds() -> Iterator[Tensors]:
            for feed in processor.prepare(item, resolution):
                absent = self.encoder.optional.keys() - feed.keys()
                yield tensors.bound(feed, {n: p for n, p in self._ports.items() if n not in absent})

        is_picture = isinstance(item, Picture)
        setting = repr(resolution).encode() if is_picture else b""
        digest = hashlib.sha256(item.digest + setting).digest()
        layout = processor.layout(extent, resolution)
        return Attachment(layout, digest, feeds, shrink if is_picture else None)
