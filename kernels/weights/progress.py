"""How far the packing of weights has come: one bar for all of it, if there is a terminal."""

import sys
import threading
import time
from collections.abc import Callable, Generator, Iterable
from typing import Any

from greenroom.kernels.arrays import Array

_SECONDS_BETWEEN_REPORTS = 0.2
_UNSEEN_SECONDS = 1  # what is over so soon needs no bar


class Bar:
    """The sum of the tasks that are under way, in this process or in others."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._tasks: dict[str, tuple[int, int]] = {}
        self._drawn: Any = None

    def show(self, task: str, done: int, total: int) -> None:
        if sys.stderr is None or not sys.stderr.isatty():
            return
        with self._lock:
            self._tasks[task] = done, total
            done, total = map(sum, zip(*self._tasks.values(), strict=True))
            if done == total:
                self.close()
                return
            if self._drawn is None:
                from tqdm import tqdm

                self._drawn = tqdm(
                    desc="Packing weights",
                    unit="B",
                    unit_scale=True,
                    miniters=0,
                    delay=_UNSEEN_SECONDS,
                    leave=False,
                )
            self._drawn.total = total
            self._drawn.update(done - self._drawn.n)

    def close(self) -> None:
        with self._lock:
            if self._drawn is not None:
                self._drawn.close()
            self._tasks, self._drawn = {}, None


bar = Bar()
report: Callable[[str, int, int], None] = bar.show  # an actor sends them to its caller instead


def tracked(task: str, parts: Iterable[Array], total: int) -> Generator[Array]:
    """Reports the parts' bytes as they pass, and the task's end however it comes."""
    done, due = 0, 0.0
    try:
        for part in parts:
            if (now := time.monotonic()) >= due:
                report(task, done, total)
                due = now + _SECONDS_BETWEEN_REPORTS
            yield part
            done += part.nbytes
    finally:
        if due:
            report(task, total, total)
