import asyncio
import subprocess
import sys
import threading
from contextlib import closing

from greenroom.actors.driver.event_loop import EventLoop


def test_work_that_is_cancelled_may_await_in_its_clean_up():
    has_begun, has_cleaned_up = threading.Event(), threading.Event()

    async def work():
        try:
            has_begun.set()
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.01)
            has_cleaned_up.set()

    with closing(EventLoop()) as loop:
        future = loop.submit(work())
        has_begun.wait()
        future.cancel()
        assert has_cleaned_up.wait(60)


def test_one_that_is_left_open_keeps_neither_a_program_nor_its_fork_from_ending(tmp_path):
    program = """
import os, signal
from greenroom.actors.driver.event_loop import EventLoop
loop, child = EventLoop(), os.fork()
signal.alarm(60)
assert not child or os.wait()[1] == 0
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=tmp_path)
