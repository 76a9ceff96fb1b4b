"""Showing how far a batch is, on standard error."""

import math
import sys
import time
from dataclasses import dataclass

from tqdm import tqdm

from greenroom.batch.outcome import Outcome

_LOG_SECONDS = 10  # where there is no terminal, as in a job's log


@dataclass(frozen=True)
class Summary:
    done: int
    failed: int
    earlier: int  # of those done, the ones that earlier runs did
    tokens_per_second: float  # of this run, from its first row's start to its last row's end
    failures: list[str]  # the first few


class Meter:
    def __init__(self, total: int, settled: int, failed: int) -> None:
        self._failed = failed
        self._tokens = 0
        self._first, self._last = math.inf, 0.0
        self._log_at = 0.0
        self._settled, self._total = settled, total
        # disable=None: only on a terminal
        self._bar = tqdm(
            total=total, initial=settled, unit="row", smoothing=0.05, leave=False, disable=None
        )

    @property
    def tokens_per_second(self) -> float:
        return self._tokens / (self._last - self._first) if self._last > self._first else 0.0

    def add(self, outcome: Outcome) -> None:
        self._settled += 1
        self._failed += outcome.error is not None
        self._tokens += outcome.tokens
        self._first, self._last = min(self._first, outcome.started or math.inf), time.time()
        figures = f"{self._failed:,} failed, {self.tokens_per_second:.1f} tokens/s"
        self._bar.set_postfix_str(figures, refresh=False)
        self._bar.update()
        if self._bar.disable and self._last >= self._log_at:
            print(f"{self._settled:,} of {self._total:,} rows, {figures}", file=sys.stderr)
            self._log_at = self._last + _LOG_SECONDS

    def close(self) -> None:
        self._bar.close()
