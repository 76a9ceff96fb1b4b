"""Spans: runs of a prompt's tokens that see each other in both directions, as Gemma's pictures do.

A span's first token depends on its last, so nothing may end inside one: no step, and no cache hit.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from greenroom.kernels.arrays import Array


@dataclass(frozen=True)
class Bidirectional:
    port: str  # the decoder's input that gets the position of the last key that each token sees
    tokens: frozenset[int]  # every run of these in a prompt is a span
    longest: int

    def spans_in(self, prompt: Sequence[int]) -> list[range]:
        spans, end = [], 0
        for is_span, run in groupby(prompt, self.tokens.__contains__):
            start, end = end, end + len(list(run))
            if is_span:
                spans.append(range(start, end))
        return spans


def around(spans: Sequence[range], cut: int) -> range:
    """The span that a cut before this position would split, or else an empty one at the cut."""
    return next((span for span in spans if span.start < cut < span.stop), range(cut, cut))


def last_keys(spans: Sequence[range], start: int, end: int) -> Array:
    """For each of these positions, its span's last, or else its own."""
    keys = np.arange(start, end)
    for span in spans:
        keys[max(0, span.start - start) : max(0, span.stop - start)] = span.stop - 1
    return keys
