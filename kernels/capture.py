"""Captured steps: one recording for each bucket of sizes, replayed over fixed buffers."""

import logging

from greenroom.kernels.executor import Executor, Replay
from greenroom.kernels.step import Extent

logger = logging.getLogger(__name__)


class CaptureError(RuntimeError):
    """The target could not record a step. The eager path still works."""


class CapturedStep:
    """Runs a plan step after step: by replay if it can, else eagerly."""

    def __init__(self, executor: Executor, *, capture: bool) -> None:
        self._executor = executor
        self._ops = executor.plan.step
        self._replays: dict[Extent, Replay] = {}
        self.why_eager: str | None = None if capture else "capture is switched off"

    def __call__(self, extent: Extent, *, eagerly: bool = False) -> bool:
        """Run the step that has begun, and tell whether that was a replay."""
        bucket = None if eagerly else self._executor.bucket(extent)
        if replay := bucket and self._replay_for(bucket):
            replay(extent)
        else:
            self._executor.run(self._ops, extent)
        return replay is not None

    def fall_back(self, reason: str) -> None:
        logger.warning("decode steps run eagerly: %s", reason)
        self.why_eager = reason
        self._replays.clear()

    def _replay_for(self, bucket: Extent) -> Replay | None:
        if bucket not in self._replays and self.why_eager is None:
            try:
                self._replays[bucket] = self._executor.capture(self._ops, bucket)
            except CaptureError as error:
                self.fall_back(f"capture failed: {error}")
        return self._replays.get(bucket)
