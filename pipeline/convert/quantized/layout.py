"""A quantised matrix in ONNX's form, where each run of `block` columns shares a scale."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from greenroom.kernels.arrays import Array
from greenroom.kernels.rounding import round_up
from greenroom.pipeline.convert.quantized.coded import Coded

ZERO = -1  # in a list of lines or columns, one of zeros
_INTEGER_BLOCKS = (128, 64, 32)  # those that both ONNX Runtime and the native kernels take
_CODES_AT_ONCE = 1 << 24


def _selection(edit: Callable[[Array], Array], size: int) -> Array | None:
    """Where each result of an edit of the last axis comes from. None if it does any arithmetic."""
    places = edit(np.arange(1.0, size + 1)[None])[0]
    if not np.isin(places, np.arange(size + 1)).all():
        return None
    sources = places.astype(np.int64) - 1
    probe = np.random.default_rng(0).normal(size=size)
    return sources if np.array_equal(edit(probe[None])[0], np.append(probe, 0)[sources]) else None


@dataclass(frozen=True)
class Layout:
    coded: Coded
    lines: Array
    columns: Array
    block: int
    inputs: Array | None = None  # the input's columns, if these must be reordered to match

    @staticmethod
    def edited(coded: Coded, *edits: Callable[[Array], Array]) -> "Layout | None":
        """After an edit of its lines and one of its columns. None if those change any number."""
        lines, columns = map(_selection, edits, (coded.lines, len(coded.groups)))
        return None if lines is None or columns is None else Layout.of(coded, lines, columns)

    @staticmethod
    def of(coded: Coded, lines: Array | None = None, columns: Array | None = None) -> "Layout":
        """Integer codes whose groups do not fill whole blocks are sorted by group."""
        lines = np.arange(coded.lines) if lines is None else lines
        columns = np.arange(len(coded.groups)) if columns is None else columns
        real = np.flatnonzero(columns != ZERO)
        groups = coded.groups[columns[real]]
        run = int(np.gcd.reduce(real[1:][np.diff(groups) != 0]))  # 0 if there is one group
        if coded.zeros is None:
            return Layout(coded, lines, columns, run or len(columns))
        if block := _integer_block(run or _whole_blocks(len(columns))):
            return Layout(coded, lines, columns, block)

        members = [real[groups == group] for group in np.unique(groups)]
        sizes = [_whole_blocks(len(each)) for each in members]
        filled = (
            np.pad(m, (0, n - len(m)), constant_values=ZERO)
            for m, n in zip(members, sizes, strict=True)
        )
        inputs = np.concatenate(list(filled))
        block = _integer_block(int(np.gcd.reduce(sizes)))
        return Layout(coded, lines, np.append(columns, ZERO)[inputs], block, inputs.clip(0))

    def codes(self, *, in_whole_blocks: bool = False) -> Iterator[Array]:
        """One for each column, a few lines at a time."""
        columns = self._filled if in_whole_blocks else self.columns
        is_whole = np.array_equal(columns, np.arange(len(self.coded.groups)))
        spare = np.flatnonzero(columns == ZERO)
        step = max(1, _CODES_AT_ONCE // len(columns))
        for lines in np.split(self.lines, range(step, len(self.lines), step)):
            codes = self.coded.codes(lines)
            if not is_whole:
                codes, read = codes.take(columns, axis=1), self.coded.zeros
                codes[:, spare] = read(lines)[:, self._groups[spare // self.block]] if read else 0
            yield codes

    def scales(self) -> Array:
        scales = self.coded.scales(self.lines).take(self._groups, axis=1)
        scales[self.lines == ZERO] = 0
        return scales

    def zeros(self) -> Array:
        assert self.coded.zeros
        return self.coded.zeros(self.lines).take(self._groups, axis=1)

    @cached_property
    def _filled(self) -> Array:
        return np.pad(self.columns, (0, -len(self.columns) % self.block), constant_values=ZERO)

    @cached_property
    def _groups(self) -> Array:
        """Each block's."""
        by_column = np.append(self.coded.groups, 0)[self._filled]
        groups: Array = by_column.reshape(-1, self.block).max(axis=1)
        return groups


def packed(codes: Array, bits: int) -> Array:
    """Along the last axis, low nibble first."""
    if bits == 8:
        return codes
    if codes.shape[-1] % 2:
        codes = np.concatenate([codes, np.zeros_like(codes[..., :1])], axis=-1)
    pairs: Array = codes[..., ::2] | codes[..., 1::2] << 4
    return pairs


def _whole_blocks(columns: int) -> int:
    return round_up(columns, _INTEGER_BLOCKS[-1])


def _integer_block(run: int) -> int:
    """The largest that divides it, or 0."""
    return next((block for block in _INTEGER_BLOCKS if run % block == 0), 0)
