"""The check at load: a target against the NumPy reference, and its replays against eager steps.

It runs every bucket, so it also leaves every graph captured before the first request.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from greenroom.kernels.draw import Draw, draw, draw_key
from greenroom.kernels.plan import PAGE_TOKENS, Array, Sample
from greenroom.kernels.reference import ReferenceTarget
from greenroom.pipeline.backends.native.decoder import NativeDecoder
from greenroom.pipeline.backends.native.lowering import LOGITS, DecoderPlan
from greenroom.pipeline.backends.seams import Chunk, DeclinedError, Limits, Logits

_LENGTH = PAGE_TOKENS + 3
_SEQUENCES = 3
_TOLERANCE = 0.03  # of a row of logits, by Euclidean length


def check(decoder: NativeDecoder, lowered: DecoderPlan) -> None:
    """Raises DeclinedError if the kernels are wrong; stops capturing if only the replays are."""
    trial = _Trial(decoder, lowered)
    # The sequences are one text, cut at different places, so the reference runs only once.
    lengths = [max(0, trial.length - 1 - 2 * number) for number in range(trial.sequences)]
    for number, length in enumerate(lengths):
        for start in range(0, length, decoder.limits.chunk):
            chunk = trial.chunk(number, start, min(length, start + decoder.limits.chunk))
            decoder.step([chunk], eagerly=True)
            trial.compare("prefill", [chunk])

    steps = [trial.chunk(number, length, length + 1) for number, length in enumerate(lengths)]
    if not decoder.resumes_from_pages:  # state lets this step run only once
        decoder.step(steps)
        trial.compare("a decode step", steps)
        steps = [trial.chunk(number, 0, 1) for number in range(trial.sequences)]

    # Rows past the first few repeat a sequence, and write the same KV to the same place.
    fewest_rows = {decoder.executor.bucket(n): n for n in range(decoder.limits.batch, 0, -1)}
    for turn, rows in enumerate(sorted(fewest_rows.values())):
        chunks = [steps[(turn + row) % len(steps)] for row in range(rows)]
        if not decoder.resumes_from_pages:
            chunks = [replace(chunk, sequence=row) for row, chunk in enumerate(chunks)]
        replayed = _results(decoder, rows) if decoder.step(chunks) else None
        decoder.step(chunks, eagerly=True)
        trial.compare(f"a step of {rows}", chunks)
        if replayed and replayed != _results(decoder, rows):
            decoder.stop_capturing(f"at load, a replayed step of {rows} differed from an eager one")
    for number in range(decoder.limits.batch):
        decoder.reset(number)


def _results(decoder: NativeDecoder, rows: int) -> tuple[bytes, list[int]]:
    return decoder.next_token_logits().tobytes(), decoder.sample([None] * rows)


class _Trial:
    """Random inputs, and the reference's logits at each of their positions."""

    def __init__(self, decoder: NativeDecoder, lowered: DecoderPlan) -> None:
        plan, random = lowered.plan, np.random.default_rng(0)
        self.length = min(_LENGTH, decoder.limits.context, decoder.page_count * PAGE_TOKENS)
        self._pages_each = -(-self.length // PAGE_TOKENS)
        self.sequences = min(
            _SEQUENCES, decoder.page_count // self._pages_each, decoder.limits.batch
        )
        self._decoder = decoder
        self._banned = [t for op in plan.ops if isinstance(op, Sample) for t in op.banned]
        allowed = np.delete(np.arange(plan.outputs[LOGITS].width), self._banned)
        self._tokens = random.choice(allowed, self.length).tolist()
        self._extras = {
            name: random.uniform(-1, 1, (1, self.length, plan.inputs[name].width))
            for name in ([] if decoder.embeds_tokens else decoder.routed)
        }
        self._frames = {
            name: random.uniform(-1, 1, shape).astype(np.float32)
            for name, shape in lowered.frame_shapes.items()
        }

        limits = Limits(self.length, self.length, self._pages_each, batch=self.length)
        reference = NativeDecoder(lowered, ReferenceTarget(), limits, capture=False)
        reference.step([self.chunk(0, 0, self.length, Logits.ALL)])
        self._expected = reference.next_token_logits()

    def chunk(self, sequence: int, start: int, end: int, logits: Logits = Logits.LAST) -> Chunk:
        pages = range(sequence * self._pages_each, (sequence + 1) * self._pages_each)
        extras = {name: rows[:, start:end] for name, rows in self._extras.items()} | self._frames
        settings = Draw(temperature=sequence % 2, key=draw_key(sequence, end))
        return Chunk(sequence, self._tokens[start:end], start, pages, extras, logits, settings)

    def compare(self, what: str, chunks: Sequence[Chunk]) -> None:
        """The decoder has just stepped through `chunks`."""
        results = self._decoder.next_token_logits(), self._decoder.sample([None] * len(chunks))
        for chunk, logits, drawn in zip(chunks, *results, strict=True):
            error = _distance(logits, self._expected[chunk.past_len + len(chunk.input_tokens) - 1])
            if not error <= _TOLERANCE:
                raise DeclinedError(f"at load, {what} was off the reference by {error:.1%}")
            logits[self._banned] = -np.inf
            if drawn != draw(logits, chunk.draw):
                raise DeclinedError(f"at load, {what} drew another token than the reference")


def _distance(actual: Array, expected: Array) -> float:
    finite = np.isfinite(expected)
    difference = np.linalg.norm(actual[finite] - expected[finite])
    return float(difference / (np.linalg.norm(expected[finite]) or 1))
