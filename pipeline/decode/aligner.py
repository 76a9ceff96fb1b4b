"""Which of an encoder's frames each token of an answer comes from.

A fused attention kernel keeps no weights. So the steps hand over the queries of a few heads, and
their attention is computed once more here, at the end of the answer and off the loop's thread.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from greenroom.kernels.arrays import Array
from greenroom.pipeline.package.alignment import Alignment
from greenroom.pipeline.package.spec import Tensors


class Aligner:
    """`inputs` has the keys by port. Only their first `frames` are of the recording."""

    def __init__(self, alignment: Alignment, inputs: Tensors, frames: int) -> None:
        self._alignment = alignment
        self._keys = [inputs[head.keys][0, head.number] for head in alignment.heads]
        self._frames = frames
        self._queries: dict[int, Array] = {}  # [heads, size], by position

    def observe(self, start: int, rows: Tensors) -> None:
        """A position that is computed again, as after a wrong guess, replaces what it had."""
        size, heads = self._alignment.head_size, self._alignment.heads
        columns = [rows[head.queries][:, head.number * size :][:, :size] for head in heads]
        self._queries.update(enumerate(np.stack(columns, axis=1), start))

    def ends(self, answer: range) -> list[int]:
        """For the token at each of these positions, the frame at which it ends.

        A token's row looks at what is said next. The last token has no row.
        """
        if len(answer) < 2:
            return [0] * len(answer)
        queries = np.stack([self._queries[position] for position in answer[:-1]], axis=1)
        affinity = sum(map(self._affinity, range(len(queries)), queries))
        entries = cheapest_path(-np.asarray(affinity, np.float64))
        return [*entries, entries[-1]]

    def _affinity(self, head: int, queries: Array) -> Array:
        """[tokens, frames]: how much more than the other tokens each attends to a frame."""
        scale = self._alignment.heads[head].scale
        # Not a BLAS product, whose threads would go on spinning beside the decoder's.
        scores = np.einsum("td,fd->tf", queries * scale, self._keys[head], dtype=np.float32)
        weights = np.exp(scores - scores.max(axis=1, keepdims=True))
        weights = (weights / weights.sum(axis=1, keepdims=True))[:, : self._frames]
        spread = np.maximum(weights.std(axis=0), np.finfo(np.float32).tiny)
        return _medians((weights - weights.mean(axis=0)) / spread, self._alignment.median_width)


def _medians(rows: Array, width: int) -> Array:
    if rows.shape[1] <= (half := width // 2):
        return rows
    runs = sliding_window_view(np.pad(rows, ((0, 0), (half, half)), "reflect"), width, axis=1)
    return np.sort(runs)[..., half]


def cheapest_path(costs: Array) -> list[int]:
    """Dynamic time warping from corner to corner: the column at which the path enters each row."""
    sums = costs.cumsum(axis=1)
    totals, entering = [sums[0]], []
    for row, along in zip(costs[1:], sums[1:], strict=True):
        # To enter at k and go along to j costs entering[k] + along[j], so no cell needs a loop.
        above = np.minimum(totals[-1], np.r_[np.inf, totals[-1][:-1]])
        entering.append(above + row - along)
        totals.append(np.minimum.accumulate(entering[-1]) + along)

    entries, last = [], costs.shape[1] - 1
    for prices, above in zip(entering[::-1], totals[-2::-1], strict=True):
        entries.append(first := int(prices[: last + 1].argmin()))
        last = first - int(first > 0 and above[first - 1] < above[first])
    return [0, *reversed(entries)]
