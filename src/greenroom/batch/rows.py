"""A row of the input, and the question that it asks."""

import json
import math
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, TypeVar

from greenroom.pipeline.errors import InputError, one_line
from greenroom.pipeline.prompt.messages import PLURALS

T = TypeVar("T")

TEXT_COLUMNS = ("prompt", "messages")
VIDEO_COLUMNS = ("video", "videos")
MEDIA_COLUMNS = ("image", "images", "audio", *VIDEO_COLUMNS)
QUESTION_COLUMNS = (*TEXT_COLUMNS, *MEDIA_COLUMNS, "page")
ADAPTER = "adapter"  # a column like any other, unless adapters are loaded
# To most models a video's column is like any other, so it keeps its spelling in a row's key.
_RESPELLED = {*QUESTION_COLUMNS}.difference(VIDEO_COLUMNS)


@dataclass(frozen=True)
class Row:
    place: str  # where a person finds it: "line 7"
    columns: dict[str, Any] = field(default_factory=dict)  # what the output keeps
    cells: dict[str, Any] = field(default_factory=dict)  # what the model is asked
    error: str | None = None  # why it could not be read

    @staticmethod
    def of(place: str, columns: dict[str, Any], error: str | None = None) -> "Row":
        return Row(place, columns, question_cells(columns), error)


def in_lists(items: Iterable[T], size: int) -> Iterator[list[T]]:
    remaining = iter(items)
    while some := list(islice(remaining, size)):
        yield some


def canonical(name: str, known: Collection[str] = _RESPELLED) -> str:
    """Our columns are known in any letter case. Others keep their spelling."""
    return folded if (folded := name.strip().casefold()) in known else name


def with_known_names(
    columns: Mapping[str, Any], known: Collection[str] = _RESPELLED
) -> dict[str, Any]:
    """A name in another letter case yields to one that is spelled right."""
    return {
        name if canonical(name, known) in columns else canonical(name, known): value
        for name, value in columns.items()
    }


def question_cells(columns: Mapping[str, Any]) -> dict[str, Any]:
    named = with_known_names(columns, QUESTION_COLUMNS)
    return {name: named[name] for name in QUESTION_COLUMNS if name in named}


def adapter_cell(columns: Mapping[str, Any]) -> dict[str, str]:
    """Empty where the row names none."""
    name = with_known_names(columns, [ADAPTER]).get(ADAPTER)
    return {} if is_blank(name) else {ADAPTER: str(name).strip()}


def is_asked(name: str, among: Collection[str] = QUESTION_COLUMNS) -> bool:
    return canonical(name, among) in among


def without_videos(cells: Mapping[str, Any]) -> dict[str, Any]:
    return {name: cell for name, cell in cells.items() if name not in VIDEO_COLUMNS}


@dataclass(frozen=True)
class Question:
    conversation: str | list[Any] | None
    images: list[Any]
    videos: list[Any]
    audio: list[Any]
    page: Any

    @staticmethod
    def of(cells: Mapping[str, Any]) -> "Question":
        given = {name: value for name, value in cells.items() if not is_blank(value)}
        if "prompt" in given and "messages" in given:
            raise InputError("the row has both a prompt and messages")
        if not isinstance(prompt := given.get("prompt", ""), str | int | float):
            raise InputError(f"the prompt is a {type(prompt).__name__}, not text")
        return Question(
            _messages(given["messages"]) if "messages" in given else str(prompt) or None,
            [*_listed(given.get("image")), *_listed(given.get("images"))],
            [*_listed(given.get("video")), *_listed(given.get("videos"))],
            _listed(given.get("audio")),
            given.get("page"),
        )

    def parts(self, modality: str) -> Iterator[dict[str, Any]]:
        """The parts of its messages that bring a picture, a video or a sound of their own."""
        for message in self.conversation if isinstance(self.conversation, list) else ():
            content = message.get("content") if isinstance(message, dict) else None
            for part in content if isinstance(content, list) else ():
                if isinstance(part, dict) and part.get(modality) is not None:
                    yield part

    def paths(self) -> list[str]:
        inner = [part[modality] for modality in PLURALS for part in self.parts(modality)]
        return _paths(map(unwrapped, [*self.images, *self.videos, *self.audio, *inner]))


def files_named(cells: Mapping[str, Any]) -> list[str]:
    """The paths and URIs that a row's answer depends on."""
    try:
        if "body" not in cells:
            return Question.of(cells).paths()
        question = Question.of({"messages": (cells["body"] or {}).get("messages")})
    except (InputError, AttributeError):  # the row will fail, and say why
        return []
    kinds = (f"{modality}_url" for modality in PLURALS)
    links = (part[kind] for kind in kinds for part in question.parts(kind))
    return _paths(link.get("url") if isinstance(link, dict) else link for link in links)


def _paths(sources: Iterable[Any]) -> list[str]:
    return [each for each in sources if isinstance(each, str) and not each.startswith("data:")]


def is_blank(value: object) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))


def unwrapped(source: Any) -> Any:
    """Hugging Face's datasets keep a picture or a sound in a record."""
    if isinstance(source, Mapping):
        if source.get("array") is not None and source.get("sampling_rate"):
            return source["array"], source["sampling_rate"]
        return source.get("bytes") or source.get("path") or source
    return os.fspath(source) if isinstance(source, os.PathLike) else source


def _messages(value: Any) -> list[Any]:
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise InputError(f"messages is not JSON: {one_line(error)}") from None
    if not isinstance(value, list):
        raise InputError("messages must be a list of chat messages")
    return value


def _listed(value: Any) -> list[Any]:
    """A cell holds one source, or a list of them; in CSV, a list is written as JSON."""
    if isinstance(value, str) and value.lstrip().startswith("[") and value.rstrip().endswith("]"):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise InputError(f"{value[:200]} is not a JSON list of paths") from None
    is_samples = isinstance(value, list) and value and isinstance(value[0], int | float)
    sources = value if isinstance(value, list) and not is_samples else [value]
    return [source for source in sources if not is_blank(source)]
