"""Packing an encoder's frames into steps. Frames are numbered through all of a call's items."""

from collections.abc import Collection, Iterator
from itertools import pairwise

import numpy as np

from greenroom.kernels.arrays import Array


def keys_seen(first: Array, last: Array) -> Array:
    """From bounds within each item, as [items, frames], to [items * frames, 2].

    A frame whose range is empty is padding. It sees itself, so that it stays finite.
    """
    items, frames = first.shape
    bounds = np.stack([np.maximum(first, 0), np.minimum(last, frames - 1)], -1).astype(np.int64)
    is_empty = bounds[..., :1] > bounds[..., 1:]
    bounds = np.where(is_empty, np.arange(frames)[:, None], bounds)
    bounds += frames * np.arange(items)[:, None, None]
    return bounds.reshape(-1, 2)


def spans_of(keys: Collection[Array]) -> list[range]:
    """The shortest runs of frames that see nothing outside: items, or pictures packed in one."""
    firsts = np.min([bounds[:, 0] for bounds in keys], axis=0)
    lasts = np.max([bounds[:, 1] for bounds in keys], axis=0)
    cuts = np.arange(1, len(firsts))
    sees_across = np.maximum.accumulate(lasts)[:-1] >= cuts
    sees_back = np.minimum.accumulate(firsts[::-1])[::-1][1:] < cuts
    edges = [0, *cuts[~(sees_across | sees_back)].tolist(), len(firsts)]
    return [range(*edge) for edge in pairwise(edges)]


def in_steps(spans: list[range], rows: int, lanes: int) -> Iterator[list[range]]:
    """As many neighbours as fit. A span of more than `rows` is a step of its own."""
    step: list[range] = []
    for span in spans:
        if step and (span.stop - step[0].start > rows or len(step) == lanes):
            yield step
            step = []
        step.append(span)
    yield step
