"""Running a `ChatRequest`."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import AsyncExitStack, aclosing
from dataclasses import replace

from greenroom.pipeline.prompt.messages import Message
from greenroom.pipeline.request import Request
from greenroom.pipeline.results import Piece
from greenroom.protocols.chat.media import MediaReader
from greenroom.protocols.chat.request import ChatRequest, with_system_first
from greenroom.protocols.chat.tools import ToolUse
from greenroom.protocols.chat.turn import Turn
from greenroom.protocols.exchange import Context


class Chat:
    """To be read once: as its `pieces`, each for a `turn` to take, or as its `prompt_ids`."""

    input_ids: list[int]  # from the first piece on

    def __init__(self, context: Context, request: ChatRequest) -> None:
        builder = context.builder
        self._context = context
        self._options = request.options
        self._tools = ToolUse(
            request.toolbox, request.options, builder.templates, context.tokenizer
        )
        messages, template = request.messages, self._tools.template
        if template and not template.reads_later_system:
            messages = with_system_first(messages)
        self._media = MediaReader(messages, context.load_media)

    def turn(self, *, streams: bool) -> Turn:
        return Turn(self._tools, shows_drafts=streams)

    async def pieces(self) -> AsyncGenerator[Piece]:
        context, messages = self._context, await self._media.read()
        pieces = context.driver.serve(lambda: self._request(messages), context.trace)
        async with aclosing(pieces):
            # The first piece follows the decoding of the media, which may take gigabytes.
            async with AsyncExitStack() as turn:
                turn.callback(self._media.close)
                if self._media.has_media:
                    await turn.enter_async_context(context.heavy_turns)
                first = await anext(pieces)
            yield first
            async for piece in pieces:
                yield piece

    async def prompt_ids(self) -> list[int]:
        """Also of a prompt that is too long to answer, so that its sender can tell by how much."""
        messages = await self._media.read()
        try:
            async with self._context.heavy_turns:
                await asyncio.to_thread(self._request, messages, only_counts=True)
        finally:
            self._media.close()
        return self.input_ids

    def _request(self, messages: list[Message], *, only_counts: bool = False) -> Request:
        tools = self._tools
        request = self._context.request(
            messages, self._options | tools.options(), only_counts=only_counts
        )
        self.input_ids = request.prompt.input_ids
        hidden = {*request.hidden}.difference(tools.markers)
        return replace(request, hidden=hidden, check=request.check or tools.checker())
