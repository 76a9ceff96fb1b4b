"""Loading the pictures, videos and sounds that a request's messages name."""

import asyncio
import binascii
from dataclasses import dataclass
from urllib.parse import unquote

from greenroom.pipeline.errors import InputError
from greenroom.pipeline.prompt.media.image.source import read_header
from greenroom.pipeline.prompt.media.intake import Deferred
from greenroom.pipeline.prompt.messages import MAX_MEDIA, PLURALS, Message
from greenroom.protocols.errors import Json
from greenroom.protocols.exchange import MediaLoader
from greenroom.protocols.parameters import invalid

MAX_REQUEST_MEDIA_BYTES = 256 << 20
MAX_REQUEST_PIXELS = 1_000_000_000

_BLOCK_CHARS = 1 << 20  # decoding one holds up the other threads, and so every stream
_URL_SAFE = str.maketrans("-_", "+/", " \t\r\n")


@dataclass(frozen=True)
class Link:
    source: str  # a URL, or the content itself if it `is_base64`
    param: str  # where the body has it
    is_low: bool = False  # in detail
    is_base64: bool = False

    def part(self, modality: str) -> Json:
        return {"type": modality, modality: self}


class MediaReader:
    """For one request. Media reach the pipeline as bytes, so it never takes a URL for a path."""

    def __init__(self, messages: list[Message], load: MediaLoader | None) -> None:
        self._messages = messages
        self._load = load
        self._bytes = self._pixels = 0
        self._is_closed = False
        parts = (p for m in messages if isinstance(m.get("content"), list) for p in m["content"])
        modalities = [part["type"] for part in parts if part["type"] != "text"]
        self.has_media = bool(modalities)
        for modality, plural in PLURALS.items():
            if (count := modalities.count(modality)) > MAX_MEDIA:
                raise invalid("messages", f"there are {count} {plural}; the limit is {MAX_MEDIA}")

    async def read(self) -> list[Message]:
        return [await self._message(message) for message in self._messages]

    def close(self) -> None:
        """No more of its media are opened. The thread that does so cannot be cancelled."""
        self._is_closed = True

    async def _message(self, message: Message) -> Message:
        if not isinstance(parts := message.get("content"), list):
            return message
        return message | {"content": [await self._part(part) for part in parts]}

    async def _part(self, part: Json) -> Json:
        if (modality := part["type"]) == "text":
            return part
        try:
            return part | {modality: await self._media(modality, part[modality])}
        except InputError as error:
            raise invalid(part[modality].param, str(error)) from None

    async def _media(self, modality: str, link: Link) -> bytes | Deferred:
        if link.is_base64:
            content = await asyncio.to_thread(_from_base64, link.source)
        else:
            content = await self._open(link.source)
        if modality == "audio":
            return content
        if modality == "image":
            await self._count_pixels(content)
        return Deferred(lambda: self._if_wanted(content), link.is_low)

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
