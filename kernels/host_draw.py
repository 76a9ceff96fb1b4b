"""Choosing from logits that are on the host: in C, or in NumPy where C was not compiled."""

from collections.abc import Sequence

import numpy as np

from greenroom.kernels.arrays import Array
from greenroom.kernels.cpu.library import best_library
from greenroom.kernels.draw import Want, adjusted, draw, pick_of


def pick_on_host(
    logits: Array, want: Want, history: Sequence[int], banned: Sequence[int] = ()
) -> Array:
    """What a plan's Sample and Score make of one row."""
    if not (want.draw.temperature or want.is_adjusted):  # done before a foreign call is set up
        best = int(logits.argmax())
        if logits[best] > -np.inf and best not in banned:
            return pick_of(logits, want, best)
    library = best_library()
    changed = adjusted(logits, want, history, banned)
    drawn = (library.draw if library else draw)(changed, want.draw)
    return pick_of(changed if want.scores_adjusted else logits, want, drawn)
