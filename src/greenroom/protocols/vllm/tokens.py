"""/tokenize and /detokenize."""

import asyncio
from typing import Annotated

from pydantic import Field

from greenroom.pipeline.prompt.room import MAX_COUNTED_TOKENS
from greenroom.protocols.chat.chat import Chat
from greenroom.protocols.chat.request import FEW_PARTS_IN_ALL, MESSAGES
from greenroom.protocols.errors import ApiError, Json
from greenroom.protocols.exchange import Context, Exchange
from greenroom.protocols.openai.chat_body import ChatBody, ChatMessage
from greenroom.protocols.openai.completions import Text, encode_prompt
from greenroom.protocols.parameters import Body, TokenId, unsupported


class TokenizeBody(ChatBody):
    """A `prompt` is read as /v1/completions reads it, and `messages` as a chat's are."""

    neutral = {}  # noqa: RUF012

    prompt: Text | None = None
    messages: Annotated[list[ChatMessage], MESSAGES, FEW_PARTS_IN_ALL] = Field(default=[])
    add_special_tokens: bool | None = Field(default=None, description="To a prompt, by default.")
    return_token_strs: bool = False


class Tokenization(Exchange):
    def __init__(self, context: Context, body: TokenizeBody) -> None:
        self._context = context
        self._body = body
        if (body.prompt is not None) == bool(body.messages):
            raise ApiError(400, "give either prompt or messages", code="invalid_value")
        if body.messages and body.add_special_tokens:
            raise unsupported("add_special_tokens", "with messages, it")

    async def whole(self) -> Json:
        context, ids = self._context, await self._ids()
        names = map(context.tokenizer.compiled.id_to_token, ids)
        return {
            "count": len(ids),
            "max_model_len": context.driver.builder.room.tokens,
            "tokens": ids,
            "token_strs": await asyncio.to_thread(list, names)
            if self._body.return_token_strs
            else None,
        }

    async def _ids(self) -> list[int]:
        context, body = self._context, self._body
        if body.prompt is None:
            return await Chat(context, body.request()).prompt_ids()
        room, with_bos = (
            context.driver.builder.for_counting.room,
            body.add_special_tokens is not False,
        )
        async with context.heavy_turns:
            return await asyncio.to_thread(encode_prompt, context, room, body.prompt, with_bos)


class DetokenizeBody(Body):
    tokens: list[TokenId] = Field(max_length=MAX_COUNTED_TOKENS, fail_fast=True)


class Detokenization(Exchange):
    def __init__(self, context: Context, body: DetokenizeBody) -> None:
        self._context = context
        self._tokens = body.tokens

    async def whole(self) -> Json:
        async with self._context.heavy_turns:
            return {"prompt": await asyncio.to_thread(self._text)}

    def _text(self) -> str:
        self._context.driver.builder.check_vocabulary(self._tokens, "tokens")
        return self._context.tokenizer.compiled.decode(self._tokens, skip_special_tokens=False)
