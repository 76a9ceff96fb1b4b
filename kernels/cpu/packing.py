"""Packed weights, cached on disk and memory-mapped."""

from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from itertools import accumulate
from pathlib import Path

import numpy as np

from greenroom.kernels.arrays import Array
from greenroom.kernels.cpu import memory
from greenroom.kernels.cpu.library import Library
from greenroom.kernels.cpu.panels import LAYOUT_VERSION, PANEL, ROTATED, pack, packed_bytes
from greenroom.kernels.plan import Linear, Rows
from greenroom.kernels.weights.blocks import Quantized
from greenroom.kernels.weights.disk_cache import cached_bytes
from greenroom.kernels.weights.progress import tracked
from greenroom.kernels.weights.quantize import column_cutter, recall_balances
from greenroom.kernels.weights.threads import results_in_order

_WEIGHTS_IN_A_PART = 1 << 21


class Packer:
    """`folder` belongs to one set of weights; replicas share its files."""

    def __init__(
        self,
        library: Library,
        *,
        exact: bool,
        folder: Path | None,
        in_words: bool = False,
        threads: int = 1,
    ) -> None:
        self._library = library
        self._threads = threads
        self._folder = folder
        self._loaded: dict[Hashable, Array] = {}
        self._formats: dict[str, str] = {}
        if exact:
            self._formats = {"int8": "float32", "int4": "float32"}
            return
        if in_words or library.name in ("avx2", "avx512_vnni"):  # floats hold back a decoder too
            self._formats = {"float16": "int16", "bfloat16": "int16"}
        if library.has_bf16_dot:
            self._formats["bfloat16"] = "bfloat16 dot"
        if library.sums_in_shorts:
            self._formats |= {"int8": "int8 short", "int4": "int4 short"}
        if library.has_amx:
            self._formats |= {"int8": "int8 amx", "int4": "int4 amx"}
            self._formats["float16"] = "bfloat16 dot"  # which rounds them as it does activations

    def format(self, op: Linear) -> str:
        """What the kernels will multiply in: one of abi.FORMATS."""
        chosen = self._formats.get(op.format, op.format)
        came_quantized = any(isinstance(w, Quantized) and not w.unrounded for w in op.weights)
        return op.format if chosen in ROTATED and came_quantized else chosen  # codes are kept

    def load(self, ops: Sequence[Linear]) -> list[Array]:
        """Each operation's panels. Those that an earlier plan has loaded are shared with it."""
        new = [op for op in ops if _key(op) not in self._loaded]
        own = dict(zip(new, self._load(new), strict=True))
        panels = [own[op] if op in own else self._loaded[_key(op)] for op in ops]
        self._loaded |= {key: array for op, array in own.items() if (key := _key(op))}
        return panels

    def _load(self, ops: Sequence[Linear]) -> list[Array]:
        offsets = [0, *accumulate(packed_bytes(op, self.format(op)) for op in ops)]
        names = [[weight.name for weight in op.weights] for op in ops]
        blob = None
        if ops and self._folder and all(map(all, names)):
            recipe = LAYOUT_VERSION, names, offsets, [(self.format(op), op.gated) for op in ops]
            blob = cached_bytes(self._folder, recipe, ".panels", self._pack_each(ops), offsets[-1])
        if blob is None:
            blob = memory.untouched_zeros((offsets[-1],), np.uint8)
            free = blob
            for part in tracked(str(id(blob)), self._pack_each(ops), len(blob)):
                free[: len(part)], free = part, free[len(part) :]
        else:
            recall_balances(ops, self._folder)
        return np.split(blob, offsets[1:])[:-1]

    def _pack_each(self, ops: Sequence[Linear]) -> Iterator[Array]:
        tasks = (
            partial(pack, part, self.format(op), self._library) for op in ops for part in _parts(op)
        )
        return results_in_order(tasks, self._threads)


def _parts(op: Linear) -> Iterator[Linear]:
    """Narrower products, whose panels in a row are this one's. Two panels end on a cache line."""
    cutters, widths = list(map(column_cutter, op.weights)), [w.shape[1] for w in op.weights]
    starts = [0, 0] if op.gated else [0, *accumulate(widths[:-1])]
    step = 2 * PANEL * max(1, _WEIGHTS_IN_A_PART // (2 * PANEL * op.x.width))
    for first in range(0, op.out.width, step):
        end = min(first + step, op.out.width)
        weights = tuple(
            cut(slice(max(0, first - start), end - start))
            for cut, start, width in zip(cutters, starts, widths, strict=True)
            if start < end and first < start + width
        )
        yield Linear(op.x, weights, Rows.new(end - first), gated=op.gated, activation=op.activation)


def _key(op: Linear) -> Hashable:
    """None unless its weights have names."""
    names = [weight.name for weight in op.weights]
    return (op.gated, op.format, *names) if all(names) else None
