"""/v1/completions."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import Annotated, cast

from pydantic import Field

from greenroom.actors.driver.streams import merge
from greenroom.kernels.draw import MAX_ALTERNATIVES
from greenroom.pipeline.decode.sampling.sampler import TokenLogprob
from greenroom.pipeline.prompt.messages import MAX_PROMPT_CHARS
from greenroom.pipeline.prompt.room import Room
from greenroom.pipeline.prompt.text.detokenizer import Detokenizer
from greenroom.pipeline.prompt.text.infill import Infill
from greenroom.pipeline.prompt.text.tokenizer import Tokenizer
from greenroom.pipeline.request import MAX_CHOICES, Request
from greenroom.pipeline.results import Piece
from greenroom.protocols.errors import Json
from greenroom.protocols.exchange import Context
from greenroom.protocols.openai.generation import (
    Generation,
    GenerationBody,
    finite,
    ranked,
    token_text,
)
from greenroom.protocols.parameters import TokenId, invalid, unsupported

Text = Annotated[str, Field(max_length=MAX_PROMPT_CHARS)]
Tokens = Annotated[list[TokenId], Field(min_length=1, fail_fast=True)]
Texts = Annotated[list[Text], Field(min_length=1, fail_fast=True)]
TokenLists = Annotated[list[Tokens], Field(min_length=1, fail_fast=True)]


class CompletionBody(GenerationBody):
    prompt: Text | Texts | Tokens | TokenLists
    suffix: Text = ""
    max_tokens: int = Field(default=16, ge=0, lt=2**31)
    echo: bool = False
    logprobs: int | None = Field(default=None, ge=0, le=MAX_ALTERNATIVES)
    best_of: int | None = None
    add_special_tokens: bool = Field(default=True, description="Such as BOS, to a text.")

    def prompts(self) -> list[str | list[int]]:
        is_single = isinstance(self.prompt, str) or isinstance(self.prompt[0], int)
        return cast(list[str | list[int]], [self.prompt] if is_single else self.prompt)


class Completion(Generation):
    id_prefix = "cmpl"
    whole_kind = chunk_kind = "text_completion"

    def __init__(self, context: Context, body: CompletionBody) -> None:
        super().__init__(context, body)
        self._body = body
        self._prompts = body.prompts()
        self._tokenizer = context.tokenizer
        self._requests: dict[int, Request] = {}
        self._infill = Infill.of(self._tokenizer) if body.suffix else None
        if (count := len(self._prompts) * body.n) > MAX_CHOICES:
            raise invalid("prompt", f"that makes {count} answers; the limit is {MAX_CHOICES}")
        if body.best_of not in (None, 1, body.n):
            raise unsupported("best_of", "a value other than n")
        if body.suffix and self._infill is None:
            raise unsupported("suffix", "on a model with no fill-in-the-middle tokens, it")
        if body.suffix and body.echo:
            raise unsupported("echo", "with a suffix, it")

    def _pieces(self) -> AsyncGenerator[Piece]:
        return merge([self._answers(number) for number in range(len(self._prompts))])

    async def _answers(self, number: int) -> AsyncGenerator[Piece]:
        pieces = self._context.driver.serve(lambda: self._request(number), self._context.trace)
        async with aclosing(pieces):
            async for piece in pieces:
                kept = piece if self._body.max_tokens else _without_its_token(piece)
                yield replace(kept, index=number * self._n + piece.index) if number else kept

    def _request(self, number: int) -> Request:
        body, driver, prompt = self._body, self._context.driver, self._prompts[number]
        tokenizer, room = self._tokenizer, driver.builder.room
        with_bos = body.add_special_tokens
        ids = (
            encode_prompt(self._context, room, prompt, with_bos)
            if isinstance(prompt, str)
            else prompt
        )
        alternatives = [body.prompt_logprobs, body.logprobs if body.echo else None]
        ends: list[int] = []
        if self._infill:
            suffix = tokenizer.within(room, tokenizer.encode, body.suffix)
            ids, ends = self._infill.prompt(ids, suffix), self._infill.ends
        options = body.options() | {
            "input_ids": ids,
            "max_tokens": max(1, body.max_tokens),
            "logprobs": body.logprobs,
            "prompt_logprobs": max((n for n in alternatives if n is not None), default=None),
            "stop_tokens": [*body.stop_token_ids, *(() if body.ignore_eos else ends)],
        }
        request = self._context.request(None, options)
        self._requests[number] = replace(request, continues=True)
        return self._requests[number]

    def _start_choice(self, index: int) -> "_TextChoice":
        number = index // self._n
        prompt, request = self._prompts[number], self._requests[number]
        if not isinstance(prompt, str):
            prompt = self._tokenizer.compiled.decode(prompt, skip_special_tokens=False)
        return _TextChoice(index, self._body, self._tokenizer, prompt, request)


def encode_prompt(context: Context, room: Room, text: str, with_bos: bool) -> list[int]:
    tokenizer, placeholders = context.tokenizer, context.driver.spec.placeholders.values()
    encode = partial(tokenizer.encode_templated, placeholders=placeholders, with_bos=with_bos)
    return tokenizer.within(room, encode, text)


def _without_its_token(piece: Piece) -> Piece:
    """The decoder always makes one, also for a request that only scores its prompt."""
    result = piece.result and replace(piece.result, tokens=[], finish_reason="length")
    return replace(piece, text="", tokens=[], logprobs=[], result=result)


class _TextChoice:
    def __init__(
        self, index: int, body: CompletionBody, tokenizer: Tokenizer, prompt: str, request: Request
    ) -> None:
        self._index = index
        self._body = body
        self._tokenizer = tokenizer
        self._prompt = prompt
        self._ids = request.prompt.input_ids
        self._deltas: list[Json] = []
        # Spells the answer again, a token at a time, to tell where in the text each begins.
        self._speller = Detokenizer(tokenizer, hidden=request.hidden, continues=True)
        self._offset = len(prompt)

    def take(self, piece: Piece) -> list[Json]:
        echoes = self._body.echo and not self._deltas
        delta = {
            "index": self._index,
            "text": self._prompt + piece.text if echoes else piece.text,
            "logprobs": None if self._body.logprobs is None else self._columns(piece, echoes),
            "finish_reason": piece.result and piece.result.finish_reason,
        }
        if (count := self._body.prompt_logprobs) is not None and not self._deltas:
            delta["prompt_logprobs"] = ranked(self._tokenizer, piece.prompt_logprobs, count)
        self._deltas.append(delta)
        return [delta]

    def whole(self) -> Json:
        deltas = self._deltas
        whole = deltas[0] | deltas[-1] | {"text": "".join(delta["text"] for delta in deltas)}
        if columns := whole["logprobs"]:
            whole["logprobs"] = {c: [x for d in deltas for x in d["logprobs"][c]] for c in columns}
        return whole

    def _columns(self, piece: Piece, echoes: bool) -> Json:
        tokens, offsets = piece.tokens, []
        entries: list[TokenLogprob | None] = [*piece.logprobs]
        if echoes:  # nothing comes before a prompt's first token, so it has no probability
            tokens, entries = self._ids + tokens, [None, *piece.prompt_logprobs, *entries]
            offsets = self._prompt_offsets()
        for token in piece.tokens:
            offsets.append(self._offset)
            self._offset += len(self._speller.push(token))
        return {
            "tokens": [token_text(self._tokenizer, token) for token in tokens],
            "token_logprobs": [entry and finite(entry["logprob"]) for entry in entries],
            "top_logprobs": [entry and self._likeliest(entry) for entry in entries],
            "text_offset": offsets,
        }

    def _prompt_offsets(self) -> list[int]:
        speller, offsets = Detokenizer(self._tokenizer), [0]
        first = token_text(self._tokenizer, self._ids[0])
        if self._ids[0] in self._tokenizer.bos and not self._prompt.startswith(first):
            offsets.append(0)  # the tokenizer has added it
        for token in self._ids[len(offsets) - 1 : -1]:
            offsets.append(offsets[-1] + len(speller.push(token)))
        return offsets[: len(self._ids)]

    def _likeliest(self, entry: TokenLogprob) -> dict[str, float]:
        """The chosen token is always among them."""
        tokens = [*entry["top_tokens"][: self._body.logprobs], entry["token"]]
        logprobs = [*entry["top_logprobs"][: self._body.logprobs], entry["logprob"]]
        likeliest: dict[str, float] = {}
        for token, logprob in zip(tokens, logprobs, strict=True):
            likeliest.setdefault(token_text(self._tokenizer, token), finite(logprob))
        return likeliest
