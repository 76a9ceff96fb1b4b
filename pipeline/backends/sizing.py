"""How many pages and slots there are, and which pages a model's layers can see."""

from collections.abc import Sequence

import psutil

from greenroom.kernels.plan import PAGE_TOKENS
from greenroom.pipeline.backends.seams import Limits
from greenroom.pipeline.errors import InputError

GIB = 1 << 30
_LEAST_POOL_TOKENS = 32768
_DEFAULT_GPU_SHARE = 0.75  # the rest is for an encoder on the same card
_USABLE = 0.9  # of a share: the CUDA context, kernels and graphs take memory too


def gpu_budget(free: int, total: int, *, memory: int | None, share: float | None) -> int:
    """`memory` if it is given, or else `share` of the card, or else most of what is free."""
    wanted = memory or (_USABLE * share * total if share else _DEFAULT_GPU_SHARE * free)
    return int(min(wanted, _USABLE * free))


def count_pages(limits: Limits, page_bytes: int, other_bytes: int = 0) -> int:
    """Under a budget, as many as a full batch can use and as fit beside `other_bytes`.

    Without one: four full sequences, within a quarter of the host's memory.
    """
    if limits.memory is None:
        sequences, room = 4, psutil.virtual_memory().total // 4
    else:
        sequences, room = limits.batch, limits.memory - other_bytes
        if room < (least := (limits.pages or 1) * page_bytes):
            raise InputError(
                f"the decoder needs {other_bytes / GIB:.3g} GiB, and {least / GIB:.3g} GiB for its "
                f"KV pages, but its budget is {limits.memory / GIB:.3g} GiB (see memory_gib)"
            )
    wanted = max(sequences * -(-limits.context // PAGE_TOKENS), _LEAST_POOL_TOKENS // PAGE_TOKENS)
    return limits.pages or max(1, min(wanted, room // max(page_bytes, 1)))


def count_slots(limits: Limits, slot_bytes: int, other_bytes: int) -> int:
    """A full batch, if it fits in half of what a budget leaves, or else a quarter of the host."""
    if limits.memory is None:
        room = psutil.virtual_memory().total // 4
    else:
        room = (limits.memory - other_bytes) // 2
    return max(1, min(limits.batch, room // slot_bytes)) if slot_bytes else limits.batch


def widest_window(windows: Sequence[int | None]) -> int | None:
    return max(filter(None, windows)) if windows and all(windows) else None
