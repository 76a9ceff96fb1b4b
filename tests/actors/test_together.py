"""Work that is under way at once: in order, and in waves."""

import asyncio
from contextlib import aclosing

import pytest

from greenroom.actors.driver.streams import in_order
from greenroom.actors.driver.wave import Wave


async def test_results_keep_their_order_and_items_are_drawn_only_as_there_is_room():
    items, ended = iter(range(100)), []
    last_has_ended = asyncio.Event()

    async def work(item):
        if item < 2:
            await last_has_ended.wait()
        ended.append(item)
        last_has_ended.set()
        return item

    async with aclosing(in_order(work, items, lambda: 3)) as results:
        assert [await anext(results) for _ in range(3)] == [0, 1, 2]
    assert (ended, next(items)) == ([2, 0, 1], 3)


async def test_an_error_cancels_the_work_behind_it():
    tasks, all_began = [], asyncio.Barrier(3)

    async def work(item):
        tasks.append(asyncio.current_task())
        await all_began.wait()
        await asyncio.sleep(item * 1000)
        raise LookupError

    with pytest.raises(LookupError):
        await anext(in_order(work, range(9), lambda: 3))
    assert [task.cancelled() for task in tasks] == [False, True, True]


async def test_a_wave_ends_with_its_last_member_even_if_that_is_cancelled():
    wave = Wave()

    async def member(seconds):
        async with wave.joined():
            await asyncio.sleep(seconds)

    quick, slow = (asyncio.create_task(member(seconds)) for seconds in (0, 1000))
    assert not (await asyncio.wait([quick], timeout=0.01))[0]
    slow.cancel()
    await quick
