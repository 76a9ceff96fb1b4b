"""From OpenAI's messages to a conversation that a template can render, with its media loaded."""

import asyncio
import binascii
from urllib.parse import unquote

from greenroom.pipeline.errors import InputError
from greenroom.pipeline.prompt.media.intake import Deferred
from greenroom.pipeline.prompt.media.pictures import read_header
from greenroom.pipeline.prompt.messages import MAX_MEDIA, PLURALS, Message
from greenroom.protocols.errors import Json
from greenroom.protocols.exchange import MediaLoader
from greenroom.protocols.openai.chat_body import (
    AudioPart,
    AudioUrlPart,
    ChatMessage,
    ContentPart,
    ImagePart,
    MediaPart,
    MediaUrl,
    RefusalPart,
    TextPart,
    VideoPart,
)
from greenroom.protocols.parameters import invalid

MAX_REQUEST_MEDIA_BYTES = 256 << 20
MAX_REQUEST_PIXELS = 1_000_000_000

_BLOCK_CHARS = 1 << 20  # decoding one holds up the other threads, and so every stream
_URL_SAFE = str.maketrans("-_", "+/", " \t\r\n")


class ConversationReader:
    """For one request. Media reach the pipeline as bytes, so it never takes a URL for a path."""

    def __init__(self, messages: list[ChatMessage], load: MediaLoader | None) -> None:
        self._messages = messages
        self._load = load
        self._bytes = self._pixels = 0
        self._is_closed = False
        parts = [p for m in messages if isinstance(m.content, list) for p in m.content]
        modalities = [_modality(part) for part in parts if isinstance(part, MediaPart)]
        self.has_media = bool(modalities)
        for modality, plural in PLURALS.items():
            if (count := modalities.count(modality)) > MAX_MEDIA:
                raise invalid("messages", f"there are {count} {plural}; the limit is {MAX_MEDIA}")

    async def read(self) -> list[Message]:
        return [await self._message(m, f"messages[{n}]") for n, m in enumerate(self._messages)]

    def close(self) -> None:
        """No more of its media are opened. The thread that does so cannot be cancelled."""
        self._is_closed = True

    async def _message(self, given: ChatMessage, param: str) -> Message:
        message = given.model_dump(include={"role", "name", "tool_call_id"}, exclude_none=True)
        if given.role == "developer":  # few templates know it by this name
            message["role"] = "system"
        if given.tool_calls:
            message["tool_calls"] = [call.for_template() for call in given.tool_calls]
        if isinstance(given.content, str):
            message["content"] = given.content
        elif given.content is not None:
            parts = enumerate(given.content)
            message["content"] = [await self._part(p, f"{param}.content[{n}]") for n, p in parts]
        return message

    async def _part(self, part: ContentPart, param: str) -> Json:
        if isinstance(part, TextPart | RefusalPart):
            text = part.text if isinstance(part, TextPart) else part.refusal
            return {"type": "text", "text": text}
        try:
            return {"type": _modality(part), _modality(part): await self._media(part)}
        except InputError as error:
            raise invalid(param, str(error)) from None

    async def _media(self, part: MediaPart) -> bytes | Deferred:
        if isinstance(part, AudioPart):
            return await asyncio.to_thread(_from_base64, part.input_audio.data)
        given = getattr(part, part.type)
        source = given if isinstance(given, MediaUrl) else MediaUrl(url=given)
        content = await self._open(source.url)
        if isinstance(part, AudioUrlPart):
            return content
        if isinstance(part, ImagePart):
            await self._count_pixels(content)
        return Deferred(lambda: self._if_wanted(content), source.detail == "low")

    async def _count_pixels(self, picture: bytes) -> None:
        header = await asyncio.to_thread(read_header, picture, "it")
        self._pixels += header.width * header.height
        if self._pixels > MAX_REQUEST_PIXELS:
            raise InputError(f"the images pass the limit of {MAX_REQUEST_PIXELS:,} pixels in all")

    def _if_wanted(self, content: bytes) -> bytes:
        if self._is_closed:
            raise asyncio.CancelledError
        return content

    async def _open(self, url: str) -> bytes:
        if url[:5].lower() == "data:":
            kind, _, data = url.partition(",")
            if not kind.lower().endswith(";base64"):
                raise InputError("a data: URL must be in base64, as data:image/png;base64,...")
            return await asyncio.to_thread(_from_base64, data)
        if self._load is None:
            raise InputError("only data: URLs are taken")
        content = await self._load(url)
        self._bytes += len(content)
        if self._bytes > MAX_REQUEST_MEDIA_BYTES:
            raise InputError(f"the media pass the limit of {MAX_REQUEST_MEDIA_BYTES >> 20} MiB")
        return content


def _modality(part: MediaPart) -> str:
    return {ImagePart: "image", VideoPart: "video"}.get(type(part), "audio")


def _from_base64(text: str) -> bytes:
    """Also as tools write it: in lines, unpadded, URL-safe or percent-encoded."""
    text, rest, blocks = unquote(text), "", []
    try:
        for start in range(0, len(text), _BLOCK_CHARS):
            block = rest + text[start : start + _BLOCK_CHARS].translate(_URL_SAFE).rstrip("=")
            whole = len(block) - len(block) % 4
            blocks.append(binascii.a2b_base64(block[:whole], strict_mode=True))
            rest = block[whole:]
        blocks.append(binascii.a2b_base64(rest + "=" * (-len(rest) % 4), strict_mode=True))
    except ValueError:
        raise InputError("its base64 is not valid") from None
    return b"".join(blocks)
