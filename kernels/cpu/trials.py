"""Choosing between two ways that give the same bits, by timing both on real work."""

from collections.abc import Callable
from statistics import median
from time import perf_counter

TRIAL_RUNS = 12
RUNS_BETWEEN_TRIALS = 2000  # a trial may have been misled by whatever else was running


class FasterWay:
    """Calls `run(False)` or `run(True)`: both in turn during a trial, and then the faster."""

    def __init__(self, run: Callable[[bool], object], clock: Callable[[], float] = perf_counter):
        self._run = run
        self._clock = clock
        self._seconds: list[float] = []
        self._winner = False
        self._runs_left = 0

    def __call__(self) -> None:
        if self._runs_left:
            self._runs_left -= 1
            self._run(self._winner)
            return
        start = self._clock()
        self._run(len(self._seconds) % 2 == 1)
        self._seconds.append(self._clock() - start)
        if len(self._seconds) == TRIAL_RUNS:
            self._winner = median(self._seconds[1::2]) < median(self._seconds[::2])
            self._seconds, self._runs_left = [], RUNS_BETWEEN_TRIALS
