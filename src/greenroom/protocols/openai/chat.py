"""/v1/chat/completions."""

from collections.abc import AsyncGenerator, Collection
from contextlib import aclosing

from greenroom.pipeline.decode.sampling.sampler import TokenLogprob
from greenroom.pipeline.prompt.text.tokenizer import Tokenizer
from greenroom.pipeline.results import Piece
from greenroom.protocols.chat.chat import Chat
from greenroom.protocols.chat.turn import Block, Event, Turn
from greenroom.protocols.errors import Json
from greenroom.protocols.exchange import Context
from greenroom.protocols.openai.chat_body import ChatBody
from greenroom.protocols.openai.generation import Generation, finite, ranked, token_text

_REASONING_KEYS = ("reasoning", "reasoning_content")  # vLLM's name, and the one that it had before


class ChatCompletion(Generation):
    id_prefix = "chatcmpl"
    whole_kind = "chat.completion"
    chunk_kind = "chat.completion.chunk"

    def __init__(self, context: Context, body: ChatBody) -> None:
        super().__init__(context, body)
        self._body = body
        self._chat = Chat(context, body.request())
        self._prompt_logprobs: list[TokenLogprob] = []

    async def whole(self) -> Json:
        whole = await super().whole()
        if (count := self._body.prompt_logprobs) is not None:
            whole["prompt_logprobs"] = ranked(self._context.tokenizer, self._prompt_logprobs, count)
        return whole

    async def _pieces(self) -> AsyncGenerator[Piece]:
        async with aclosing(self._chat.pieces()) as pieces:
            async for piece in pieces:
                self._prompt_logprobs = self._prompt_logprobs or piece.prompt_logprobs
                yield piece

    def _start_choice(self, index: int) -> "_ChatChoice":
        ends = {*self._context.builder.eos_tokens, *self._body.stop_token_ids}
        turn = self._chat.turn(streams=self.streams)
        return _ChatChoice(index, turn, self._body, self._context.tokenizer, ends)


class _ChatChoice:
    """No logprob is given of the token that `ends` the turn."""

    def __init__(
        self, index: int, turn: Turn, body: ChatBody, tokenizer: Tokenizer, ends: Collection[int]
    ) -> None:
        self._index = index
        self._turn = turn
        self._tokenizer = tokenizer if body.logprobs else None
        self._reasoning_keys = _REASONING_KEYS if body.include_reasoning else ()
        self._ends = ends
        self._has_begun = False
        self._calls: dict[Block, int] = {}  # each with its index
        self._logprobs: list[Json] = []

    def take(self, piece: Piece) -> list[Json]:
        choices = (
            [] if self._has_begun else [self._choice(delta={"role": "assistant", "content": ""})]
        )
        self._has_begun = True
        deltas = list(filter(None, map(self._delta, self._turn.take(piece))))
        logprobs = self._spelt(piece)
        self._logprobs += logprobs or ()
        if deltas or logprobs:
            first, *rest = deltas or [{}]
            choices += [self._choice(logprobs, delta=first), *(self._choice(delta=d) for d in rest)]
        if piece.result:
            choices.append(self._choice(delta={}) | {"finish_reason": self._turn.ending})
        return choices

    def whole(self) -> Json:
        turn = self._turn
        message: Json = {"role": "assistant", "content": turn.text_of("text"), "refusal": None}
        if thoughts := turn.text_of("reasoning"):
            message |= dict.fromkeys(self._reasoning_keys, thoughts)
        if calls := [_call(block, block.text) for block in self._calls]:
            message |= {"content": message["content"] or None, "tool_calls": calls}
        logprobs = self._logprobs if self._tokenizer else None
        return self._choice(logprobs, message=message) | {"finish_reason": turn.ending}

    def _delta(self, event: Event) -> Json:
        match event.kind, (block := event.block).kind:
            case "grow", "reasoning":
                return dict.fromkeys(self._reasoning_keys, event.text)
            case "grow", "text":
                return {"content": event.text}
            case "open", "call":
                self._calls[block] = len(self._calls)
                return {"tool_calls": [{"index": self._calls[block], **_call(block, "")}]}
            case "grow", "call":
                more = {"index": self._calls[block], "function": {"arguments": event.text}}
                return {"tool_calls": [more]}
        return {}

    def _choice(self, logprobs: list[Json] | None = None, **content: Json) -> Json:
        return {
            "index": self._index,
            **content,
            "logprobs": None if logprobs is None else {"content": logprobs, "refusal": None},
            "finish_reason": None,
        }

    def _spelt(self, piece: Piece) -> list[Json] | None:
        if self._tokenizer is None:
            return None
        entries = piece.logprobs
        has_stopped = piece.result and piece.result.finish_reason == "stop"
        if has_stopped and entries and entries[-1]["token"] in self._ends:
            entries = entries[:-1]
        return [_with_alternatives(self._tokenizer, entry) for entry in entries]


def _call(block: Block, arguments: str) -> Json:
    function = {"name": block.name, "arguments": arguments}
    return {"id": block.call_id, "type": "function", "function": function}


def _with_alternatives(tokenizer: Tokenizer, entry: TokenLogprob) -> Json:
    def one(token: int, logprob: float) -> Json:
        text, spelling = token_text(tokenizer, token), list(tokenizer.spelling(token))
        return {"token": text, "logprob": finite(logprob), "bytes": spelling}

    alternatives = list(map(one, entry["top_tokens"], entry["top_logprobs"]))
    return one(entry["token"], entry["logprob"]) | {"top_logprobs": alternatives}
