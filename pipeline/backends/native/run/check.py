"""The check at load: the kernels against the NumPy reference, and replays against eager steps.

It runs every kernel that a request could launch, so none is first compiled inside one. It also runs
a decode step of every bucket, and leaves those graphs captured.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from greenroom.kernels.arrays import Array
from greenroom.kernels.cuda.target import CudaExecutor
from greenroom.kernels.cuda.tiling import MOST_CAPTURED_ROWS, bucket_of
from greenroom.kernels.draw import Draw, Penalties, Want, draw_key, mask_of
from greenroom.kernels.executor import Executor
from greenroom.kernels.plan import PAGE_TOKENS, RECURRENT, Sample, pages_for
from greenroom.kernels.reference.shadow import MismatchError, Shadow
from greenroom.kernels.rounding import ceil_div
from greenroom.kernels.step import Extent
from greenroom.kernels.storage import Capacity
from greenroom.pipeline.backends.native.compile.decoder import GIVEN_HIDDEN, DecoderPlan
from greenroom.pipeline.backends.native.compile.trunk import Trunk
from greenroom.pipeline.backends.native.run.decoder import NativeDecoder
from greenroom.pipeline.backends.native.run.session import NativeSession
from greenroom.pipeline.backends.native.run.trunk import TrunkSession
from greenroom.pipeline.backends.seams import Chunk, DeclinedError
from greenroom.pipeline.backends.track import Track, longest_track

_PROMPTS = (2 * PAGE_TOKENS + 2, 9, 2)  # their lengths; attention splits the first one's keys
_FEWEST_TOKENS = 2  # for a stage that has no head, and so knows no vocabulary


def check(decoder: NativeDecoder, lowered: DecoderPlan) -> None:
    """Raises an error if the kernels are wrong; stops capturing if only the replays are."""
    trial = _Trial(decoder, lowered)
    lengths = [min(length, trial.length - 1) for length in _PROMPTS[: len(trial.tracks)]]
    with _shadowed(decoder.executor, trial.capacity) as untried:
        share = max(1, decoder.limits.chunk // len(lengths))
        for start in range(0, max(lengths), share):
            ends = {n: min(length, start + share) for n, length in enumerate(lengths)}
            chunks = [trial.chunk(n, start, end) for n, end in ends.items() if end > start]
            trial.compare("prefill", chunks)

        # Rows past the first few repeat a sequence, and write the same numbers to the same place.
        steps = [trial.chunk(number, length, length + 1) for number, length in enumerate(lengths)]
        for turn, rows in enumerate(_fewest_of_each_bucket(decoder.limits.batch)):
            chunks = [steps[(turn + row) % len(steps)] for row in range(rows)]
            trial.compare(f"a step of {rows}", chunks)
        if len(steps) > 1:
            trial.compare("a prompt beside an answer", [steps[0], trial.chunk(1, 0, 2)])

        for extent in untried:
            if len(chunks := trial.filling(extent)) <= decoder.limits.batch:
                trial.compare(f"prefill of {extent.rows}", chunks)
    for track in trial.tracks:
        decoder.release(track.lane)


def check_trunk(session: TrunkSession, trunk: Trunk) -> None:
    """On items of more than a page, whose ranges reach a few frames to either side."""
    random = np.random.default_rng(0)

    def run(*shape: int) -> None:
        feeds: dict[str, Array] = {
            name: random.uniform(-1, 1, (*shape, *x.dims)) for name, x in trunk.entries
        }
        frames = np.arange(shape[1])[:, None]
        for first, last in filter(None, trunk.ranges):
            feeds |= {first: frames - 5, last: frames + 3}
        with _declining(f"{math.prod(shape)} frames"):
            results = session.run(feeds)
        if any(np.isnan(result).any() for result in results.values()):  # from a layer not followed
            raise DeclinedError("at load, its layers gave results that are not numbers")

    with _shadowed(session.executor, session.executor.capacity) as untried:
        run(2, PAGE_TOKENS + 4)
        for extent in untried:  # in short items, which cost the reference least
            items = pages_for(extent.rows)
            run(items, min(extent.rows, PAGE_TOKENS))


def check_session(session: NativeSession) -> None:
    with _shadowed(session.executor, session.executor.capacity) as untried:
        for extent in untried:
            with _declining(f"{extent.rows} tokens"):
                session.run(session.blank_feeds(extent.rows))


@contextmanager
def _shadowed(executor: Executor, capacity: Capacity) -> Iterator[Iterator[Extent]]:
    """Gives, as they are asked for, the smallest steps that would launch a kernel not yet seen."""
    assert isinstance(executor, CudaExecutor)
    shadow = Shadow(executor, capacity, executor.kv_formats)
    extents = (
        Extent(rows, 1, min(wanted, capacity.wanted), rows)
        for rows in _fewest_of_each_bucket(capacity.rows)
        for wanted in (1, rows)
    )
    with executor.observed_by(shadow):
        yield (e for e in extents if executor.kernels(shadow.followed, e) - executor.observed)


@contextmanager
def _declining(what: str) -> Iterator[None]:
    try:
        yield
    except MismatchError as error:
        raise DeclinedError(f"at load, in {what}, {error}") from error


def _fewest_of_each_bucket(most: int) -> list[int]:
    return sorted({bucket_of(rows): rows for rows in range(most, 0, -1)}.values())


def _varied_wants(vocabulary: int, random: np.random.Generator) -> list[Want]:
    bias = random.uniform(-1, 1, vocabulary).astype(np.float32)
    return [
        Want(),
        Want(Draw(1, top_k=20, top_p=0.9), Penalties(1.3, 0.5, 0.2, 4), bias, alternatives=3),
        Want(Draw(1, min_p=0.1), allowed=mask_of(bias >= np.median(bias))),
    ]


class _Trial:
    """Random inputs for a few sequences, each of which chooses its tokens in another way."""

    def __init__(self, decoder: NativeDecoder, lowered: DecoderPlan) -> None:
        plan, random = lowered.plan, np.random.default_rng(0)
        self._decoder = decoder
        self._adapters = plan.adapter_count
        in_fullest_step = ceil_div(decoder.limits.rows, decoder.limits.batch)
        self.length = min(max(_PROMPTS[0] + 1, in_fullest_step), longest_track(decoder))
        each = {
            g: 2 if g == RECURRENT else pages_for(g.length or self.length) for g in decoder.blocks
        }
        room = (decoder.blocks[group] // blocks for group, blocks in each.items())
        count = min(len(_PROMPTS), decoder.limits.batch, *room)
        self.tracks = [Track(decoder, lane, self.length) for lane in range(count)]
        blocks = {group: count * blocks for group, blocks in each.items()}
        self.capacity = replace(decoder.executor.capacity, context=self.length, blocks=blocks)

        banned = [token for op in plan.ops if isinstance(op, Sample) for token in op.banned]
        allowed = np.delete(np.arange(plan.vocabulary or _FEWEST_TOKENS), banned)
        self._tokens = random.choice(allowed, (count, self.length)).tolist()
        supplied = {} if decoder.embeds_tokens else {n: n for n in decoder.segmenter.routed}
        supplied |= {lowered.hidden_port: GIVEN_HIDDEN} if lowered.hidden_port else {}
        self._extras = {
            port: random.uniform(-1, 1, (count, 1, self.length, plan.inputs[name].width))
            for port, name in supplied.items()
        }
        self._frames = {
            name: random.uniform(-1, 1, (count, *shape)).astype(np.float32)
            for name, shape in lowered.frame_shapes.items()
        }
        self._wants = _varied_wants(plan.vocabulary, random) if plan.head else []

    def chunk(self, lane: int, start: int, end: int) -> Chunk:
        extras = {name: rows[lane, :, start:end] for name, rows in self._extras.items()}
        extras |= {name: frames[lane] for name, frames in self._frames.items()}
        key = draw_key(lane, end)
        wants = [w._replace(draw=w.draw._replace(key=key)) for w in self._wants[lane : lane + 1]]
        chunk = self.tracks[lane].chunk(self._tokens[lane], start, end, extras, wants)
        return replace(chunk, adapter=(lane + 1) % (self._adapters + 1))

    def filling(self, extent: Extent) -> list[Chunk]:
        """The start of the first sequence, over and over, as far as the extent's rows and wants."""
        chunks = []
        for done in range(0, extent.rows, self.length):
            count = min(self.length, extent.rows - done)
            wants = self._wants[:1] * min(count, extent.wanted - done)
            chunks.append(replace(self.chunk(0, 0, count), wants=wants))
        return chunks

    def compare(self, what: str, chunks: Sequence[Chunk]) -> None:
        """The replay comes first, so that it cannot pass on what the eager step has left."""
        decoder, rows = self._decoder, sum(chunk.end - chunk.start for chunk in chunks)
        is_captured = not decoder.why_eager and rows <= MOST_CAPTURED_ROWS
        with _declining(what):
            replayed = self._results(chunks, eagerly=False) if is_captured else None
            eager = self._results(chunks, eagerly=True)
        if np.isnan(decoder.outputs()).any():  # from a layer that is not followed
            raise DeclinedError(f"at load, {what} gave logits that are not numbers")
        if replayed and replayed != eager:
            decoder.stop_capturing(f"at load, a replay of {what} differed from an eager one")

    def _results(self, chunks: Sequence[Chunk], *, eagerly: bool) -> tuple[bytes, bytes]:
        picks = self._decoder.step(chunks, eagerly=eagerly).picks()
        return picks.tobytes(), self._decoder.outputs().tobytes()
