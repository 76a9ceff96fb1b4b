"""Telling `greenroom rm` that a folder is in use. The OS ends a hold with its process."""

import fcntl
import os
import weakref
from contextlib import suppress
from pathlib import Path

from greenroom.pipeline.package.spec import PipelineSpec


class Hold:
    """Until it is closed or collected. Any number may share a folder; one that is `alone` raises
    BlockingIOError unless it is the only one. A folder that cannot be locked is not held.
    """

    def __init__(self, *folders: Path, alone: bool = False) -> None:
        descriptors: list[int] = []
        self.close = weakref.finalize(self, _close, descriptors)
        for folder in folders:
            try:
                descriptors.append(os.open(folder, os.O_RDONLY))
                fcntl.flock(
                    descriptors[-1], fcntl.LOCK_EX | fcntl.LOCK_NB if alone else fcntl.LOCK_SH
                )
            except BlockingIOError:
                self.close()
                raise
            except OSError:
                continue

    @staticmethod
    def of(*specs: PipelineSpec) -> "Hold":
        """A replica that restarts reads its package and its adapters again."""
        parts = (own for spec in specs for own in (spec, spec.draft, *spec.adapters) if own)
        return Hold(*(part.folder for part in parts))


def _close(descriptors: list[int]) -> None:
    for descriptor in descriptors:
        with suppress(OSError):
            os.close(descriptor)
