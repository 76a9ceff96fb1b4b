"""What chat and text completions share: running their choices, and the envelope around them."""

import secrets
import time
from abc import abstractmethod
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import ClassVar, Protocol

from pydantic import Field

from greenroom.kernels.draw import MAX_ALTERNATIVES
from greenroom.pipeline.decode.sampling.sampler import TokenLogprob
from greenroom.pipeline.prompt.text.tokenizer import Tokenizer
from greenroom.pipeline.request import MAX_CHOICES
from greenroom.pipeline.results import Piece, Result
from greenroom.protocols.errors import Json
from greenroom.protocols.exchange import Context, Exchange
from greenroom.protocols.parameters import Part, Stop, Stops, unsupported
from greenroom.protocols.sampling import SamplingBody

_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class StreamOptions(Part):
    include_usage: bool | None = None
    include_stages: bool | None = Field(
        default=None, description="Each chunk tells the seconds so far in each component."
    )


class GenerationBody(SamplingBody):
    stream_options: StreamOptions | None = None
    n: int = Field(default=1, ge=1, le=MAX_CHOICES)
    stop: Stop | Stops | None = None
    prompt_logprobs: int | None = Field(default=None, ge=0, le=MAX_ALTERNATIVES)

    def options(self, schema: Json | None = None) -> Json:
        return super().options(schema) | self.model_dump(include={"n", "stop", "prompt_logprobs"})


class Choice(Protocol):
    """Puts one answer into an endpoint's format. Its deltas join to its whole."""

    def take(self, piece: Piece) -> list[Json]: ...

    def whole(self) -> Json: ...


class Generation(Exchange):
    id_prefix: ClassVar[str]
    whole_kind: ClassVar[str]
    chunk_kind: ClassVar[str]

    def __init__(self, context: Context, body: GenerationBody) -> None:
        self.streams = body.stream
        self._context = context
        self._n = body.n
        self._extras = body.stream_options or StreamOptions()
        self._choices: dict[int, Choice] = {}
        self._results: dict[int, Result] = {}
        self._id = f"{self.id_prefix}-{secrets.token_hex(12)}"
        self._created = int(time.time())
        self._reasoning_tokens = 0
        if body.stream and body.prompt_logprobs is not None:
            raise unsupported("prompt_logprobs", "in a stream, it")

    @abstractmethod
    def _pieces(self) -> AsyncGenerator[Piece]:
        """Indexed by choice, n for each prompt."""

    @abstractmethod
    def _start_choice(self, index: int) -> Choice: ...

    async def whole(self) -> Json:
        async with aclosing(self._pieces()) as pieces:
            async for piece in pieces:
                self._take(piece)
        choices = [choice.whole() for _, choice in sorted(self._choices.items())]
        return self._envelope(self.whole_kind, choices) | self._totals()

    async def chunks(self) -> AsyncGenerator[Json]:
        async with aclosing(self._pieces()) as pieces:
            async for piece in pieces:
                if piece.progress and self._extras.include_stages:
                    yield self._chunk([]) | {"progress": piece.progress}
                for delta in self._take(piece):
                    yield self._chunk([delta])
        if self._extras.include_usage:
            yield self._chunk([]) | self._totals()

    def _take(self, piece: Piece) -> list[Json]:
        if piece.progress:
            return []
        if piece.index not in self._choices:
            self._choices[piece.index] = self._start_choice(piece.index)
        if piece.result:
            self._results[piece.index] = piece.result
            self._reasoning_tokens += piece.tally.reasoning_tokens
        return self._choices[piece.index].take(piece)

    def _chunk(self, choices: list[Json]) -> Json:
        chunk = self._envelope(self.chunk_kind, choices)
        if self._extras.include_usage:
            chunk["usage"] = None
        if self._extras.include_stages:
            chunk["stages"] = {name: round(s, 5) for name, s in self._context.trace.seconds.items()}
        return chunk

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        return {
            "id": self._id,
            "object": kind,
            "created": self._created,
            "model": self._context.model,
            "choices": choices,
        }

    def _totals(self) -> Json:
        results = [result for _, result in sorted(self._results.items())]
        by_prompt = [results[at : at + self._n] for at in range(0, len(results), self._n)]
        prompt = sum(len(answers[0].input_ids) for answers in by_prompt)
        # A prompt's later answers find what its first has just computed, which is no saving.
        cached = sum(min(result.cached_tokens for result in answers) for answers in by_prompt)
        completion = sum(len(result.tokens) for result in results)
        usage = {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
        }
        return {"usage": usage, "system_fingerprint": results[0].fingerprint}


def token_text(tokenizer: Tokenizer, token: int) -> str:
    """Bytes that are only part of a character come as escapes."""
    return tokenizer.spelling(token).decode(errors="backslashreplace")


def ranked(tokenizer: Tokenizer, entries: list[TokenLogprob], count: int) -> list[Json | None]:
    """A prompt's logprobs, as vLLM gives them. Past the likeliest, a token's rank is not known."""

    def one(token: int, logprob: float, rank: int | None) -> tuple[str, Json]:
        text = token_text(tokenizer, token)
        return str(token), {"logprob": finite(logprob), "rank": rank, "decoded_token": text}

    def place(entry: TokenLogprob) -> Json:
        likeliest = map(one, entry["top_tokens"], entry["top_logprobs"], range(1, count + 1))
        return dict([one(entry["token"], entry["logprob"], None), *likeliest])

    return [None, *map(place, entries)]


def finite(logprob: float) -> float:
    return logprob if logprob > _LEAST_LOGPROB else _LEAST_LOGPROB
