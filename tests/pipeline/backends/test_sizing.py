"""How a budget is shared among cache groups."""

import pytest

from greenroom.kernels.plan import FULL, CacheGroup, pages_for
from greenroom.pipeline.backends.seams import Limits
from greenroom.pipeline.backends.sizing import GIB, count_blocks

WINDOW = CacheGroup("window", 1024)
PAGE_BYTES = {FULL: 5 << 17, WINDOW: 29 << 17}  # Gemma 3 4B's layers


@pytest.mark.parametrize("gib", [4, 10, 60])
def test_windows_leave_the_full_layers_a_whole_context(gib):
    _, blocks = count_blocks(Limits(131_072, 256, memory=gib * GIB), PAGE_BYTES)
    assert blocks[FULL] >= pages_for(131_072)
    assert blocks[WINDOW] >= 8 * pages_for(1024 + 256)
    assert 0.99 < sum(PAGE_BYTES[group] * count for group, count in blocks.items()) / gib / GIB <= 1
