"""/v1/chat/completions."""

from collections.abc import AsyncGenerator, Collection
from contextlib import AsyncExitStack, aclosing
from dataclasses import replace

from greenroom.pipeline.decode.sampling.sampler import TokenLogprob
from greenroom.pipeline.prompt.messages import Message
from greenroom.pipeline.prompt.text.tokenizer import Tokenizer
from greenroom.pipeline.request import Request, build_request
from greenroom.pipeline.results import Piece
from greenroom.protocols.errors import Json
from greenroom.protocols.exchange import Context
from greenroom.protocols.openai.chat_body import ChatBody
from greenroom.protocols.openai.conversation import ConversationReader
from greenroom.protocols.openai.generation import Generation, finite, token_text
from greenroom.protocols.openai.tools import ToolUse


class ChatCompletion(Generation):
    id_prefix = "chatcmpl"
    whole_kind = "chat.completion"
    chunk_kind = "chat.completion.chunk"

    def __init__(self, context: Context, body: ChatBody) -> None:
        super().__init__(context, body)
        body.check()
        self._body = body
        self._conversation = ConversationReader(body.messages, context.load_media)
        self._tools = ToolUse(body, context.builder.templates, context.tokenizer)

    async def _pieces(self) -> AsyncGenerator[Piece]:
        messages = await self._conversation.read()
        pieces = self._context.driver.serve(lambda: self._request(messages), self._context.trace)
        async with aclosing(pieces):
            # The first piece follows the decoding of the media, which may take gigabytes.
            async with AsyncExitStack() as turn:
                turn.callback(self._conversation.close)
                if self._conversation.has_media:
                    await turn.enter_async_context(self._context.heavy_turns)
                first = await anext(pieces)
            yield first
            async for piece in pieces:
                yield piece

    def _request(self, messages: list[Message]) -> Request:
        body, driver = self._body, self._context.driver
        options = body.options() | {
            "max_tokens": body.max_completion_tokens or body.max_tokens,
            "logprobs": body.top_logprobs if body.logprobs else None,
            "max_pixels": body.max_pixels,
            "fps": body.fps,
            "adapter": self._context.adapter,
            "tools": self._tools.offered(),
            **self._tools.constraint(),
        }
        request = build_request(driver.spec, driver.builder, messages, options)
        hidden = {*request.hidden}.difference(self._tools.markers)
        return replace(request, hidden=hidden, check=request.check or self._tools.checker())

    def _start_choice(self, index: int) -> "_ChatChoice":
        ends = {*self._context.driver.spec.eos_tokens, *self._body.stop_token_ids}
        tokenizer = self._context.tokenizer if self._body.logprobs else None
        return _ChatChoice(index, self._tools, tokenizer, ends)


class _ChatChoice:
    """Logprobs are given if there is a `tokenizer`, but not of the token that `ends` the turn."""

    def __init__(
        self, index: int, tools: ToolUse, tokenizer: Tokenizer | None, ends: Collection[int]
    ) -> None:
        self._index = index
        self._tools = tools
        self._reader = tools.reader()
        self._tokenizer = tokenizer
        self._ends = ends
        self._texts: list[str] = []
        self._calls: list[Json] = []
        self._logprobs: list[Json] = []
        self._finish_reason: str | None = None

    def take(self, piece: Piece) -> list[Json]:
        deltas = [] if self._texts else [self._choice(delta={"role": "assistant", "content": ""})]
        text, calls = piece.text, []
        if self._reader:
            text, found = self._reader.read(text, is_last=piece.result is not None)
            calls = [self._tools.describe(call) for call in found]
        logprobs = self._spelt(piece)

        delta: Json = {"content": text} if text else {}
        if calls:
            numbered = enumerate(calls, len(self._calls))
            delta["tool_calls"] = [{"index": number, **call} for number, call in numbered]
        if delta or logprobs:
            deltas.append(self._choice(logprobs, delta=delta))
        self._texts.append(text)
        self._calls += calls
        self._logprobs += logprobs or ()

        if piece.result:
            reason = piece.result.finish_reason
            self._finish_reason = "tool_calls" if self._calls and reason == "stop" else reason
            deltas.append(self._choice(delta={}))
        return deltas

    def whole(self) -> Json:
        message: Json = {"role": "assistant", "content": "".join(self._texts), "refusal": None}
        if self._calls:
            message |= {"content": message["content"] or None, "tool_calls": self._calls}
        return self._choice(self._logprobs if self._tokenizer else None, message=message)

    def _choice(self, logprobs: list[Json] | None = None, **content: Json) -> Json:
        return {
            "index": self._index,
            **content,
            "logprobs": None if logprobs is None else {"content": logprobs, "refusal": None},
            "finish_reason": self._finish_reason,
        }

    def _spelt(self, piece: Piece) -> list[Json] | None:
        if self._tokenizer is None:
            return None
        entries = piece.logprobs
        has_stopped = piece.result and piece.result.finish_reason == "stop"
        if has_stopped and entries and entries[-1]["token"] in self._ends:
            entries = entries[:-1]
        return [_with_alternatives(self._tokenizer, entry) for entry in entries]


def _with_alternatives(tokenizer: Tokenizer, entry: TokenLogprob) -> Json:
    def one(token: int, logprob: float) -> Json:
        text, spelling = token_text(tokenizer, token), list(tokenizer.spelling(token))
        return {"token": text, "logprob": finite(logprob), "bytes": spelling}

    alternatives = list(map(one, entry["top_tokens"], entry["top_logprobs"]))
    return one(entry["token"], entry["logprob"]) | {"top_logprobs": alternatives}
