"""From the decoder's updates to the pieces of one answer."""

import time
from dataclasses import replace

from greenroom.actors import wire
from greenroom.pipeline.decode.job import FinishReason, Update
from greenroom.pipeline.decode.sampling.sampler import TokenLogprob
from greenroom.pipeline.prompt.text.tokenizer import Tokenizer
from greenroom.pipeline.request import Request
from greenroom.pipeline.results import AlignedResult, Piece, Result, Tally


class Answer:
    """It may be begun by one decoder and finished by another."""

    def __init__(
        self, request: Request, index: int, tokenizer: Tokenizer | None, arrival: float
    ) -> None:
        self.sampling = request.choices[index]
        self.tokens: list[int] = []
        self.is_finished = False
        self._request = request
        self._index = index
        self._text = request.detokenizer(tokenizer) if tokenizer else None
        self._pieces: list[Piece] = []
        self._arrival = arrival
        self._first_token_at = 0.0
        self._generated = 0  # more than the answer keeps, when a stop string cuts it
        self._captured_steps = 0
        self._cached_tokens = 0
        self._drafted_tokens = self._accepted_tokens = 0

    def take(self, update: Update, decoder: wire.Message) -> Piece:
        """`decoder` is what the decoder said of itself when it opened."""
        now = time.perf_counter()
        if not self._pieces:
            self._first_token_at, self._cached_tokens = now, update.cached_tokens
        self._generated += len(update.tokens)
        self._captured_steps += update.captured_steps
        self._drafted_tokens += update.drafted_tokens
        self._accepted_tokens += update.accepted_tokens

        text, count = self._spell(update.tokens)
        reason = update.finish_reason
        reasoning, tally = "", Tally(self._cached_tokens, len(self.tokens) + count)
        if self._text:
            text += self._text.finish() if reason else ""
            reason = "stop" if self._text.has_stopped else reason
            reasoning = self._text.take_thoughts()
            tally = tally._replace(
                reasoning_tokens=self._text.thought_tokens, stop_string=self._text.stopped_by
            )
        tokens, logprobs = update.tokens[:count], update.logprobs[:count]
        piece = Piece(
            text=text,
            reasoning=reasoning,
            tokens=tokens,
            logprobs=logprobs,
            prompt_logprobs=update.prompt_logprobs,
            index=self._index,
            tally=tally,
        )
        self._pieces.append(piece)
        self.tokens += tokens
        self.is_finished = bool(reason)
        if not reason:
            return piece
        result = self._result(reason, decoder, now)
        if update.token_ends is not None:
            result = AlignedResult(**vars(result), token_ends=update.token_ends)
        return replace(piece, result=result)

    def _spell(self, tokens: list[int]) -> tuple[str, int]:
        """Their text, and how many of them come before the end of a stop string."""
        text, shows_all = "", self._request.keep_special_tokens or self._request.includes_stop
        for count, token in enumerate(tokens, 1):
            if self._text and (shows_all or token not in self.sampling.stop_tokens):
                text += self._text.push(token)
                if self._text.has_stopped:
                    return text, count
        return text, len(tokens)

    def _result(self, reason: FinishReason, decoder: wire.Message, now: float) -> Result:
        tokens = self.tokens
        logprobs: list[TokenLogprob] = [entry for p in self._pieces for entry in p.logprobs]
        captured = min(self._captured_steps, len(tokens) - 1)
        decode_seconds = now - self._first_token_at
        return Result(
            text="".join(piece.text for piece in self._pieces),
            reasoning="".join(piece.reasoning for piece in self._pieces) or None,
            tokens=tokens,
            input_ids=self._request.prompt.input_ids,
            finish_reason=reason,
            backend=decoder["backend"],
            device=decoder["device"],
            captured_steps=captured,
            eager_steps=len(tokens) - 1 - captured,
            cached_tokens=self._cached_tokens,
            drafted_tokens=self._drafted_tokens,
            accepted_tokens=min(self._accepted_tokens, len(tokens) - 1),
            first_token_s=self._first_token_at - self._arrival,
            decode_tok_s=(self._generated - 1) / decode_seconds if decode_seconds else 0.0,
            logprobs=None if self.sampling.logprobs is None else logprobs,
            fingerprint=decoder["fingerprint"],
        )
