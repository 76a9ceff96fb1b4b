"""How large a page pool is, and which pages a model's layers can see."""

from collections.abc import Sequence

import psutil

from greenroom.kernels.plan import PAGE_TOKENS
from greenroom.pipeline.backends.seams import Limits

_DEFAULT_POOL_TOKENS = 32768


def count_pages(limits: Limits, page_bytes: int) -> int:
    """By default: four full sequences or 32,768 tokens, within a quarter of the host's memory."""
    if limits.pages:
        return limits.pages
    affordable = (limits.memory or psutil.virtual_memory().total // 4) // max(page_bytes, 1)
    wanted = max(4 * limits.context, _DEFAULT_POOL_TOKENS) // PAGE_TOKENS
    return max(1, affordable if limits.memory and page_bytes else min(wanted, affordable))


def widest_window(windows: Sequence[int | None]) -> int | None:
    return max(filter(None, windows)) if windows and all(windows) else None
