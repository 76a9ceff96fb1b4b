"""From the decoder's updates to the pieces of one answer."""

import time
from dataclasses import replace

from greenroom.actors import wire
from greenroom.pipeline.decode.loop import FinishReason, Update
from greenroom.pipeline.decode.sampler import TokenLogprob
from greenroom.pipeline.prompt.detokenizer import Detokenizer
from greenroom.pipeline.prompt.tokenizer import Tokenizer
from greenroom.pipeline.request import Request
from greenroom.pipeline.results import Piece, Result


class Answer:
    """`decoder` is what the decoder said of itself when it opened."""

    def __init__(
        self,
        request: Request,
        index: int,
        tokenizer: Tokenizer | None,
        decoder: wire.Message,
        arrival: float,
    ) -> None:
        self._request = request
        self._index = index
        self._sampling = request.choices[index]
        self._decoder = decoder
        keep = request.keep_special_tokens
        self._text = Detokenizer(tokenizer, request.stop, keep_special=keep) if tokenizer else None
        self._pieces: list[Piece] = []
        self._arrival = arrival
        self._first_token_at = 0.0
        self._generated = 0  # more than the answer keeps, when a stop string cuts it
        self._captured_steps = 0

    def take(self, update: Update) -> Piece:
        now = time.perf_counter()
        self._first_token_at = self._first_token_at or now
        self._generated += len(update.tokens)
        self._captured_steps += update.captured_steps

        text, count = self._spell(update.tokens)
        reason = update.finish_reason
        if self._text:
            text += self._text.finish() if reason else ""
            reason = "stop" if self._text.has_stopped else reason
        tokens, logprobs = update.tokens[:count], update.logprobs[:count]
        piece = Piece(
            text=text,
            tokens=tokens,
            logprobs=logprobs,
            prompt_logprobs=update.prompt_logprobs,
            index=self._index,
        )
        self._pieces.append(piece)
        return replace(piece, result=self._result(reason, update, now)) if reason else piece

    def _spell(self, tokens: list[int]) -> tuple[str, int]:
        """Their text, and how many of them come before the end of a stop string."""
        text, shows_all = "", self._request.keep_special_tokens
        for count, token in enumerate(tokens, 1):
            if self._text and (shows_all or token not in self._sampling.stop_tokens):
                text += self._text.push(token)
                if self._text.has_stopped:
                    return text, count
        return text, len(tokens)

    def _result(self, reason: FinishReason, last: Update, now: float) -> Result:
        tokens = [token for piece in self._pieces for token in piece.tokens]
        logprobs: list[TokenLogprob] = [entry for p in self._pieces for entry in p.logprobs]
        captured = min(self._captured_steps, len(tokens) - 1)
        decode_seconds = now - self._first_token_at
        return Result(
            text="".join(piece.text for piece in self._pieces),
            tokens=tokens,
            input_ids=self._request.prompt.input_ids,
            finish_reason=reason,
            backend=self._decoder["backend"],
            device=self._decoder["device"],
            captured_steps=captured,
            eager_steps=len(tokens) - 1 - captured,
            cached_tokens=last.cached_tokens,
            first_token_s=self._first_token_at - self._arrival,
            decode_tok_s=(self._generated - 1) / decode_seconds if decode_seconds else 0.0,
            logprobs=None if self._sampling.logprobs is None else logprobs,
            fingerprint=self._decoder["fingerprint"],
        )
