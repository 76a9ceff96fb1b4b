"""The decoder seam on ONNX Runtime, which serves a step's sequences by turns.

A graph wants each sequence's KV in one piece, so that is what a running sequence has. The page
pool mirrors it, and a sequence that starts from pages (a cache hit, a retry) is rebuilt from them.
On CUDA both stay on the device. A block of recurrent state is the outputs of the call that made it.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import numpy as np
import onnx

from greenroom.kernels.arrays import Array
from greenroom.kernels.cuda.device import Matrix
from greenroom.kernels.draw import PICK_WIDTH
from greenroom.kernels.host_draw import pick_on_host
from greenroom.kernels.plan import PAGE_TOKENS, RECURRENT, CacheGroup
from greenroom.pipeline.backends.ort.cuda import CudaSettings
from greenroom.pipeline.backends.ort.feeds import Feeds
from greenroom.pipeline.backends.ort.half_attention import halve_attention
from greenroom.pipeline.backends.ort.memory import CudaMemory, HostMemory, Kv
from greenroom.pipeline.backends.ort.own_caches import (
    ADDED_POSITIONS,
    feed_positions_to_attention,
    keep_whole_caches,
)
from greenroom.pipeline.backends.ort.session import Binding, OrtSession
from greenroom.pipeline.backends.seams import Chunk, Limits, Outcome, PipelineDecoderComponent
from greenroom.pipeline.backends.sizing import count_blocks
from greenroom.pipeline.errors import ModelError
from greenroom.pipeline.package.graph import Graph
from greenroom.pipeline.package.spec import PipelineSpec

Values = dict[str, Any]  # OrtValues, by input port


@dataclass
class _Running:
    binding: Binding
    kv: dict[str, Kv]  # by input port; empty until read from the pages
    length: int
    cross: Values = field(default_factory=dict)  # what a merged graph gives on its first call


class OrtDecoder(PipelineDecoderComponent):
    why_eager = "ort does not capture"

    def __init__(
        self, spec: PipelineSpec, limits: Limits, *, threads: int, cuda: CudaSettings | None = None
    ) -> None:
        graph, io = Graph(spec.decoder.path), spec.io
        self._spec = spec
        may_round = cuda is not None and not cuda.exact
        is_halved = may_round and halve_attention(graph, {*io.kv, *io.kv.values()})
        feeds_positions = bool(io.window) and feed_positions_to_attention(graph, io.positions)
        self._ports = graph.inputs
        positions = io.positions or (ADDED_POSITIONS if feeds_positions else None)
        self._feeds = Feeds(spec, self._ports, positions)
        self._outputs = graph.outputs
        graph.model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, io.queries))
        edited = keep_whole_caches(graph) or feeds_positions or is_halved or bool(io.queries)
        self._session = OrtSession(graph, threads=threads, edited=edited, cuda=cuda)
        attends_on_cpu = not cuda or any("Attention" in name for name in self._session.left_on_cpu)
        self._memory = HostMemory() if attends_on_cpu else CudaMemory()
        if cuda and attends_on_cpu:
            limits = replace(limits, memory=None)  # that budget was the GPU's

        # GroupQueryAttention appends to a buffer that is bound as both its past and its present.
        attention = graph.nodes("GroupQueryAttention")
        pairs = {p: q for n in attention for p, q in zip(n.input[3:5], n.output[1:3], strict=False)}
        is_all_attention = pairs == io.kv
        self._in_place = is_all_attention and bool(io.kv) and not io.window

        self.engine = self._session.engine
        self.use_kv = bool(io.kv or io.state)
        windows = [io.window] if io.window else graph.windows() if is_all_attention else []
        self._group = CacheGroup.seen_through(windows, io.sinks)
        self.limits, self.blocks = self._count_blocks(limits, graph)
        self._pool = {past: self._new_kv(past, PAGE_TOKENS * self.page_count) for past in io.kv}
        self._states: dict[int, Values] = {}
        self._running: dict[int, _Running] = {}
        self._logits: list[Array] = []
        self._queries: dict[str, list[Array]] = {}  # those of this step's calls, if it wants any

    def step(self, chunks: Sequence[Chunk]) -> Outcome:
        banned, picks, self._logits = list(self._spec.placeholders.values()), [], []
        wants_queries = any(chunk.wants_queries for chunk in chunks)
        self._queries = {name: [] for name in self._spec.io.queries if wants_queries}
        for chunk in chunks:
            first = chunk.end - len(chunk.wants)
            for at, (want, logits) in enumerate(zip(chunk.wants, self._run(chunk), strict=True)):
                history = chunk.tokens[: first + at + 1] if want.is_penalised else ()
                picks.append(pick_on_host(logits, want, history, banned))
                self._logits.append(logits)
        queries = {name: np.concatenate(parts) for name, parts in self._queries.items()}
        rows = np.array(picks).reshape(-1, PICK_WIDTH)
        return Outcome(False, lambda: rows, queries=(lambda: queries) if queries else None)

    def logits(self) -> Array:
        return np.array(self._logits, np.float32).reshape(-1, self._spec.vocab_size)

    def release(self, lane: int) -> None:
        self._running.pop(lane, None)

    def _run(self, chunk: Chunk) -> list[Array]:
        """The rows of logits that it wants."""
        running = self._running.pop(chunk.lane, None)  # a failed run leaves it unusable
        if running is None or running.length != chunk.start:
            running = self._resume(chunk)
        state = self._states[chunk.states[chunk.start]] if chunk.start and chunk.states else {}
        rows: list[Array] = []
        for part in self._parts(chunk):
            logits, state = self._advance(running, part, state)
            self._mirror(running, part)
            if part.end in chunk.states:
                self._states[chunk.states[part.end]] = state
            if part.wants:
                rows.extend(self._to_host(logits[-len(part.wants) :]))
        self._running[chunk.lane] = running
        return rows

    def _resume(self, chunk: Chunk) -> _Running:
        def start_at(length: int) -> _Running:
            return _Running(self._session.new_binding(self._memory.ort_device), {}, length)

        running = start_at(chunk.start)
        if chunk.start and self._spec.io.first_call:  # any token will do to get the cross KV
            first, one = start_at(0), self._feeds.part(chunk, chunk.start, chunk.start + 1)
            self._advance(first, replace(one, start=0, end=1), {})
            running.cross = first.cross
        return running

    def _mirror(self, running: _Running, chunk: Chunk) -> None:
        """Copy the chunk's KV into its pages."""
        first = len(self._visible(chunk.start))
        for token, slot, count in _runs(self._slots(chunk, np.arange(chunk.start, chunk.end))):
            for past, pool in self._pool.items():
                new = running.kv[past].tokens(first + token, count)
                self._memory.copy(pool.tokens(slot, count), new)

    def _slots(self, chunk: Chunk, positions: Array) -> Array:
        """Where the pool has them."""
        if not self._pool:
            return positions[:0]
        pages = np.asarray(chunk.pages[self._group])[positions // PAGE_TOKENS]
        slots: Array = pages * PAGE_TOKENS + positions % PAGE_TOKENS
        return slots

    def _count_blocks(self, limits: Limits, graph: Graph) -> tuple[Limits, dict[CacheGroup, int]]:
        io, is_budgeted = self._spec.io, limits.memory is not None
        kv = map(self._kv_shape, io.kv)
        page_bytes = PAGE_TOKENS * sum(heads * size * dtype.itemsize for heads, size, dtype in kv)
        sizes = {
            # A running sequence holds its KV again, with as much room to grow.
            self._group: page_bytes * (3 if is_budgeted else 1),
            RECURRENT: sum(self._feeds.at_start[port].nbytes for port in io.state),
        }
        weights = sum(path.stat().st_size for path in graph.files()) if is_budgeted else 0
        return count_blocks(limits, {group: size for group, size in sizes.items() if size}, weights)

    def _kv_shape(self, past: str) -> tuple[int, int, np.dtype[Any]]:
        port = self._ports[past]
        _, heads, _, size = port.shape or ()
        return heads or 0, size or self._spec.io.head_size or 0, port.dtype

    def _new_kv(self, past: str, tokens: int) -> Kv:
        heads, size, dtype = self._kv_shape(past)
        return Kv(self._memory.zeros((heads, tokens * size), dtype), size)

    def _adopt_kv(self, past: str, value: Any, total: int) -> Kv:
        heads, size, dtype = self._kv_shape(past)
        tokens = max([*value.shape()[2:3], total])
        if value.shape() != (expected := [1, heads, tokens, size]):
            raise ModelError(f"{self._spec.io.kv[past]} came as {value.shape()}, not {expected}")
        return Kv(self._memory.adopt(value, dtype, (heads, tokens * size)), size)

    def _adopt_logits(self, value: Any) -> Matrix:
        name, width = self._spec.io.logits, self._spec.vocab_size
        if value.shape()[-1:] != [width] or not (rows := math.prod(value.shape()[:-1])):
            raise ModelError(f"{name} came as {value.shape()}, not as rows of {width}")
        return self._memory.adopt(value, self._outputs[name].dtype, (rows, width))

    def _to_host(self, matrix: Matrix) -> Array:
        rows = np.empty(matrix.shape, matrix.dtype)
        self._memory.copy(rows, matrix)
        self._memory.wait()
        return rows.astype(np.float32, copy=False)

    def _visible(self, length: int) -> Array:
        """The positions whose KV the graph is given, for the token that comes after them."""
        positions, io = np.arange(length), self._spec.io
        if io.window:
            return positions[(positions < io.sinks) | (positions > length - io.window)]
        return positions

    def _gather(self, past: str, source: Kv, tokens: Array, room: int = 0) -> Kv:
        """A new KV of those of `source`'s tokens. A negative one, of a freed page, stays zero."""
        kv = self._new_kv(past, max(room, len(tokens)))
        for place, token, count in _runs(tokens):
            self._memory.copy(kv.tokens(place, count), source.tokens(token, count))
        return kv

    def _from_pages(self, chunk: Chunk) -> dict[str, Kv]:
        slots = self._slots(chunk, self._visible(chunk.start))
        return {past: self._gather(past, pool, slots) for past, pool in self._pool.items()}

    def _parts(self, chunk: Chunk) -> list[Chunk]:
        """A call ends wherever state is to be kept.

        Some graphs take one token a call. So must one that knows nothing of a full window.
        """
        io = self._spec.io
        if (io.window and chunk.end > io.window + io.sinks) or self._feeds.takes_one_token:
            cuts = list(range(chunk.start + 1, chunk.end))
        else:
            cuts = sorted(length for length in chunk.states if chunk.start < length < chunk.end)
        spans = pairwise([chunk.start, *cuts, chunk.end])
        return [self._feeds.part(chunk, *span) for span in spans] if cuts else [chunk]

    def _advance(self, running: _Running, chunk: Chunk, state: Values) -> tuple[Matrix, Values]:
        """The logits, and the recurrent state after the chunk."""
        io, binding = self._spec.io, running.binding
        total = len(self._visible(chunk.start)) + chunk.end - chunk.start
        self._bind_kv(running, chunk, total)

        for port, array in self._feeds.for_chunk(chunk, total).items():
            binding.input(port, array)
        for port, value in (running.cross | state).items():
            binding.carry(port, value)

        fetched = io.outputs - set(io.kv.values()) if self._in_place else io.outputs
        self._memory.wait()
        outputs = self._session.run_bound(binding, [*fetched, *io.queries])
        for name, parts in self._queries.items():
            value, dtype = outputs[name], self._session.dtypes[name]
            parts.append(self._to_host(self._memory.adopt(value, dtype, tuple(value.shape()[1:]))))
        if not chunk.start:
            running.cross = {port: outputs[name] for port, name in io.first_call.items()}
        if not self._in_place:
            running.kv = {p: self._adopt_kv(p, outputs[name], total) for p, name in io.kv.items()}
        running.length = chunk.end
        state = {port: outputs[name] for port, name in io.state.items()}
        return self._adopt_logits(outputs[io.logits]), state

    def _bind_kv(self, running: _Running, chunk: Chunk, total: int) -> None:
        io = self._spec.io
        running.kv = running.kv or self._from_pages(chunk)
        for past, kv in running.kv.items():
            if not self._in_place:
                if (extra := len(kv) - (total - (chunk.end - chunk.start))) > 0:
                    kept = np.delete(np.arange(len(kv)), slice(io.sinks, io.sinks + extra))
                    kv = self._gather(past, kv, kept)
                running.binding.past(past, kv)
            elif len(kv) < total:
                room = min(2 * total, self.limits.context)
                kv = running.kv[past] = self._gather(past, kv, np.arange(running.length), room)
                running.binding.past(past, kv)
                running.binding.present(io.kv[past], kv)


def _runs(numbers: Array) -> Iterator[tuple[int, int, int]]:
    """Each run of consecutive numbers from 0 up: its index, its first number and its length."""
    breaks = (np.diff(numbers) != 1) | (numbers[1:] == 0)
    edges = [0, *(np.flatnonzero(breaks) + 1).tolist(), len(numbers)]
    for start, end in pairwise(edges):
        if start < end and numbers[start] >= 0:
            yield start, int(numbers[start]), end - start
