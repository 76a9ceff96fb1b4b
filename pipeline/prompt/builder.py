"""From what a caller gives to a `Prompt`: token ids, media, and the hashes of their content."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import accumulate
from typing import Any

import numpy as np

from greenroom.kernels.arrays import Array
from greenroom.pipeline.errors import InputError
from greenroom.pipeline.package.spec import Component, PipelineSpec, Tensors, owner
from greenroom.pipeline.prompt import tensors
from greenroom.pipeline.prompt.media.intake import Attachment, Intake
from greenroom.pipeline.prompt.media.pictures import ImageSource
from greenroom.pipeline.prompt.media.positions import grid_positions
from greenroom.pipeline.prompt.media.preprocessor import Preprocessor
from greenroom.pipeline.prompt.media.shrinking import shrunk
from greenroom.pipeline.prompt.media.sounds import AudioSource
from greenroom.pipeline.prompt.messages import Conversation, Tools, normalize
from greenroom.pipeline.prompt.processors.base import Grid, Resolution
from greenroom.pipeline.prompt.room import Room
from greenroom.pipeline.prompt.text.channels import channel_markers
from greenroom.pipeline.prompt.text.framing import framing_tokens
from greenroom.pipeline.prompt.text.template import ChatTemplate, ChatTemplates
from greenroom.pipeline.prompt.text.tokenizer import Tokenizer
from greenroom.pipeline.prompt.tools.prompt import for_template

_NO_TEMPLATE = ChatTemplate("{{ messages[0].content }}", {})


@dataclass(frozen=True)
class Media:
    """One picture or sound. Its tensors are not made unless `feeds` is called."""

    encoder: Component
    digest: bytes
    start: int  # the position of its first placeholder
    parts: int
    feeds: Callable[[], Iterator[Tensors]]
    grid: Grid | None = None


@dataclass(frozen=True)
class Prompt:
    input_ids: list[int]
    media: list[Media] = field(default_factory=list)
    tensors: Tensors = field(default_factory=dict)  # supplied, by endpoint
    positions: Array | None = None  # int64 [axes, tokens]; None means plain counting
    warnings: Sequence[str] = ()  # of what the model does not see as it was given
    salt: bytes = b""

    def salted(self, salt: bytes) -> "Prompt":
        """The same prompt, whose pages and media are found only under this salt."""
        media = [replace(each, digest=salt + each.digest) for each in self.media]
        return replace(self, media=media, salt=salt)

    def content_hashes(self) -> list[tuple[int, bytes]]:
        """Each with the first position that it can affect."""
        hashes = [(media.start, media.digest) for media in self.media]
        if self.salt:
            hashes.append((0, self.salt))
        return [*hashes, (0, tensors.digest(self.tensors))] if self.tensors else hashes


class PromptBuilder:
    def __init__(self, spec: PipelineSpec, preprocessor: Preprocessor | None = None) -> None:
        self._spec = spec
        self._preprocessor = preprocessor
        self.tokenizer = Tokenizer(spec.tokenizer) if spec.tokenizer else None
        self.templates = ChatTemplates(spec.folder)
        self.room = Room(spec.context, spec.context)  # until the engine's own limits are known
        self._intakes: dict[str, Intake] = {}  # made on first use: text needs no processor

    @cached_property
    def framing(self) -> frozenset[int]:
        """The tokens that an answer's text leaves out by default."""
        if self.tokenizer is None:
            return frozenset()
        return framing_tokens(self._spec, self.tokenizer, self.templates.default)

    @cached_property
    def channel_markers(self) -> dict[int, str]:
        template, tokenizer = self.templates.default, self.tokenizer
        return channel_markers(template.source, tokenizer.added) if template and tokenizer else {}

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
        prompt: Conversation,
        images: Sequence[ImageSource],
        resolution: Resolution,
        *,
        audio: Sequence[AudioSource] = (),
        tools: Tools | None = None,
        max_tokens: int | None = None,
        lead: str = "",
    ) -> Prompt:
        """`lead` is written after the template's text, as the start of the answer."""
        tokenizer = self.tokenizer
        if tokenizer is None:
            raise InputError("this package has no tokenizer, so it takes only input_ids")
        template = self.templates.chosen(has_tools=tools is not None)
        if template is None and (tools or not isinstance(prompt, str)):
            raise InputError("this model has no chat template, so it takes no messages or tools")
        messages, sources = normalize(prompt, {"image": images, "audio": audio}, tools)
        intakes = {modality: self._intake(modality, tokenizer) for modality in sources}
        markers = {modality: intake.markup.marker for modality, intake in intakes.items()}
        encode = partial(tokenizer.encode_guarded, with_bos=template is None)
        template = template or _NO_TEMPLATE
        messages, tools = for_template(template, tokenizer, messages, tools)
        text = template.render(messages, markers, tools) + lead

        def ids_with(attached: Mapping[str, list[Attachment]]) -> list[int]:
            expanded = text
            for modality, each in attached.items():
                expanded = _expand(expanded, markers[modality], each)
            return tokenizer.within(self.room, encode, expanded)

        attached = {name: intakes[name].attach(sources[name], resolution) for name in sources}
        warnings = []
        if pictures := attached.get("image"):
            smallest = [picture.within(1) for picture in pictures]
            self.room.check(least := len(ids_with(attached | {"image": smallest})))
            spare = self.room.tokens - least - self.room.for_answer(max_tokens, least)
            count = intakes["image"].count_tokens
            attached["image"] = shrunk(pictures, count, count(smallest) + spare)
            if (after := count(attached["image"])) < (before := count(pictures)):
                change = f"from {before} to {after} tokens, to fit a context of {self.room.tokens}"
                warnings.append(f"pictures were shrunk {change}")
        ids = ids_with(attached)
        media = [m for modality in attached for m in self._place(ids, modality, attached[modality])]
        media.sort(key=lambda m: m.start)
        return Prompt(self.from_ids(ids).input_ids, media, warnings=warnings)

    def check_vocabulary(self, tokens: Sequence[int], role: str) -> None:
        size = self._spec.vocab_size
        if (stray := next((t for t in tokens if not 0 <= t < size), None)) is not None:
            raise InputError(f"{role}: token {stray} is outside the vocabulary of {size}")

    def checked_tensors(self, given: Mapping[str, Any]) -> Tensors:
        spec = self._spec
        ports = {
            c.endpoint(name): c.inputs[name] for c in spec.order for name in spec.data_inputs(c)
        }
        return tensors.checked(given, ports)

    def check_placeholders(self, prompt: Prompt) -> None:
        """Placeholders with nothing to fill them would fail deep inside the embedding."""
        present = self._modalities(prompt)
        for modality, token in self._spec.placeholders.items():
            # A tensor of no known modality may be the features of any.
            if token in prompt.input_ids and present.isdisjoint({modality, None}):
                raise InputError(f"the prompt has {modality} placeholders, but no {modality}")

    def positions(self, prompt: Prompt) -> Array | None:
        endpoint, placeholder = self._spec.io.grids, self._spec.placeholders.get("image")
        if endpoint is None and self._spec.position_axes > 1:
            self._refuse_pictures(prompt)
        if endpoint is None or placeholder is None:
            return None
        grids = prompt.tensors.get(endpoint, np.array([m.grid for m in prompt.media if m.grid]))
        if grids.size:
            return grid_positions(prompt.input_ids, placeholder, grids)
        if placeholder in prompt.input_ids:
            raise InputError(f"the positions of the image placeholders need {endpoint}")
        return None

    def _intake(self, modality: str, tokenizer: Tokenizer) -> Intake:
        if modality not in self._intakes:
            self._intakes[modality] = Intake(self._spec, modality, tokenizer, self._preprocessor)
        return self._intakes[modality]

    def _place(self, ids: list[int], modality: str, attached: list[Attachment]) -> Iterator[Media]:
        intake, placeholder = self._intakes[modality], self._spec.placeholders[modality]
        slots = [position for position, token in enumerate(ids) if token == placeholder]
        counts = [each.layout.text.count(intake.markup.placeholder) for each in attached]
        if len(slots) != sum(counts):
            raise InputError(
                f"the prompt has {len(slots)} {modality} placeholders, not {sum(counts)}"
            )
        for each, taken in zip(attached, accumulate(counts, initial=0), strict=False):
            layout = each.layout
            yield Media(
                intake.encoder, each.digest, slots[taken], layout.parts, each.feeds, layout.grid
            )

    def _refuse_pictures(self, prompt: Prompt) -> None:
        """With the positions of text, they would get an answer, and a wrong one."""
        encoder = next((c for c in self._spec.order if c.modality == "image"), None)
        if encoder and "image" in self._modalities(prompt):
            axes = f"its positions have {self._spec.position_axes} axes"
            cause = f"{axes}, and {encoder.name} has no [images, 3] input to tell a picture's grid"
            raise InputError(f"this model takes no images: {cause}")

    def _modalities(self, prompt: Prompt) -> set[str | None]:
        return {*map(self._modality, prompt.tensors), *(m.encoder.modality for m in prompt.media)}

    def _modality(self, endpoint: str) -> str | None:
        """That of an encoder's input, or of an input that an encoder would feed."""
        return self._spec.components[owner(endpoint)].modality or self._spec.modality_of(endpoint)


def _expand(text: str, marker: str, attached: list[Attachment]) -> str:
    """In the text, not in the ids: a layout's newlines may make one token with the template's."""
    first, *rest = text.split(marker)
    if len(rest) != len(attached):
        raise InputError(f"the chat template wrote {marker} {len(rest)} times, not {len(attached)}")
    return first + "".join(a.layout.text + after for a, after in zip(attached, rest, strict=True))
