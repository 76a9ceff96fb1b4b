"""Drawing from logits that are on the host: in C, or in NumPy where C was not compiled."""

from collections.abc import Sequence

import numpy as np

from greenroom.kernels.arrays import Array
from greenroom.kernels.cpu.library import best_library
from greenroom.kernels.draw import Draw, draw


def draw_on_host(logits: Array, settings: Draw, banned: Sequence[int] = ()) -> int:
    if settings.temperature == 0:  # NumPy's argmax is done before a foreign call is set up
        best = int(logits.argmax())
        if logits[best] > -np.inf and best not in banned:
            return best
    if banned:
        logits = logits.copy()
        logits[list(banned)] = -np.inf
    library = best_library()
    return library.draw(logits, settings) if library else draw(logits, settings)
