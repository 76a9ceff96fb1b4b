"""Checking a scheduler's accounts. A total could hide two errors that cancel."""

from collections import Counter

from greenroom.kernels.plan import RECURRENT
from greenroom.pipeline.decode.cache.pool import FREED


def check_owners(scheduler):
    for keeper in scheduler.keepers:
        group, pool = keeper.group, keeper.pool
        tables = (
            s.states.values() if group == RECURRENT else s.pages[group] for s in scheduler.running
        )
        held = Counter(block for table in tables for block in table if block != FREED)
        assert held == pool.holders
        assert sorted([*held, *pool.free, *pool.idle]) == list(range(pool.size))
        assert all(pool.is_published(block) for block, count in held.items() if count > 1)
    assert not any(sequence.pages or sequence.states for sequence in scheduler.waiting)
    lanes = [*scheduler._lanes, *(sequence.lane for sequence in scheduler.running)]
    assert sorted(lanes) == list(range(scheduler.policy.batch))
