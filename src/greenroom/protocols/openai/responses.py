"""/v1/responses. Nothing is stored, so each request brings the whole conversation."""

import itertools
import time
from collections.abc import Iterator

from greenroom.protocols.chat.exchanges import BlockExchange, TokenCounting
from greenroom.protocols.chat.turn import Block, Event
from greenroom.protocols.errors import ApiError, Json
from greenroom.protocols.exchange import Context
from greenroom.protocols.openai.responses_body import ResponsesBody

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_CONTENTS = {
    "reasoning": "reasoning_text",
    "text": "output_text",
    "call": "function_call_arguments",
}
_GIVEN_BACK = {
    *("instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "reasoning"),
    *("temperature", "tool_choice", "tools", "top_p"),
}


class Response(BlockExchange):
    def __init__(self, context: Context, body: ResponsesBody) -> None:
        super().__init__(context, body)
        self._given = body.model_dump(include=_GIVEN_BACK, by_alias=True, exclude_none=True)
        self._given["text"] = body.text.model_dump(by_alias=True, exclude_unset=True)
        self._namespaced = body.namespaced()
        self._created = int(time.time())
        self._numbers = itertools.count()

    def failure(self, error: ApiError) -> Json:
        """The event has these fields, but it is by `error` that OpenAI's clients raise."""
        details = {key: error.body["error"][key] for key in ("code", "message", "param")}
        return self._chunk("error", **details, **error.body)

    def _whole(self) -> Json:
        tally, prompt = self._turn.tally, len(self._chat.input_ids)
        is_cut = self._turn.ending == "length"
        return self._response("incomplete" if is_cut else "completed") | {
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": list(map(self._item, self._turn.blocks)),
            "usage": {
                "input_tokens": prompt,
                "input_tokens_details": {
                    "cached_tokens": tally.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": tally.tokens,
                "output_tokens_details": {"reasoning_tokens": tally.reasoning_tokens},
                "total_tokens": prompt + tally.tokens,
            },
        }

    def _first_chunks(self) -> Iterator[Json]:
        for kind in ("response.created", "response.in_progress"):
            yield self._chunk(kind, response=self._response("in_progress"))

    def _chunks_of(self, event: Event) -> Iterator[Json]:
        block, content = event.block, _CONTENTS[event.block.kind]
        has_part = block.kind != "call"
        within = {"item_id": self._id_of(block)} | ({"content_index": 0} if has_part else {})
        with_text: Json = within | ({"logprobs": []} if block.kind == "text" else {})

        def chunk(kind: str, **fields: object) -> Json:
            return self._chunk(f"response.{kind}", output_index=block.number, **fields)

        if event.kind == "open":
            empty: Json = {"content": []} if has_part else {"arguments": ""}
            yield chunk(
                "output_item.added", item=self._item(block) | empty | {"status": "in_progress"}
            )
            if has_part:
                yield chunk("content_part.added", **within, part=_part(block) | {"text": ""})
        elif event.kind == "grow":
            yield chunk(f"{content}.delta", **with_text, delta=event.text)
        else:
            done = {"text": block.text} if has_part else self._call(block)
            yield chunk(f"{content}.done", **with_text, **done)
            if has_part:
                yield chunk("content_part.done", **within, part=_part(block))
            yield chunk("output_item.done", item=self._item(block))

    def _last_chunks(self) -> Iterator[Json]:
        response = self._whole()
        yield self._chunk(f"response.{response['status']}", response=response)

    def _chunk(self, kind: str, **fields: object) -> Json:
        return {"type": kind, "sequence_number": next(self._numbers), **fields}

    def _response(self, status: str) -> Json:
        return {
            "id": f"resp_{self._token}",
            "object": "response",
            "created_at": self._created,
            "model": self._model,
            "status": status,
            "output": [],
            "store": False,
            **dict.fromkeys(["error", "incomplete_details", "usage", *sorted(_GIVEN_BACK)]),
            **self._given,
        }

    def _item(self, block: Block) -> Json:
        is_cut = block is self._turn.blocks[-1] and self._turn.ending == "length"
        is_whole = block.is_whole and (block.kind == "call" or not is_cut)
        item = {"id": self._id_of(block), "status": "completed" if is_whole else "incomplete"}
        if block.kind == "reasoning":
            return {"type": "reasoning", **item, "summary": [], "content": [_part(block)]}
        if block.kind == "text":
            return {"type": "message", **item, "role": "assistant", "content": [_part(block)]}
        return {"type": "function_call", **item, "call_id": block.call_id, **self._call(block)}

    def _call(self, block: Block) -> Json:
        return {"name": block.name, "arguments": block.text} | self._namespaced.get(block.name, {})

    def _id_of(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._token}{block.number}"


class InputTokens(TokenCounting):
    async def whole(self) -> Json:
        return {"object": "response.input_tokens"} | await super().whole()


def _part(block: Block) -> Json:
    part: Json = {"type": _CONTENTS[block.kind], "text": block.text}
    return part | {"annotations": [], "logprobs": []} if block.kind == "text" else part
