"""How many blocks each cache group gets, and how many sequences can run at once."""

from collections.abc import Mapping
from dataclasses import replace

import psutil

from greenroom.kernels.plan import FULL, RECURRENT, CacheGroup, pages_for
from greenroom.pipeline.backends.seams import Limits
from greenroom.pipeline.errors import InputError

GIB = 1 << 30
DEFAULT_CHUNK = 256
_LONGEST_GPU_CHUNK = 2048  # a longer one would only delay the running answers
_ROWS_EACH_PROCESSOR = 16
_BUDGET_EACH_ROW = 4 << 20  # about ten times a 7B model's buffers
_LEAST_POOL_TOKENS = 32768
STATES_EACH = 3  # one is committed, and two steps may be under way
_LEAST_WINDOWS = 8  # sequences that a windowed group serves, however long the context
DEFAULT_GPU_SHARE = 0.75  # the rest is for an encoder on the same card
_USABLE = 0.9  # of a share: the CUDA context, kernels and graphs take memory too


def gpu_budget(free: int, total: int, *, memory: int | None, share: float | None) -> int:
    """`memory` if it is given, or else `share` of the card, or else most of what is free."""
    wanted = memory or (_USABLE * share * total if share else DEFAULT_GPU_SHARE * free)
    return int(min(wanted, _USABLE * free))


def gpu_chunk(processors: int, budget: int) -> int:
    """A power of two of rows that keeps a card busy, and leaves nearly all its budget to KV."""
    rows = min(_ROWS_EACH_PROCESSOR * processors, budget // _BUDGET_EACH_ROW, _LONGEST_GPU_CHUNK)
    return 1 << max(rows, DEFAULT_CHUNK).bit_length() - 1


def count_blocks(
    limits: Limits, block_bytes: Mapping[CacheGroup, int], other_bytes: int = 0
) -> tuple[Limits, dict[CacheGroup, int]]:
    """The limits with the batch that fits, and each group's blocks.

    Groups that cost every sequence the same get half of what a budget leaves, and those that grow
    get the rest. Without a budget, each kind gets a quarter of the host's memory.
    """
    growing = {group: size for group, size in block_bytes.items() if group.grows}
    each = {g: pages_for(g.length) or STATES_EACH for g in block_bytes if not g.grows}
    quarter = psutil.virtual_memory().total // 4 // limits.sharers
    room = quarter if limits.memory is None else (limits.memory - other_bytes) // 2
    if cost := sum(count * block_bytes[group] for group, count in each.items()):
        limits = replace(limits, batch=max(1, min(limits.batch, room // cost)))
    blocks = {group: count * limits.batch for group, count in each.items()}
    if RECURRENT in blocks and limits.memory is not None:  # up to as many again, for snapshots
        spare = (room - cost * limits.batch) // block_bytes[RECURRENT]
        blocks[RECURRENT] += max(0, min(blocks[RECURRENT], spare))

    if limits.memory is None:
        return limits, _count_pages(limits, growing, quarter, sequences=4) | blocks
    other_bytes += sum(count * block_bytes[group] for group, count in blocks.items())
    if limits.memory - other_bytes < (least := (limits.pages or 1) * sum(growing.values())):
        raise InputError(
            f"the decoder needs {other_bytes / GIB:.3g} GiB, and {least / GIB:.3g} GiB for its "
            f"KV pages, but its budget is {limits.memory / GIB:.3g} GiB (see memory_gib)"
        )
    return limits, _count_pages(limits, growing, limits.memory - other_bytes, limits.batch) | blocks


def _count_pages(
    limits: Limits, page_bytes: Mapping[CacheGroup, int], room: int, sequences: int
) -> dict[CacheGroup, int]:
    """Enough for so many full contexts, if they fit."""
    if limits.pages:
        return dict.fromkeys(page_bytes, limits.pages)
    wanted = max(sequences * pages_for(limits.context), pages_for(_LEAST_POOL_TOKENS))
    most = dict.fromkeys(page_bytes, wanted)
    windows = {group: size for group, size in page_bytes.items() if group.window}
    if windows and FULL in page_bytes:
        # A batch's own, and as many again for the prefix cache; but one whole context comes first.
        each = {group: group.most_pages(limits.context, limits.longest_chunk) for group in windows}
        spare = room - pages_for(limits.context) * page_bytes[FULL]
        fitting = spare // sum(each[group] * size for group, size in windows.items())
        served = min(2 * limits.batch, max(fitting, _LEAST_WINDOWS))
        most |= {group: min(wanted, served * each[group]) for group in windows}
    # The groups grow evenly, and what one cannot use is left to the others.
    counts: dict[CacheGroup, int] = {}
    for group in sorted(most, key=most.__getitem__):
        sharing = sum(size for other, size in page_bytes.items() if other not in counts)
        counts[group] = max(1, min(most[group], room // max(sharing, 1)))
        room -= counts[group] * page_bytes[group]
    return counts
