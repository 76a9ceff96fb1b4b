"""The decoder seam on ONNX Runtime, which serves a step's sequences by turns.

A graph wants each sequence's KV in one piece, so that is what a running sequence has. The page
pool mirrors it, and a sequence that starts from pages (a cache hit, a rewind) is rebuilt from them.
On CUDA both stay on the device. Pages cannot hold recurrent state, so a sequence that has any
is computed again from its start instead.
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
from greenroom.kernels.draw import Draw
from greenroom.kernels.host_draw import draw_on_host
from greenroom.kernels.plan import PAGE_TOKENS
from greenroom.pipeline.backends.ort.cuda import CudaSettings
from greenroom.pipeline.backends.ort.feeds import Feeds
from greenroom.pipeline.backends.ort.memory import CudaMemory, HostMemory, Kv
from greenroom.pipeline.backends.ort.session import Binding, OrtSession
from greenroom.pipeline.backends.seams import (
    Chunk,
    Limits,
    Logits,
    Picker,
    PipelineDecoderComponent,
)
from greenroom.pipeline.backends.sizing import count_pages, widest_window
from greenroom.pipeline.errors import ModelError
from greenroom.pipeline.package.graph import Graph, attributes
from greenroom.pipeline.package.spec import PipelineSpec

_ADDED_POSITIONS = "greenroom.position_ids"


@dataclass
class _Running:
    binding: Binding
    kv: dict[str, Kv]  # by input port; empty until read from the pages
    length: int
    carried: dict[str, Any] = field(default_factory=dict)  # state and cross-KV, as OrtValues


class OrtDecoder(PipelineDecoderComponent):
    why_eager = "ort does not capture"

    def __init__(
        self, spec: PipelineSpec, limits: Limits, *, threads: int, cuda: CudaSettings | None = None
    ) -> None:
        graph, io = Graph(spec.decoder.path), spec.io
        self._spec = spec
        feeds_positions = bool(io.window) and _feed_positions_to_attention(graph, io.positions)
        self._ports = graph.inputs
        positions = io.positions or (_ADDED_POSITIONS if feeds_positions else None)
        self._feeds = Feeds(spec, self._ports, positions)
        edited = _keep_whole_caches(graph) or feeds_positions
        self._session = OrtSession(graph, threads=threads, edited=edited, cuda=cuda)
        self._outputs = graph.outputs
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
        self.limits = limits
        self.use_kv = bool(io.kv or io.state)
        self.resumes_from_pages = bool(io.kv) and not (io.state or io.first_call)
        self.repeats_safely = self.resumes_from_pages
        graph_window = widest_window(graph.windows()) if is_all_attention else None
        self.sliding_window, self.sink_tokens = io.window or graph_window, io.sinks
        self.page_count = self._count_pages(graph)
        slots = PAGE_TOKENS * (self.page_count if self.resumes_from_pages else 1)
        self._pool = {past: self._new_kv(past, slots) for past in io.kv}

        self._running: dict[int, _Running] = {}
        self._results: list[tuple[Array, Draw]] = []
        self._unmirrored: list[tuple[Array, dict[str, Kv], int]] = []  # slots, KV, its first token

    def step(self, chunks: Sequence[Chunk]) -> bool:
        self._results, self._unmirrored = [], []
        for chunk in chunks:
            state = self._running.pop(chunk.sequence, None)  # a failed run leaves it unusable
            if state is None or state.length != chunk.past_len:
                if chunk.past_len and not self.resumes_from_pages:
                    raise ValueError("this model's state cannot be rebuilt from pages")
                state = _Running(
                    self._session.new_binding(self._memory.ort_device), {}, chunk.past_len
                )
            logits = [self._advance(state, part) for part in self._parts(chunk)]
            self._running[chunk.sequence] = state
            if chunk.logits is not Logits.NONE:
                wanted = logits if chunk.logits is Logits.ALL else [logits[-1][-1:]]
                self._results.append((np.concatenate(list(map(self._to_host, wanted))), chunk.draw))
        return False

    def next_token_logits(self) -> Array:
        empty = np.empty((0, self._spec.vocab_size), np.float32)
        return np.concatenate([empty, *(logits for logits, _ in self._results)])

    def sample(self, settings: Sequence[Picker | None]) -> list[int]:
        banned = list(self._spec.placeholders.values())
        return [
            pick(logits[-1]) if pick else draw_on_host(logits[-1], draw, banned)
            for pick, (logits, draw) in zip(settings, self._results, strict=True)
        ]

    def mirror_last_present_kv(self) -> None:
        for slots, kv, first in self._unmirrored:
            for token, slot, count in _runs(slots):
                for past, pool in self._pool.items():
                    self._memory.copy(
                        pool.tokens(slot, count), kv[past].tokens(first + token, count)
                    )
        self._unmirrored = []

    def retained_kv_len(self, sequence: int) -> int:
        return self._running[sequence].length if sequence in self._running else 0

    def rewind(self, sequence: int, length: int) -> None:
        state = self._running.get(sequence)
        if length == 0 or (state and length < state.length and not self.resumes_from_pages):
            self._running.pop(sequence, None)
        elif state and length < state.length:
            state.length, state.kv = length, state.kv if self._in_place else {}

    def _count_pages(self, graph: Graph) -> int:
        kv = map(self._kv_shape, self._spec.io.kv)
        page_bytes = PAGE_TOKENS * sum(heads * size * dtype.itemsize for heads, size, dtype in kv)
        if self.limits.memory is None:
            return count_pages(self.limits, page_bytes)
        # A running sequence holds its KV again, with as much room to grow.
        weights = sum(path.stat().st_size for path in graph.files())
        return count_pages(self.limits, 3 * page_bytes, weights)

    def _kv_shape(self, past: str) -> tuple[int, int, np.dtype[Any]]:
        port = self._ports[past]
        _, heads, _, size = port.shape or ()
        return heads or 0, size or self._spec.io.head_size or 0, port.dtype

    def _new_kv(self, past: str, tokens: int) -> Kv:
        heads, size, dtype = self._kv_shape(past)
        return Kv(self._memory.zeros((heads, tokens * size), dtype), size)

    def _adopt_kv(self, past: str, value: Any, total: int) -> Kv:
        heads, size, dtype = self._kv_shape(past)
        tokens = max([*value.shape()[2:3], total if self.resumes_from_pages else 0])
        if value.shape() != (expected := [1, heads, tokens, size]):
            raise ModelError(f"{self._spec.io.kv[past]} came as {value.shape()}, not {expected}")
        return Kv(self._memory.adopt(value, dtype, (heads, tokens * size)), size)

    def _adopt_logits(self, value: Any) -> Matrix:
        name, width = self._spec.io.logits, self._spec.vocab_size
        if value.shape()[-1:] != [width] or not (rows := math.prod(value.shape()[:-1])):
            raise ModelError(f"{name} came as {value.shape()}, not as rows of {width}")
        return self._memory.adopt(value, self._outputs[name].dtype, (rows, width))

    def _to_host(self, logits: Matrix) -> Array:
        rows = np.empty(logits.shape, logits.dtype)
        self._memory.copy(rows, logits)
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
        slots = _slots(chunk.pages, self._visible(chunk.past_len))
        return {past: self._gather(past, pool, slots) for past, pool in self._pool.items()}

    def _parts(self, chunk: Chunk) -> list[Chunk]:
        """Some graphs take one token a call. So must one that knows nothing of a full window."""
        io, count = self._spec.io, len(chunk.input_tokens)
        is_full = io.window and chunk.past_len + count > io.window + io.sinks
        if not (is_full or self._feeds.takes_one_token):
            return [chunk]
        return [self._feeds.single_token(chunk, index) for index in range(count)]

    def _advance(self, state: _Running, chunk: Chunk) -> Matrix:
        io, binding = self._spec.io, state.binding
        positions = np.arange(chunk.past_len, chunk.past_len + len(chunk.input_tokens))
        seen = len(self._visible(chunk.past_len))
        total = seen + len(positions)
        self._bind_kv(state, chunk, total)

        for port, array in self._feeds.for_chunk(chunk, total).items():
            binding.input(port, array)
        for port, value in state.carried.items():
            binding.carry(port, value)

        fetched = io.outputs - set(io.kv.values()) if self._in_place else io.outputs
        self._memory.wait()
        outputs = self._session.run_bound(binding, list(fetched))
        carried = {**io.state, **({} if chunk.past_len else io.first_call)}
        state.carried |= {port: outputs[name] for port, name in carried.items()}
        if not self._in_place:
            state.kv = {p: self._adopt_kv(p, outputs[name], total) for p, name in io.kv.items()}
        state.length += len(positions)
        if self.resumes_from_pages:
            self._unmirrored.append((_slots(chunk.pages, positions), dict(state.kv), seen))
        return self._adopt_logits(outputs[io.logits])

    def _bind_kv(self, state: _Running, chunk: Chunk, total: int) -> None:
        io = self._spec.io
        state.kv = state.kv or self._from_pages(chunk)
        for past, kv in state.kv.items():
            if not self._in_place:
                if (extra := len(kv) - (total - len(chunk.input_tokens))) > 0:
                    kept = np.delete(np.arange(len(kv)), slice(io.sinks, io.sinks + extra))
                    kv = self._gather(past, kv, kept)
                state.binding.past(past, kv)
            elif len(kv) < total:
                room = min(2 * total, self.limits.context)
                kv = state.kv[past] = self._gather(past, kv, np.arange(state.length), room)
                state.binding.past(past, kv)
                state.binding.present(io.kv[past], kv)


def _runs(numbers: Array) -> Iterator[tuple[int, int, int]]:
    """Each run of consecutive numbers from 0 up: its index, its first number and its length."""
    breaks = (np.diff(numbers) != 1) | (numbers[1:] == 0)
    edges = [0, *(np.flatnonzero(breaks) + 1).tolist(), len(numbers)]
    for start, end in pairwise(edges):
        if start < end and numbers[start] >= 0:
            yield start, int(numbers[start]), end - start


def _slots(pages: Sequence[int], positions: Array) -> Array:
    slots: Array = (
        np.asarray(pages)[positions // PAGE_TOKENS] * PAGE_TOKENS + positions % PAGE_TOKENS
    )
    return slots


def _keep_whole_caches(graph: Graph) -> bool:
    """A cache that the operator slides by itself could not be mirrored into pages by position."""
    settings = [a for node in graph.all_nodes() for a in node.attribute]
    sliding = [a for a in settings if a.name == "sliding_window_cache" and a.i]
    for attribute in sliding:
        attribute.i = 0
    return bool(sliding)


def _feed_positions_to_attention(graph: Graph, port: str | None) -> bool:
    """GroupQueryAttention counts positions from the KV's length, which a window cuts short."""
    rotating = [n for n in graph.nodes("GroupQueryAttention") if attributes(n).get("do_rotary")]
    for node in rotating:
        node.input.extend([""] * (10 - len(node.input)))
        node.input[9] = node.input[9] or port or _ADDED_POSITIONS
    if rotating and not port:
        value = onnx.helper.make_tensor_value_info(
            _ADDED_POSITIONS, onnx.TensorProto.INT64, [1, None]
        )
        graph.model.graph.input.append(value)
    return bool(rotating)
