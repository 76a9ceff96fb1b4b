"""Keeping a false alarm of Ray's from the user.

Ray logs an error when an actor that may restart takes a reference in its constructor, in case the
object is freed before the restart. Ray Data starts every worker so, and keeps the objects. Only a
pool without restarts would avoid the line, and there one lost worker fails the whole dataset.

It comes from C++, straight to standard error, but only once in a process. So it is set off here,
at a known moment, and standard error is left alone while the work runs.
"""

import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import ray

_ALARM = b"has constructor arguments in the object store"
_STDERR = 2
_diverting = threading.Lock()  # a second thread would take the first one's file for the real one


class _Decoy:
    def __init__(self, _: object) -> None: ...


@cache
def spend_false_alarm() -> None:
    nowhere = {"ray.io/node-id": ray.NodeID.from_random().hex()}  # so no process is started
    decoy: Any = ray.remote(_Decoy).options(max_restarts=1, num_cpus=0, label_selector=nowhere)
    reference = ray.put(None)
    with _without_lines_that_hold(_ALARM):
        actor = decoy.remote(reference)
    ray.kill(actor)


@contextmanager
def _without_lines_that_hold(text: bytes) -> Iterator[None]:
    """The others reach standard error at the end of the block."""
    with _diverting, tempfile.TemporaryFile() as held, os.fdopen(os.dup(_STDERR), "wb", 0) as real:
        os.dup2(held.fileno(), _STDERR)
        try:
            yield
        finally:
            os.dup2(real.fileno(), _STDERR)
            held.seek(0)
            with suppress(OSError):  # nobody reads it any more
                real.writelines(line for line in held if text not in line)
