"""Chat messages, checked, and parted from their pictures, videos and sounds."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

from greenroom.pipeline.errors import InputError
from greenroom.pipeline.prompt.media.image.documents import PageChoice, pictures_of

Message = dict[str, Any]
Conversation = str | Sequence[Mapping[str, Any]]
Tools = Sequence[Mapping[str, Any]]

MAX_MEDIA = 64  # of each modality
MAX_PROMPT_CHARS = 4_000_000
MAX_MESSAGE_DEPTH = 64
PLURALS = {"image": "images", "video": "videos", "audio": "sounds"}
THOUGHT_KEYS = ("reasoning_content", "thinking", "reasoning")
_ROLES = ("system", "developer", "user", "assistant", "tool")


def normalize(
    prompt: Conversation,
    loose: Mapping[str, Sequence[Any]],
    tools: Tools | None,
    pages: PageChoice | None = None,
    variables: Mapping[str, Any] | None = None,
) -> tuple[list[Message], dict[str, list[Any]]]:
    """The messages, and in order the media of each modality that they have.

    `loose` media fill the parts of their modality that have none of their own. With no such part,
    they go before the text of the last user message.
    """
    given = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not _is_list(given) or not given:
        raise InputError("the prompt must be a string or a list of chat messages")
    if tools is not None and not (_is_list(tools) and all(isinstance(t, Mapping) for t in tools)):
        raise InputError("tools must be a list of dicts, each the JSON schema of a function")
    messages = [_checked(message, number) for number, message in enumerate(given, 1)]

    for modality in reversed(PLURALS):  # each goes in at the front
        _fill(messages, modality, loose.get(modality, ()))
    _unfold_documents(messages, pages)
    media = {}
    for modality, plural in PLURALS.items():
        if sources := [part.pop(modality) for part in _parts(messages, modality)]:
            media[modality] = sources
        if len(sources) > MAX_MEDIA:
            raise InputError(f"there are {len(sources)} {plural}, and the limit is {MAX_MEDIA}")
    size = sum(_characters(each, MAX_MESSAGE_DEPTH) for each in (messages, tools, variables))
    if size > MAX_PROMPT_CHARS:
        raise InputError(f"the prompt has {size:,} characters; the limit is {MAX_PROMPT_CHARS:,}")
    return messages, media


def text_of(message: Message) -> str:
    content = message.get("content", "")
    return content if isinstance(content, str) else "".join(p.get("text", "") for p in content)


def thoughts_of(message: Message) -> Any:
    return next((message[key] for key in THOUGHT_KEYS if key in message), None)


def _fill(messages: list[Message], modality: str, sources: Sequence[Any]) -> None:
    slots = [part for part in _parts(messages, modality) if part.get(modality) is None]
    if sources and not slots:
        last = next((m for m in reversed(messages) if m["role"] == "user"), messages[-1])
        content = last.get("content", "")
        parts = content if isinstance(content, list) else [{"type": "text", "text": content}]
        slots = [{"type": modality} for _ in sources]
        last["content"] = slots + parts
    if len(slots) != len(sources):
        have = f"{len(slots)} empty {modality} parts"
        raise InputError(f"the messages have {have} for {len(sources)} {PLURALS[modality]}")
    for slot, source in zip(slots, sources, strict=True):
        slot[modality] = source


def _unfold_documents(messages: list[Message], pages: PageChoice | None) -> None:
    """A part that holds a document becomes a part for each of its pages."""
    sources = [part["image"] for part in _parts(messages, "image")]
    pictures = iter(pictures_of(sources, pages, MAX_MEDIA))

    def unfolded(part: Message) -> list[Message]:
        is_image = part["type"] == "image"
        return [part | {"image": each} for each in next(pictures)] if is_image else [part]

    for message in messages:
        if isinstance(parts := message.get("content"), list):
            message["content"] = [each for part in parts for each in unfolded(part)]


def _parts(messages: list[Message], modality: str) -> list[Message]:
    lists = (m["content"] for m in messages if isinstance(m.get("content"), list))
    return [part for parts in lists for part in parts if part["type"] == modality]


def _checked(message: object, number: int) -> Message:
    """A copy without its nulls, as transformers makes it. Content keeps its form."""
    if not isinstance(message, Mapping) or message.get("role") not in _ROLES:
        raise InputError(f"message {number} needs a role, one of {', '.join(_ROLES)}")
    copy = {key: value for key, value in message.items() if value is not None}
    if isinstance(content := copy.get("content", ""), str):
        return copy
    if not _is_list(content) or not all(map(_is_part, content)):
        parts = 'parts such as {"type": "text", "text": ...}, of type text, image, video or audio'
        raise InputError(f"the content of message {number} must be a string, or a list of {parts}")
    return copy | {"content": [dict(part) for part in content]}


def _is_list(value: object) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def _is_part(part: object) -> bool:
    if not isinstance(part, Mapping):
        return False
    is_text = part.get("type") == "text" and isinstance(part.get("text"), str)
    return is_text or part.get("type") in tuple(PLURALS)


def _characters(value: object, room: int) -> int:
    if isinstance(value, Mapping | list | tuple):
        if not room:
            raise InputError(f"a message is nested more than {MAX_MESSAGE_DEPTH} deep")
        children = chain(value, value.values()) if isinstance(value, Mapping) else value
        return sum(_characters(child, room - 1) for child in children)
    return len(value) if isinstance(value, str) else 0
