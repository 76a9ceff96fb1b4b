"""Captured steps: one recording for each bucket of rows, replayed over fixed buffers."""

import logging

from greenroom.kernels.executor import PADDING, Executor, Replay
from greenroom.kernels.plan import Ops

logger = logging.getLogger(__name__)


class CaptureError(RuntimeError):
    """The target could not record a step. The eager path still works."""


class CapturedStep:
    """Runs the same operations step after step: by replay if it can, else eagerly."""

    def __init__(self, executor: Executor, ops: Ops, *, capture: bool) -> None:
        self._executor = executor
        self._ops = ops
        self._replays: dict[int, Replay] = {}
        self.why_eager: str | None = None if capture else "capture is switched off"

    def __call__(self, rows: int, *, eagerly: bool = False) -> bool:
        """Run on the first `rows` records, and tell whether that was a replay."""
        executor = self._executor
        bucket = executor.bucket(rows)
        replay = None if eagerly else self._replay_for(bucket)
        if replay is None:
            executor.upload(rows)
            executor.run(self._ops, rows)
            return False
        if bucket > rows:
            executor.records["position"][rows:bucket] = PADDING
        executor.upload(bucket)
        replay()
        return True

    def fall_back(self, reason: str) -> None:
        logger.warning("decode steps run eagerly: %s", reason)
        self.why_eager = reason
        self._replays.clear()

    def _replay_for(self, bucket: int) -> Replay | None:
        if bucket not in self._replays and self.why_eager is None:
            try:
                self._replays[bucket] = self._executor.capture(self._ops, bucket)
            except CaptureError as error:
                self.fall_back(f"capture failed: {error}")
        return self._replays.get(bucket)
