"""The check at load: the kernels against the NumPy reference, and replays against eager steps.

It runs every bucket, so it also leaves every graph captured before the first request.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from greenroom.kernels.cuda.target import CudaExecutor
from greenroom.kernels.draw import Draw, draw_key
from greenroom.kernels.plan import PAGE_TOKENS, Sample
from greenroom.kernels.shadow import MismatchError, Shadow
from greenroom.pipeline.backends.native.compile.lowering import LOGITS, DecoderPlan
from greenroom.pipeline.backends.native.run.decoder import NativeDecoder
from greenroom.pipeline.backends.seams import Chunk, DeclinedError

_PROMPTS = (PAGE_TOKENS + 2, 9, 2)  # their lengths


def check(decoder: NativeDecoder, lowered: DecoderPlan) -> None:
    """Raises DeclinedError if the kernels are wrong; stops capturing if only the replays are."""
    trial = _Trial(decoder, lowered)
    lengths = [min(length, trial.length - 1) for length in _PROMPTS[: trial.sequences]]
    for number, length in enumerate(lengths):
        for start in range(0, length, decoder.limits.chunk):
            end = min(length, start + decoder.limits.chunk)
            trial.step("prefill", [trial.chunk(number, start, end)])

    steps = [trial.chunk(number, length, length + 1) for number, length in enumerate(lengths)]
    if not decoder.resumes_from_pages:  # with state, only a first step can be run twice
        trial.step("a decode step", steps)
        steps = [trial.chunk(number, 0, 1) for number in range(trial.sequences)]

    # Rows past the first few repeat a sequence, and write the same KV to the same place.
    fewest_rows = {decoder.executor.bucket(n): n for n in range(decoder.limits.batch, 0, -1)}
    for turn, rows in enumerate(sorted(fewest_rows.values())):
        chunks = [steps[(turn + row) % len(steps)] for row in range(rows)]
        if not decoder.resumes_from_pages:  # each needs a slot of its own
            chunks = [replace(chunk, sequence=row) for row, chunk in enumerate(chunks)]
        replayed = _results(decoder, rows) if decoder.step(chunks) else None
        trial.step(f"a step of {rows}", chunks)
        if replayed and replayed != _results(decoder, rows):
            decoder.stop_capturing(f"at load, a replayed step of {rows} differed from an eager one")
    for number in range(decoder.limits.batch):
        decoder.reset(number)


def _results(decoder: NativeDecoder, rows: int) -> tuple[bytes, list[int]]:
    return decoder.next_token_logits().tobytes(), decoder.sample([None] * rows)


class _Trial:
    """Random inputs, and eager steps that the reference follows."""

    def __init__(self, decoder: NativeDecoder, lowered: DecoderPlan) -> None:
        plan, random = lowered.plan, np.random.default_rng(0)
        self.length = min(
            max(_PROMPTS) + 1, decoder.limits.context, decoder.page_count * PAGE_TOKENS
        )
        self._pages_each = -(-self.length // PAGE_TOKENS)
        self.sequences = min(
            len(_PROMPTS), decoder.page_count // self._pages_each, decoder.limits.batch
        )
        assert isinstance(decoder.executor, CudaExecutor)
        self._decoder, self._executor = decoder, decoder.executor
        self._shadow = Shadow(decoder.executor, pages=self.sequences * self._pages_each)

        banned = [token for op in plan.ops if isinstance(op, Sample) for token in op.banned]
        allowed = np.delete(np.arange(plan.outputs[LOGITS].width), banned)
        self._tokens = random.choice(allowed, (self.sequences, self.length)).tolist()
        self._extras = {
            name: random.uniform(-1, 1, (self.sequences, 1, self.length, plan.inputs[name].width))
            for name in ([] if decoder.embeds_tokens else decoder.routed)
        }
        self._frames = {
            name: random.uniform(-1, 1, (self.sequences, *shape)).astype(np.float32)
            for name, shape in lowered.frame_shapes.items()
        }

    def chunk(self, sequence: int, start: int, end: int) -> Chunk:
        pages = range(sequence * self._pages_each, (sequence + 1) * self._pages_each)
        extras = {name: rows[sequence, :, start:end] for name, rows in self._extras.items()}
        extras |= {name: frames[sequence] for name, frames in self._frames.items()}
        draw = Draw(temperature=sequence % 2, key=draw_key(sequence, end))
        return Chunk(sequence, self._tokens[sequence][start:end], start, pages, extras, draw=draw)

    def step(self, what: str, chunks: Sequence[Chunk]) -> None:
        try:
            with self._executor.observed_by(self._shadow.follow):
                self._decoder.step(chunks, eagerly=True)
        except MismatchError as error:
            raise DeclinedError(f"at load, in {what}, {error}") from error
        if np.isnan(self._decoder.next_token_logits()).any():  # from a layer that is not followed
            raise DeclinedError(f"at load, {what} gave logits that are not numbers")
