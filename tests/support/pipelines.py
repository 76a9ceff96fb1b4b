"""Looking into running pipelines, and what to ask them."""

import asyncio
import time
from pathlib import Path
from unittest import mock

import numpy as np
from PIL import Image

PICTURES = Path(__file__).parents[2] / "docs" / "pictures"


def stats(pipe, component="decoder"):
    [member] = pipe._driver.pools[component].members
    return pipe._host.submit(member.check).result()


def eventually(condition, seconds=60):
    """For what another process does in its own time. The bound keeps a failure from hanging."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def is_idle(pipe):
    state = stats(pipe)
    return state["running"] == state["waiting"] == state["pages_held"] == 0


async def together(pipe, requests):
    """Their results, from a decoder in this process that starts once all are queued, in order.

    Left to itself, a tiny model may finish one request before the next has arrived.
    """
    [member] = pipe._driver.pools["decoder"].members
    loop, answers = member._replica._actor._thread._loop, []
    with mock.patch.object(loop, "turn", return_value=False):
        for request in requests:
            answers.append(asyncio.create_task(pipe.agenerate(**request)))
            while len(loop.jobs) < len(answers) and not answers[-1].done():
                await asyncio.sleep(0.002)
    stats(pipe)  # any order wakes the loop
    return await asyncio.gather(*answers)


def noise(seed, height=48, width=64):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def token_ids(seed, count):
    return np.random.default_rng(seed).integers(0, 256, count).tolist()


def write_document(path, colours):
    """A PDF or a TIFF, with a page of each colour."""
    first, *others = (Image.new("RGB", (24, 32), colour) for colour in colours)
    first.save(path, save_all=True, append_images=others)
    return path
