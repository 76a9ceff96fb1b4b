"""The decoder seam on a plan. It works on any target."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from greenroom.kernels import plan as ops
from greenroom.kernels.arrays import Array
from greenroom.kernels.capture import CapturedStep
from greenroom.kernels.executor import Capacity, Target
from greenroom.pipeline.backends.native.compile.lowering import (
    AXES,
    DRAWN,
    LOGITS,
    POSITIONS,
    TOKENS,
    DecoderPlan,
)
from greenroom.pipeline.backends.native.run.slots import Slots
from greenroom.pipeline.backends.seams import (
    Chunk,
    Engine,
    Limits,
    Logits,
    Picker,
    PipelineDecoderComponent,
)
from greenroom.pipeline.backends.sizing import count_pages, count_slots, widest_window
from greenroom.pipeline.errors import InputError


class NativeDecoder(PipelineDecoderComponent):
    def __init__(
        self, lowered: DecoderPlan, target: Target, limits: Limits, *, capture: bool
    ) -> None:
        plan = self._plan = lowered.plan
        self._lowered = lowered
        attention = [op for op in plan.ops if isinstance(op, ops.Attend) and not op.cache.length]
        self.engine = Engine("native", target.device, target.description)
        self.use_kv = True  # even with no attention to feed, no token needs to be seen twice
        self.resumes_from_pages = not plan.recurrent
        self.sliding_window = widest_window([op.window for op in attention])
        self.sink_tokens = max((op.sinks for op in attention), default=0)
        self.embeds_tokens = lowered.embeds_tokens

        context = min([limits.context, *_position_tables(plan)])
        capacity = Capacity(max(limits.chunk, limits.batch), limits.batch, 0, context)
        fixed = target.footprint(plan, replace(capacity, slots=0))
        each = target.footprint(plan, replace(capacity, slots=1)) - fixed
        slots = count_slots(limits, each, fixed)
        self.limits = replace(limits, context=context, batch=slots)
        self.page_count = count_pages(self.limits, target.page_bytes(plan), fixed + slots * each)
        capacity = replace(capacity, head_rows=slots, pages=self.page_count, slots=slots)
        self.executor = target.load(plan, capacity)
        self._slots = Slots(slots) if each else None

        step = plan.embed + plan.body + plan.head
        self._from_tokens = CapturedStep(self.executor, step, capture=capture)
        self._from_extras = CapturedStep(self.executor, plan.body + plan.head, capture=capture)
        self.routed = [name for name in plan.inputs if name not in (TOKENS, POSITIONS, AXES)]
        self._fields = {name: self.executor.records[name] for name in _RECORD_FIELDS}
        self._row_numbers = np.arange(capacity.rows, dtype=np.int32)
        self._lengths: dict[int, int] = {}
        # A decode step leaves its results on the device; prefill gathers them on the host.
        self._decoded_rows = 0
        self._prefilled: list[tuple[Array, int]] = []

    @property
    def why_eager(self) -> str | None:  # type: ignore[override]
        return self._from_tokens.why_eager or self._from_extras.why_eager

    def stop_capturing(self, reason: str) -> None:
        self._from_tokens.fall_back(reason)

    def step(self, chunks: Sequence[Chunk], *, eagerly: bool = False) -> bool:
        self._decoded_rows, self._prefilled, captured = 0, [], False
        for chunk in chunks:
            self._begin(chunk)
        if self._is_decode_step(chunks):
            self._fill_decode(chunks)
            self._unsettle(chunks)
            run = self._from_extras if self._has_extras(chunks[0]) else self._from_tokens
            captured = run(len(chunks), eagerly=eagerly or self.why_eager is not None)
            self._decoded_rows = len(chunks)
        else:
            for chunk in chunks:
                self._prefill(chunk)
        self._lengths.update((c.sequence, c.past_len + len(c.input_tokens)) for c in chunks)
        return captured

    def next_token_logits(self) -> Array:
        if self._decoded_rows:
            return self._read(LOGITS, 0, self._decoded_rows).copy()
        empty = np.empty((0, self._plan.outputs[LOGITS].width), np.float32)
        return np.concatenate([empty, *(logits for logits, _ in self._prefilled)])

    def sample(self, settings: Sequence[Picker | None]) -> list[int]:
        if not self._decoded_rows:
            results = zip(settings, self._prefilled, strict=True)
            return [pick(logits[-1]) if pick else drawn for pick, (logits, drawn) in results]
        drawn = self._read(DRAWN, 0, self._decoded_rows)
        return [
            pick(self._read(LOGITS, row, 1)[0]) if pick else int(drawn[row, 0])
            for row, pick in enumerate(settings)
        ]

    def retained_kv_len(self, sequence: int) -> int:
        return self._lengths.get(sequence, 0)

    def rewind(self, sequence: int, length: int) -> None:
        held = self._lengths.pop(sequence, 0)
        if kept := min(length, held) if self.resumes_from_pages or length >= held else 0:
            self._lengths[sequence] = kept
        elif self._slots:
            self._slots.release(sequence)

    def _begin(self, chunk: Chunk) -> None:
        """Give a sequence that starts, or resumes from pages, its slot and its cross KV."""
        if not self.resumes_from_pages and chunk.past_len not in (
            0,
            self._lengths.get(chunk.sequence),
        ):
            raise ValueError("this model's state cannot be rebuilt from pages")
        if self._slots and not (chunk.past_len and chunk.sequence in self._slots):
            frames = self._frames(chunk)
            self._prime(self._slots.take(chunk.sequence), frames)

    def _unsettle(self, chunks: Sequence[Chunk]) -> None:
        """Should the kernels fail, nobody may go on from the state that they leave."""
        for chunk in () if self.resumes_from_pages else chunks:
            self._lengths.pop(chunk.sequence, None)

    def _frames(self, chunk: Chunk) -> dict[ops.Rows, Array]:
        """The request's cross inputs, with the frames on the first axis."""
        frames = {}
        for port, shape in self._lowered.frame_shapes.items():
            if (array := chunk.extras[port]).shape != shape:
                raise InputError(f"{port} is {list(array.shape)}, not {list(shape)}")
            frames[self._plan.frames[port]] = np.moveaxis(array, -2, 0)
        return frames

    def _prime(self, slot: int, frames: dict[ops.Rows, Array]) -> None:
        total, most = max(map(len, frames.values()), default=0), self.executor.capacity.rows
        for first in range(0, total, most):
            count = min(most, total - first)
            self._fields["position"][:count] = first + self._row_numbers[:count]
            self._fields["owner"][:count], self._fields["slot"][:count] = 0, slot
            for rows, array in frames.items():
                self.executor.write(rows, array[first : first + count].reshape(count, -1))
            self.executor.upload(count)
            self.executor.run(self._plan.prime, count)

    def _has_extras(self, chunk: Chunk) -> bool:
        return not self.embeds_tokens or self.routed[0] in chunk.extras

    def _is_decode_step(self, chunks: Sequence[Chunk]) -> bool:
        return (
            len(chunks) <= self.limits.batch
            and all(len(c.input_tokens) == 1 and c.logits is not Logits.NONE for c in chunks)
            and len({self._has_extras(chunk) for chunk in chunks}) == 1
        )

    def _fill_decode(self, chunks: Sequence[Chunk]) -> None:
        """Field by field: row by row, a full batch would take as long as its step on a GPU."""
        fields, inputs, rows = self._fields, self.executor.inputs, slice(len(chunks))
        fields["position"][rows] = inputs[POSITIONS][rows, 0] = [c.past_len for c in chunks]
        fields["owner"][rows] = self._row_numbers[rows]
        fields["temperature"][rows] = [chunk.draw.temperature for chunk in chunks]
        fields["key"][rows] = [chunk.draw.key for chunk in chunks]
        inputs[TOKENS][rows, 0] = [chunk.input_tokens[0] for chunk in chunks]
        for row, chunk in enumerate(chunks):
            self._fill_pages_and_extras(row, chunk)

    def _fill_prefill(self, chunk: Chunk) -> None:
        fields, inputs, rows = self._fields, self.executor.inputs, slice(len(chunk.input_tokens))
        self._fill_pages_and_extras(0, chunk)
        positions = chunk.past_len + self._row_numbers[rows]
        fields["position"][rows] = inputs[POSITIONS][rows, 0] = positions
        fields["owner"][rows] = 0
        fields["temperature"][rows] = chunk.draw.temperature
        fields["key"][rows] = chunk.draw.key
        inputs[TOKENS][rows, 0] = chunk.input_tokens

    def _fill_pages_and_extras(self, first: int, chunk: Chunk) -> None:
        count = len(chunk.input_tokens)
        end = chunk.past_len + count
        # The kernels trust the records, so this is the last place to stop a wild access.
        pages = chunk.pages[: -(-end // ops.PAGE_TOKENS)]
        oldest = max(0, chunk.past_len - self.sliding_window + 1) if self.sliding_window else 0
        sinks = pages[: -(-self.sink_tokens // ops.PAGE_TOKENS)]
        if end > min(self.limits.context, len(pages) * ops.PAGE_TOKENS):
            raise ValueError(f"position {end - 1} is past the context or the chunk's pages")
        if min([*sinks, *pages[oldest // ops.PAGE_TOKENS :]]) < 0 or max(pages) >= self.page_count:
            raise ValueError("a chunk's pages are not in the pool")

        self._fields["pages"][first, : len(pages)] = pages
        for name in self.routed if self._has_extras(chunk) else ():
            rows = chunk.extras[name].reshape(count, -1)
            self.executor.inputs[name][first : first + count] = rows
        if self._slots:
            self._fields["slot"][first : first + count] = self._slots[chunk.sequence]
        if port := self._lowered.axes_port:
            axes = chunk.extras.get(port, np.arange(chunk.past_len, end))
            self.executor.inputs[AXES][first : first + count] = axes.reshape(-1, count).T

    def _prefill(self, chunk: Chunk) -> None:
        executor, plan, count = self.executor, self._plan, len(chunk.input_tokens)
        self._fill_prefill(chunk)
        self._unsettle([chunk])
        executor.upload(count)
        executor.run(plan.body if self._has_extras(chunk) else plan.embed + plan.body, count)
        if chunk.logits is Logits.NONE:
            return
        logits = []
        for first in range(
            0 if chunk.logits is Logits.ALL else count - 1, count, self.limits.batch
        ):
            rows = min(self.limits.batch, count - first)
            for live in plan.head_inputs if first else ():
                executor.move_to_front(live, first, rows)
            executor.run(plan.head, rows)
            logits.append(self._read(LOGITS, 0, rows).copy())
        self._prefilled.append((np.concatenate(logits), int(self._read(DRAWN, rows - 1, 1)[0, 0])))

    def _read(self, output: str, first: int, count: int) -> Array:
        return self.executor.read(self._plan.outputs[output], first, count)


def _position_tables(plan: ops.Plan) -> Iterator[int]:
    """The length of each table that is read by position."""
    positions = {rows.buffer for name, rows in plan.inputs.items() if name in (POSITIONS, AXES)}
    for op in plan.ops:
        if isinstance(op, ops.AppendKV) and op.rotary:
            yield op.rotary.positions
        elif isinstance(op, ops.Gather) and op.index.buffer in positions:
            yield op.shape[0]


_RECORD_FIELDS = ("position", "owner", "slot", "pages", "temperature", "key")
