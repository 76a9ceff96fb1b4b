"""The decoder seam on a plan. It works on any target."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from greenroom.kernels import plan as ops
from greenroom.kernels.capture import CapturedStep
from greenroom.kernels.executor import Capacity, Target, footprint
from greenroom.kernels.plan import Array
from greenroom.pipeline.backends.native.lowering import (
    DRAWN,
    LOGITS,
    POSITIONS,
    TOKENS,
    DecoderPlan,
)
from greenroom.pipeline.backends.seams import (
    Chunk,
    Engine,
    Limits,
    Logits,
    Picker,
    PipelineDecoderComponent,
)
from greenroom.pipeline.backends.sizing import count_pages, widest_window


class NativeDecoder(PipelineDecoderComponent):
    def __init__(
        self, lowered: DecoderPlan, target: Target, limits: Limits, *, capture: bool
    ) -> None:
        plan = self._plan = lowered.plan
        attention = [op for op in plan.ops if isinstance(op, ops.Attend)]
        tables = [
            op.rotary.positions for op in plan.ops if isinstance(op, ops.AppendKV) and op.rotary
        ]
        self.engine = Engine("native", target.device, target.description)
        self.limits = replace(limits, context=min([limits.context, *tables]))
        self.use_kv = True  # even with no attention to feed, no token needs to be seen twice
        self.sliding_window = widest_window([op.window for op in attention])
        self.sink_tokens = max((op.sinks for op in attention), default=0)
        self.embeds_tokens = lowered.embeds_tokens

        capacity = Capacity(max(limits.chunk, limits.batch), limits.batch, 0, self.limits.context)
        costs = target.page_bytes(plan), footprint(plan, capacity)
        self.page_count = count_pages(self.limits, *costs)
        self.executor = target.load(plan, replace(capacity, pages=self.page_count))
        self._from_tokens = CapturedStep(self.executor, plan.ops, capture=capture)
        self._from_extras = CapturedStep(self.executor, plan.body + plan.head, capture=capture)
        self.routed = [name for name in plan.inputs if name not in (TOKENS, POSITIONS)]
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
        if self._is_decode_step(chunks):
            self._fill_decode(chunks)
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
        if kept := min(length, self._lengths.pop(sequence, 0)):
            self._lengths[sequence] = kept

    def _has_extras(self, chunk: Chunk) -> bool:
        return bool(chunk.extras) or not self.embeds_tokens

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

    def _prefill(self, chunk: Chunk) -> None:
        executor, plan, count = self.executor, self._plan, len(chunk.input_tokens)
        self._fill_prefill(chunk)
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


_RECORD_FIELDS = ("position", "owner", "pages", "temperature", "key")
