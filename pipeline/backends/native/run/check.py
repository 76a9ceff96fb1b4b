"""The check at load: the kernels against the NumPy reference, and replays against eager steps.

It runs a decode step of every bucket, so it leaves those graphs captured for the first request.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from greenroom.kernels.arrays import Array
from greenroom.kernels.cuda.target import CudaExecutor
from greenroom.kernels.cuda.tiling import bucket_of
from greenroom.kernels.draw import Draw, Penalties, Want, draw_key, mask_of
from greenroom.kernels.plan import PAGE_TOKENS, RECURRENT, Sample, pages_for
from greenroom.kernels.reference.shadow import MismatchError, Shadow
from greenroom.pipeline.backends.native.compile.decoder import DecoderPlan
from greenroom.pipeline.backends.native.compile.trunk import Trunk
from greenroom.pipeline.backends.native.run.decoder import NativeDecoder
from greenroom.pipeline.backends.native.run.trunk import TrunkSession, capacity_for
from greenroom.pipeline.backends.seams import Chunk, DeclinedError
from greenroom.pipeline.backends.track import Track, longest_track

_PROMPTS = (PAGE_TOKENS + 2, 9, 2)  # their lengths


def check(decoder: NativeDecoder, lowered: DecoderPlan) -> None:
    """Raises DeclinedError if the kernels are wrong; stops capturing if only the replays are."""
    trial, executor = _Trial(decoder, lowered), decoder.executor
    assert isinstance(executor, CudaExecutor)
    lengths = [min(length, trial.length - 1) for length in _PROMPTS[: len(trial.tracks)]]
    with executor.observed_by(Shadow(executor, trial.capacity)):
        share = max(1, decoder.limits.chunk // len(lengths))
        for start in range(0, max(lengths), share):
            ends = {n: min(length, start + share) for n, length in enumerate(lengths)}
            chunks = [trial.chunk(n, start, end) for n, end in ends.items() if end > start]
            trial.compare("prefill", chunks)

        # Rows past the first few repeat a sequence, and write the same numbers to the same place.
        steps = [trial.chunk(number, length, length + 1) for number, length in enumerate(lengths)]
        fewest_rows = {bucket_of(rows): rows for rows in range(decoder.limits.batch, 0, -1)}
        for turn, rows in enumerate(sorted(fewest_rows.values())):
            chunks = [steps[(turn + row) % len(steps)] for row in range(rows)]
            trial.compare(f"a step of {rows}", chunks)
    for track in trial.tracks:
        decoder.release(track.lane)


def check_trunk(session: TrunkSession, trunk: Trunk) -> None:
    """Two items of more than a page, whose ranges reach a few frames to either side."""
    random, shape, executor = np.random.default_rng(0), (2, PAGE_TOKENS + 4), session.executor
    assert isinstance(executor, CudaExecutor)
    feeds: dict[str, Array] = {
        name: random.uniform(-1, 1, (*shape, *x.dims)) for name, x in trunk.entries
    }
    frames = np.arange(shape[1])[:, None]
    for first, last in filter(None, trunk.ranges):
        feeds |= {first: frames - 5, last: frames + 3}
    try:
        with executor.observed_by(Shadow(executor, capacity_for(math.prod(shape), lanes=2))):
            results = session.run(feeds)
    except MismatchError as error:
        raise DeclinedError(f"at load, {error}") from error
    if any(np.isnan(result).any() for result in results.values()):  # from a layer not followed
        raise DeclinedError("at load, its layers gave results that are not numbers")


class _Trial:
    """Random inputs for a few sequences, each of which chooses its tokens in another way."""

    def __init__(self, decoder: NativeDecoder, lowered: DecoderPlan) -> None:
        plan, random = lowered.plan, np.random.default_rng(0)
        self._decoder = decoder
        self.length = min(max(_PROMPTS) + 1, longest_track(decoder))
        each = {
            g: 2 if g == RECURRENT else pages_for(g.length or self.length) for g in decoder.blocks
        }
        room = (decoder.blocks[group] // blocks for group, blocks in each.items())
        count = min(len(_PROMPTS), decoder.limits.batch, *room)
        self.tracks = [Track(decoder, lane, self.length) for lane in range(count)]
        blocks = {group: count * blocks for group, blocks in each.items()}
        self.capacity = replace(decoder.executor.capacity, context=self.length, blocks=blocks)

        banned = [token for op in plan.ops if isinstance(op, Sample) for token in op.banned]
        allowed = np.delete(np.arange(plan.vocabulary), banned)
        self._tokens = random.choice(allowed, (count, self.length)).tolist()
        self._extras = {
            name: random.uniform(-1, 1, (count, 1, self.length, plan.inputs[name].width))
            for name in ([] if decoder.embeds_tokens else decoder.routed)
        }
        self._frames = {
            name: random.uniform(-1, 1, (count, *shape)).astype(np.float32)
            for name, shape in lowered.frame_shapes.items()
        }
        bias = random.uniform(-1, 1, plan.vocabulary).astype(np.float32)
        self._wants = [
            Want(),
            Want(Draw(1, top_k=20, top_p=0.9), Penalties(1.3, 0.5, 0.2, 4), bias, alternatives=3),
            Want(Draw(1, min_p=0.1), allowed=mask_of(bias >= np.median(bias))),
        ]

    def chunk(self, lane: int, start: int, end: int) -> Chunk:
        extras = {name: rows[lane, :, start:end] for name, rows in self._extras.items()}
        extras |= {name: frames[lane] for name, frames in self._frames.items()}
        want = self._wants[lane]
        want = want._replace(draw=want.draw._replace(key=draw_key(lane, end)))
        return self.tracks[lane].chunk(self._tokens[lane], start, end, extras, [want])

    def compare(self, what: str, chunks: Sequence[Chunk]) -> None:
        """The replay comes first, so that it cannot pass on what the eager step has left."""
        decoder = self._decoder
        try:
            replayed = self._results(chunks, eagerly=False) if not decoder.why_eager else None
            eager = self._results(chunks, eagerly=True)
        except MismatchError as error:
            raise DeclinedError(f"at load, in {what}, {error}") from error
        if np.isnan(decoder.logits()).any():  # from a layer that is not followed
            raise DeclinedError(f"at load, {what} gave logits that are not numbers")
        if replayed and replayed != eager:
            decoder.stop_capturing(f"at load, a replay of {what} differed from an eager one")

    def _results(self, chunks: Sequence[Chunk], *, eagerly: bool) -> tuple[bytes, bytes]:
        picks = self._decoder.step(chunks, eagerly=eagerly).picks()
        return picks.tobytes(), self._decoder.logits().tobytes()
