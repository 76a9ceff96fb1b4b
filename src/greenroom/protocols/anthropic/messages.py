"""/v1/messages."""

import json
from collections.abc import Iterator

from greenroom.protocols.anthropic.body import MessagesBody
from greenroom.protocols.anthropic.errors import anthropic_error
from greenroom.protocols.anthropic.signatures import signature
from greenroom.protocols.chat.exchanges import BlockExchange
from greenroom.protocols.chat.turn import Block, Event
from greenroom.protocols.errors import ApiError, Json
from greenroom.protocols.exchange import Context

# The type of a block's deltas, and the key of their text.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class Messages(BlockExchange):
    def __init__(self, context: Context, body: MessagesBody) -> None:
        super().__init__(context, body)
        self._max_tokens = body.max_tokens
        self._omits_thoughts = body.thinking is not None and body.thinking.display == "omitted"

    def failure(self, error: ApiError) -> Json:
        return anthropic_error(error)

    def _whole(self) -> Json:
        content = [self._spelt(block, block.text) for block in self._turn.blocks]
        return self._message(content) | self._stop()

    def _first_chunks(self) -> Iterator[Json]:
        message = self._message([]) | {"stop_reason": None, "stop_sequence": None}
        yield {"type": "message_start", "message": message}

    def _chunks_of(self, event: Event) -> Iterator[Json]:
        block = event.block

        def chunk(kind: str, **fields: Json) -> Json:
            return {"type": f"content_block_{kind}", "index": block.number, **fields}

        if event.kind == "open":
            yield chunk("start", content_block=self._spelt(block, ""))
        elif event.kind == "close":
            if block.kind == "reasoning":
                signed = self._spelt(block, block.text)["signature"]
                yield chunk("delta", delta={"type": "signature_delta", "signature": signed})
            yield chunk("stop")
        elif not (block.kind == "reasoning" and self._omits_thoughts):
            kind, key = _DELTAS[block.kind]
            yield chunk("delta", delta={"type": kind, key: event.text})

    def _last_chunks(self) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def _spelt(self, block: Block, text: str) -> Json:
        if block.kind == "text":
            return {"type": "text", "text": text}
        if block.kind == "reasoning":
            shown, omitted = ("", text) if self._omits_thoughts else (text, "")
            return {"type": "thinking", "thinking": shown, "signature": text and signature(omitted)}
        arguments = json.loads(text or "{}")
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}

    def _message(self, content: list[Json]) -> Json:
        return {
            "id": f"msg_{self._token}",
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": content,
            "usage": self._usage(),
        }

    def _stop(self) -> Json:
        turn, reason = self._turn, "end_turn"
        if turn.ending == "tool_calls":
            return {"stop_reason": "tool_use", "stop_sequence": None}
        if turn.tally.stop_string:
            reason = "stop_sequence"
        elif turn.ending == "length":
            has_spent_all = turn.tally.tokens >= self._max_tokens
            reason = "max_tokens" if has_spent_all else "model_context_window_exceeded"
        return {"stop_reason": reason, "stop_sequence": turn.tally.stop_string}

    def _usage(self) -> Json:
        """Unlike OpenAI's, its `input_tokens` leave out those that were cached."""
        tally = self._turn.tally
        return {
            "input_tokens": len(self._chat.input_ids) - tally.cached_tokens,
            "cache_read_input_tokens": tally.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": tally.tokens,
            "output_tokens_details": {"thinking_tokens": tally.reasoning_tokens},
        }
