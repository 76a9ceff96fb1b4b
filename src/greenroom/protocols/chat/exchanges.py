"""The exchanges of protocols that give one answer, as a list of blocks."""

import secrets
from abc import abstractmethod
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from typing import Protocol

from greenroom.protocols.chat.chat import Chat
from greenroom.protocols.chat.request import ChatRequest
from greenroom.protocols.chat.turn import Event
from greenroom.protocols.errors import Json
from greenroom.protocols.exchange import Context, Exchange


class ChatForm(Protocol):
    stream: bool

    def request(self) -> ChatRequest: ...


class BlockExchange(Exchange):
    """A protocol only spells the `_turn`: whole, and event by event."""

    names_events = True

    def __init__(self, context: Context, body: ChatForm) -> None:
        self.streams = body.stream
        self._model = context.model
        self._chat = Chat(context, body.request())
        self._turn = self._chat.turn(streams=body.stream)
        self._token = secrets.token_hex(12)  # for its ids

    @abstractmethod
    def _whole(self) -> Json: ...

    @abstractmethod
    def _first_chunks(self) -> Iterable[Json]: ...

    @abstractmethod
    def _chunks_of(self, event: Event) -> Iterable[Json]: ...

    @abstractmethod
    def _last_chunks(self) -> Iterable[Json]: ...

    async def whole(self) -> Json:
        async with aclosing(self._chat.pieces()) as pieces:
            async for piece in pieces:
                self._turn.take(piece)
        return self._whole()

    async def chunks(self) -> AsyncGenerator[Json]:
        has_begun = False
        async with aclosing(self._chat.pieces()) as pieces:
            async for piece in pieces:
                if piece.progress:
                    continue
                events = self._turn.take(piece)
                for chunk in () if has_begun else self._first_chunks():
                    yield chunk
                has_begun = True
                for chunk in (chunk for event in events for chunk in self._chunks_of(event)):
                    yield chunk
        for chunk in self._last_chunks():
            yield chunk


class TokenCounting(Exchange):
    def __init__(self, context: Context, body: ChatForm) -> None:
        self._chat = Chat(context, body.request())

    async def whole(self) -> Json:
        return {"input_tokens": len(await self._chat.prompt_ids())}
