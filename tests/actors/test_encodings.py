import asyncio
from contextlib import aclosing
from dataclasses import replace

import numpy as np
import pytest

from greenroom import InputError
from greenroom.actors.driver.encodings import Encodings
from greenroom.actors.driver.replica import Parcel
from greenroom.pipeline.package.spec import Component
from greenroom.pipeline.prompt.builder import Media


class Encoder:
    """Numbers its runs, each of which makes 100 bytes."""

    runs = 0

    async def __call__(self, parcels):
        self.runs += 1
        number = self.runs
        await asyncio.sleep(0)
        return Parcel(number, 100)


def picture(name, feeds=lambda: iter([{"x": np.zeros(1)}] * 3)):
    return Media(Component("eye", None, {}, {}), name, 0, 3, feeds)


async def encode(encodings, encoder, media):
    return [part.content async for part in encodings.encode(media, encoder)]


@pytest.fixture
def encoder():
    return Encoder()


async def test_equal_pictures_in_flight_are_encoded_once_even_with_no_cache(encoder):
    encodings = Encodings(0)
    results = await asyncio.gather(*(encode(encodings, encoder, picture(b"a")) for _ in range(12)))
    assert results == [[1, 2, 3]] * 12


async def test_the_cache_is_bounded_and_drops_the_least_recently_used(encoder):
    encodings = Encodings(600)
    firsts = [(await encode(encodings, encoder, picture(name.encode())))[0] for name in "abacab"]
    assert firsts == [1, 4, 1, 7, 1, 10]


async def test_what_is_larger_than_the_cache_pushes_nothing_out(encoder):
    encodings = Encodings(300)
    video = replace(picture(b"v", lambda: iter([{"x": np.zeros(1)}] * 4)), parts=4)
    firsts = [(await encode(encodings, encoder, one))[0] for one in [picture(b"a"), video] * 2]
    assert firsts == [1, 4, 1, 8]


async def test_the_work_stops_when_its_last_waiter_leaves(encoder):
    encodings = Encodings(600)
    async with aclosing(encodings.encode(picture(b"a"), encoder)) as parts:
        await anext(parts)
    runs = encoder.runs
    await asyncio.sleep(0.05)
    assert encoder.runs == runs < 3


async def test_one_waiter_leaving_does_not_disturb_another(encoder):
    encodings = Encodings(600)
    leaving, staying = (
        asyncio.create_task(encode(encodings, encoder, picture(b"a"))) for _ in range(2)
    )
    await asyncio.sleep(0)
    leaving.cancel()
    assert await staying == [1, 2, 3]


async def test_a_failure_is_not_remembered(encoder):
    def broken():
        raise InputError("damaged")
        yield

    encodings = Encodings(600)
    with pytest.raises(InputError):
        await encode(encodings, encoder, picture(b"a", broken))
    assert await encode(encodings, encoder, picture(b"a")) == [1, 2, 3]


async def test_what_is_held_stays_beyond_the_bound_until_its_last_holder_leaves(encoder):
    encodings = Encodings(0)
    with encodings.holding(b"a"):
        with encodings.holding(b"a"):
            await encode(encodings, encoder, picture(b"a"))
        await encode(encodings, encoder, picture(b"b"))
        assert await encode(encodings, encoder, picture(b"a")) == [1, 2, 3]
    assert await encode(encodings, encoder, picture(b"a")) == [7, 8, 9]
