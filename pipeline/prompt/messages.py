"""Chat messages, checked and put into the form that templates expect."""

from collections.abc import Mapping, Sequence
from typing import Any

from greenroom.pipeline.errors import InputError
from greenroom.pipeline.prompt.pictures import ImageSource

Message = dict[str, Any]

MAX_IMAGES = 64
MAX_PROMPT_CHARS = 4_000_000
MAX_MESSAGE_DEPTH = 64
_ROLES = ("system", "developer", "user", "assistant", "tool")


def normalize(
    prompt: str | Sequence[Mapping[str, Any]], images: Sequence[ImageSource]
) -> tuple[list[Message], list[ImageSource]]:
    """Messages whose content is a list of parts, and their pictures in order.

    `images` fill the image parts that have no picture of their own. With no such part, they go
    before the text of the last user message.
    """
    given = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not isinstance(given, Sequence) or not given:
        raise InputError("the prompt must be a string or a list of chat messages")
    messages = [_checked(message, number) for number, message in enumerate(given, 1)]

    slots = [p for p in _image_parts(messages) if p.get("image") is None]
    if images and not slots:
        last = next((m for m in reversed(messages) if m["role"] == "user"), messages[-1])
        slots = [{"type": "image"} for _ in images]
        last["content"][:0] = slots
    if len(slots) != len(images):
        raise InputError(
            f"the messages have {len(slots)} empty image parts for {len(images)} images"
        )
    for slot, image in zip(slots, images, strict=True):
        slot["image"] = image

    pictures = [part.pop("image") for part in _image_parts(messages)]
    if len(pictures) > MAX_IMAGES:
        raise InputError(f"there are {len(pictures)} images, and the limit is {MAX_IMAGES}")
    if (size := _characters(messages, MAX_MESSAGE_DEPTH)) > MAX_PROMPT_CHARS:
        raise InputError(f"the prompt has {size:,} characters; the limit is {MAX_PROMPT_CHARS:,}")
    return messages, pictures


def as_plain_text(message: Message) -> Message:
    """For the templates of text models, which take content as one string."""
    return message | {"content": "".join(part["text"] for part in message["content"])}


def _image_parts(messages: list[Message]) -> list[Message]:
    return [part for message in messages for part in message["content"] if part["type"] == "image"]


def _checked(message: object, number: int) -> Message:
    if not isinstance(message, Mapping) or message.get("role") not in _ROLES:
        raise InputError(f"message {number} needs a role, one of {', '.join(_ROLES)}")
    content = message.get("content")
    if content is None or isinstance(content, str):
        content = [{"type": "text", "text": content or ""}]
    if not isinstance(content, Sequence) or not all(map(_is_part, content)):
        parts = '{"type": "text", "text": ...} and {"type": "image", "image": ...}'
        raise InputError(f"the content of message {number} must be a string, or a list of {parts}")
    return {**message, "content": [dict(part) for part in content]}


def _is_part(part: object) -> bool:
    if not isinstance(part, Mapping):
        return False
    is_text = part.get("type") == "text" and isinstance(part.get("text"), str)
    return is_text or part.get("type") == "image"


def _characters(value: object, room: int) -> int:
    if isinstance(value, dict | list | tuple):
        if not room:
            raise InputError(f"a message is nested more than {MAX_MESSAGE_DEPTH} deep")
        children = value.values() if isinstance(value, dict) else value
        return sum(_characters(child, room - 1) for child in children)
    return len(value) if isinstance(value, str) else 0
