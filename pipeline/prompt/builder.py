"""From what a caller gives to a `Prompt`: token ids, media, and the hashes of their content."""

import operator
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain
from typing import Any

import numpy as np

from greenroom.kernels.arrays import Array
from greenroom.pipeline.errors import InputError, ModelError
from greenroom.pipeline.package.adapter import Adapter
from greenroom.pipeline.package.spec import Component, PipelineSpec, Tensors, owner
from greenroom.pipeline.prompt import tensors
from greenroom.pipeline.prompt.media.audio.source import AudioSource
from greenroom.pipeline.prompt.media.image.documents import PageChoice
from greenroom.pipeline.prompt.media.image.source import ImageSource
from greenroom.pipeline.prompt.media.intake import Attachment, Intake
from greenroom.pipeline.prompt.media.positions import grid_positions
from greenroom.pipeline.prompt.media.preprocessor import Preprocessor
from greenroom.pipeline.prompt.media.shrinking import shrunk
from greenroom.pipeline.prompt.media.video.source import VideoSource
from greenroom.pipeline.prompt.messages import Conversation, Tools, normalize, text_of
from greenroom.pipeline.prompt.processors.base import Grid, Resolution
from greenroom.pipeline.prompt.room import MAX_COUNTED_TOKENS, Room
from greenroom.pipeline.prompt.text.framing import framing_tokens
from greenroom.pipeline.prompt.text.template import ChatTemplate
from greenroom.pipeline.prompt.text.template_options import TemplateOptions
from greenroom.pipeline.prompt.text.templates import ChatTemplates
from greenroom.pipeline.prompt.text.thinking.base import Thinking, ThoughtStage
from greenroom.pipeline.prompt.text.thinking.channels import Harmony
from greenroom.pipeline.prompt.text.thinking.tags import Tagged
from greenroom.pipeline.prompt.text.tokenizer import Tokenizer
from greenroom.pipeline.prompt.tools.prompt import for_template

_NO_TEMPLATE = ChatTemplate("{{ messages[0].content }}", {})
_NO_OPTIONS = TemplateOptions()
_SHRINKING = {"image": "pictures", "video": "videos"}


@dataclass(frozen=True)
class Media:
    """One picture, video or sound. Its tensors are not made unless `feeds` is called."""

    encoder: Component
    digest: bytes
    start: int  # the position of its first placeholder
    parts: int
    feeds: Callable[[], Iterator[Tensors]]
    grid: Grid | None = None
    times: tuple[int, ...] = (0,)  # see `Layout`


@dataclass(frozen=True)
class Prompt:
    input_ids: list[int]
    media: list[Media] = field(default_factory=list)
    tensors: Tensors = field(default_factory=dict)  # supplied, by endpoint
    positions: Array | None = None  # int64 [axes, tokens]; None means plain counting
    warnings: Sequence[str] = ()  # of what the model does not see as it was given
    salt: bytes = b""
    adapter: Adapter | None = None
    stage: ThoughtStage = ThoughtStage.OVER  # where the prompt ends
    # A video's features reach the embedding as a picture's do, so its placeholder stands for that.
    stand_ins: Mapping[int, int] = field(default_factory=dict)

    @property
    def embedded_ids(self) -> list[int]:
        """The ids as the components before the decoder take them."""
        ids, stand_ins = self.input_ids, self.stand_ins
        return [stand_ins.get(token, token) for token in ids] if stand_ins else ids

    def salted(self, salt: bytes) -> "Prompt":
        """The same prompt, whose pages and media are found only under this salt."""
        media = [replace(each, digest=salt + each.digest) for each in self.media]
        return replace(self, media=media, salt=salt)

    def content_hashes(self) -> list[tuple[int, bytes]]:
        """Each with the first position that it can affect."""
        hashes = [(media.start, media.digest) for media in self.media]
        if self.salt:
            hashes.append((0, self.salt))
        if self.adapter:
            hashes.append((0, f"adapter {self.adapter.digest}".encode()))
        return [*hashes, (0, tensors.digest(self.tensors))] if self.tensors else hashes


class PromptBuilder:
    def __init__(self, spec: PipelineSpec, preprocessor: Preprocessor | None = None) -> None:
        self._spec = spec
        self._preprocessor = preprocessor
        self.tokenizer = Tokenizer(spec.tokenizer) if spec.tokenizer else None
        self.templates = ChatTemplates(spec.folder)
        self.room = Room(spec.context, spec.context)  # until the engine's own limits are known
        self._intakes: dict[str, Intake] = {}  # made on first use: text needs no processor
        self._adapted = {adapter: self._adapted_to(adapter) for adapter in spec.adapters}

    def _adapted_to(self, adapter: Adapter) -> "PromptBuilder":
        """One that taught its base to chat brings a template, and the token that ends its turns."""
        builder = copy(self)
        builder.templates = ChatTemplates(adapter.folder, self.templates)
        end = builder.templates.end_token
        if self.tokenizer and end and end != self.templates.end_token:
            if (number := self.tokenizer.added.get(end, -1)) in range(self._spec.vocab_size):
                builder._spec = replace(self._spec, eos_tokens=(*self.eos_tokens, number))
        return builder

    @property
    def eos_tokens(self) -> tuple[int, ...]:
        return self._spec.eos_tokens

    def for_adapter(self, adapter: Adapter | None) -> "PromptBuilder":
        builder = self._adapted[adapter] if adapter else self
        builder.room = self.room
        return builder

    @cached_property
    def framing(self) -> frozenset[int]:
        """The tokens that an answer's text leaves out by default."""
        if self.tokenizer is None:
            return frozenset()
        return framing_tokens(self._spec, self.tokenizer, self.templates.default)

    @cached_property
    def thinking(self) -> Thinking | None:
        """How the model marks its thoughts, if it can."""
        if self.templates.default is None or self.tokenizer is None:
            return None
        source, added = self.templates.default.source, self.tokenizer.added
        return Harmony.of(source, added) or Tagged.of(source, added)

    @property
    def thinks(self) -> bool:
        return self.thinking is not None and self.thinking.is_expected

    @cached_property
    def for_counting(self) -> "PromptBuilder":
        """One that also builds prompts that are too long to answer."""
        builder = copy(self)
        builder.room = replace(self.room, tolerated=MAX_COUNTED_TOKENS)
        return builder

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
        videos: Sequence[VideoSource] = (),
        audio: Sequence[AudioSource] = (),
        pages: PageChoice | None = None,
        tools: Tools | None = None,
        max_tokens: int | None = None,
        options: TemplateOptions = _NO_OPTIONS,
    ) -> Prompt:
        tokenizer = self.tokenizer
        if tokenizer is None:
            raise InputError("this package has no tokenizer, so it takes only input_ids")
        template = self.templates.chosen(has_tools=tools is not None)
        if template is None and (tools or not isinstance(prompt, str)):
            raise InputError("this model has no chat template, so it takes no messages or tools")
        loose = {"image": images, "video": videos, "audio": audio}
        messages, sources = normalize(prompt, loose, tools, pages, options.variables)
        intakes = {modality: self._intake(modality, tokenizer) for modality in sources}
        markers = {modality: intake.markup.marker for modality, intake in intakes.items()}
        encode = partial(tokenizer.encode_guarded, with_bos=template is None)
        template = template or _NO_TEMPLATE
        messages, tools = for_template(template, tokenizer, messages, tools)
        options = replace(options, variables=tokenizer.guard(options.variables))
        text = template.render(messages, markers, tools, options)
        begun = text_of(messages[-1]) if options.continues else ""
        stage = self.thinking.stage(text, begun) if self.thinking else ThoughtStage.OVER

        attached = {name: intakes[name].attach(sources[name], resolution) for name in sources}
        words, order, given = _parted(text, intakes, attached)

        def ids_with(each: Sequence[Attachment]) -> list[int]:
            # In the text, not in the ids: a layout's newlines may join the template's in one token.
            texts = [*(attachment.layout.text for attachment in each), ""]
            expanded = "".join(chain(*zip(words, texts, strict=True)))
            return tokenizer.within(self.room, encode, expanded)

        def count(each: Sequence[Attachment]) -> int:
            pairs = zip(order, each, strict=True)
            return sum(intake.count_tokens(one) for intake, one in pairs if one.shrink)

        fitted, warnings = given, []
        if any(each.shrink for each in given):
            smallest = [each.within(1) for each in given]
            self.room.check(least := len(ids_with(smallest)))
            spare = self.room.tokens - least - self.room.for_answer(max_tokens, least)
            fitted = shrunk(given, count, count(smallest) + spare)
            if (after := count(fitted)) < (before := count(given)):
                what = " and ".join(noun for name, noun in _SHRINKING.items() if name in sources)
                change = f"from {before} to {after} tokens, to fit a context of {self.room.tokens}"
                warnings.append(f"{what} were shrunk {change}")
        ids = self.from_ids(ids_with(fitted)).input_ids
        media = list(_placed(ids, order, fitted))
        stand_ins = {i.placeholder: i.carrier for i in order if i.placeholder != i.carrier}
        return Prompt(ids, media, warnings=warnings, stage=stage, stand_ins=stand_ins)

    def takes_video(self) -> bool:
        try:
            return bool(self.tokenizer and self._intake("video", self.tokenizer))
        except (InputError, ModelError):
            return False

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
        runs = [m for m in prompt.media if m.grid for _ in range(m.grid[0] // len(m.times))]
        grids = prompt.tensors.get(endpoint, np.array([(1, *m.grid[1:]) for m in runs if m.grid]))
        if grids.size:
            return grid_positions(prompt.embedded_ids, placeholder, grids, [m.times for m in runs])
        if placeholder in prompt.input_ids:
            raise InputError(f"the positions of the image placeholders need {endpoint}")
        return None

    def _intake(self, modality: str, tokenizer: Tokenizer) -> Intake:
        if modality not in self._intakes:
            self._intakes[modality] = Intake(self._spec, modality, tokenizer, self._preprocessor)
        return self._intakes[modality]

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


def _parted(
    text: str, intakes: Mapping[str, Intake], attached: Mapping[str, list[Attachment]]
) -> tuple[list[str], list[Intake], list[Attachment]]:
    """The words around the markers, and for each marker its intake and its attachment."""
    names = {intake.markup.marker: name for name, intake in intakes.items()}
    pieces = re.split(f"({'|'.join(map(re.escape, names))})", text) if names else [text]
    order = [names[marker] for marker in pieces[1::2]]
    for marker, name in names.items():
        if (count := order.count(name)) != len(attached[name]):
            times = f"{count} times, not {len(attached[name])}"
            raise InputError(f"the chat template wrote {marker} {times}")
    queues = {name: iter(each) for name, each in attached.items()}
    return pieces[::2], [intakes[name] for name in order], [next(queues[name]) for name in order]


def _placed(ids: list[int], order: list[Intake], attached: list[Attachment]) -> Iterator[Media]:
    """Two modalities may share a placeholder."""
    slots = {i.placeholder: np.flatnonzero(np.equal(ids, i.placeholder)) for i in set(order)}
    taken, starts = Counter[int](), []
    for intake, each in zip(order, attached, strict=True):
        starts.append(taken[intake.placeholder])
        taken[intake.placeholder] += each.layout.text.count(intake.markup.placeholder)
    for intake, each, start in zip(order, attached, starts, strict=True):
        own, wanted, layout = slots[intake.placeholder], taken[intake.placeholder], each.layout
        if len(own) != wanted:
            raise InputError(f"the prompt has {len(own)} {intake.name} placeholders, not {wanted}")
        first = int(own[start])
        yield Media(
            intake.encoder, each.digest, first, layout.parts, each.feeds, layout.grid, layout.times
        )
