"""The pieces of work that are timed, as a user's program would see them."""

import asyncio
import time
from dataclasses import dataclass

import numpy as np

from greenroom.pipe import Pipeline
from greenroom.pipeline.package.spec import PipelineSpec
from greenroom.pipeline.request import RequestOptions


@dataclass(frozen=True)
class Workload:
    """`streams` requests at once. With an answer of one token, it is the prompt that is timed."""

    prompt: int
    answer: int = 1
    streams: int = 1

    def __str__(self) -> str:
        if self.answer == 1:
            return f"prefill of {self.prompt:,} tokens"
        if self.streams > 1:
            return f"{self.streams} streams of {self.answer} tokens, in all"
        return f"decode of {self.answer} tokens after {self.prompt:,}"

    def within(self, context: int) -> "Workload":
        answer = min(self.answer, context // 2)
        return Workload(min(self.prompt, context - answer), answer, self.streams)


DECODE = Workload(16, 128)
DEEP_DECODE = Workload(1024, 128)
PREFILL = Workload(512)
STREAMS = Workload(16, 128, streams=8)
FIRST_TOKEN = Workload(32)

_CODE = """def settle(accounts, transfers):
    balances = {name: 0 for name in accounts}
    for source, target, amount in transfers:
        if amount <= 0:
            raise ValueError("an amount must be positive")
        balances[source] -= amount
        balances[target] += amount
    return {name: total for name, total in balances.items() if total}"""
TEXTS = {
    "prose": "Tell a story about a lighthouse keeper who is afraid of the dark.",
    "editing code": f"Rename `balances` to `ledger`, and show the whole function.\n\n{_CODE}",
}


class Stopwatch:
    """Prompts are random, so no cache can help."""

    def __init__(self, pipe: Pipeline, spec: PipelineSpec) -> None:
        self._pipe = pipe
        self._ids = np.setdiff1d(np.arange(spec.vocab_size), list(spec.placeholders.values()))
        self._random = np.random.default_rng()

    def tokens_per_second(self, work: Workload) -> float:
        if work.streams > 1:
            return asyncio.run(self._together(work))
        result = self._pipe.generate(**self._request(work))
        return result.decode_tok_s if work.answer > 1 else work.prompt / result.first_token_s

    async def _together(self, work: Workload) -> float:
        """The prompts' time counts too."""
        requests, start = [self._request(work) for _ in range(work.streams)], time.perf_counter()
        await asyncio.gather(*(self._pipe.agenerate(**request) for request in requests))
        return work.streams * work.answer / (time.perf_counter() - start)

    def _request(self, work: Workload) -> RequestOptions:
        ids = self._random.choice(self._ids, work.prompt).tolist()
        return {"input_ids": ids, "max_tokens": work.answer, "ignore_eos": True, "temperature": 0}
