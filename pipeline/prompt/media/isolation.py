"""Running a decoder in a process of its own, so that a file which crashes it harms nothing else.

Starting Python for each file would take longer than decoding it, and a process with threads cannot
safely fork. So a nursery starts on first use, imports each decoder once, and forks for every file.
multiprocessing's fork server would do, but that it runs the user's script again in each child.

The child reads its file through the caller, so that may be in memory, on disk or in a store.
"""

import atexit
import io
import os
import resource
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import IO, Concatenate, ParamSpec, TypeVar

from greenroom.pipeline.errors import InputError, UnavailableError, one_line
from greenroom.pipeline.prompt.media.recordings import Cursor

MAX_BUSY_SECONDS = 30.0  # of processor time, for one item
MAX_SILENT_SECONDS = 120.0  # a deadlock takes none of that
MAX_DECODER_BYTES = 4 << 30

P = ParamSpec("P")
T = TypeVar("T")


def isolated(
    decoder: Callable[Concatenate[IO[bytes], str, P], Iterator[T]],
    file: IO[bytes],
    name: str,
    *args: P.args,
    **kwargs: P.kwargs,
) -> Generator[T]:
    """What `decoder(file, name, ...)` yields. However that fails, the error is an `InputError`."""
    child, pid = _nursery.fork(decoder)
    with child:
        with suppress(EOFError, ConnectionError):
            child.send((file.seek(0, os.SEEK_END), MAX_BUSY_SECONDS, (name, *args), kwargs))
            while child.poll(MAX_SILENT_SECONDS):
                match child.recv():
                    case "read", offset, count:
                        file.seek(offset)
                        child.send_bytes(file.read(count))
                    case "yield", item:
                        yield item
                    case "raise", message:
                        raise InputError(message)
                    case _:
                        return
            os.kill(pid, signal.SIGKILL)
        raise InputError(f"{name} crashed its decoder, or stalled it for {MAX_BUSY_SECONDS:g} s")


class _Nursery:
    """It ends when its door closes, and so with this process, however that ends."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._door: socket.socket
        self._process: subprocess.Popen[bytes] | None = None

    def fork(self, decoder: Callable[..., object]) -> tuple[Connection, int]:
        try:
            ours, theirs = socket.socketpair()
            ours.setblocking(True)  # whatever the program's default timeout
            child = Connection(ours.detach())
            with theirs, self._lock:
                child.send(decoder)
                if self._process is None or self._process.poll() is not None:
                    self._start()
                socket.send_fds(self._door, [b"."], [theirs.fileno()])
            pid = child.recv()  # from here on, a failure is the file's doing
        except (OSError, EOFError) as error:
            raise UnavailableError(f"cannot start a decoder: {one_line(error)}") from error
        return child, pid

    def close(self) -> None:
        if self._process:
            self._door.close()
            with suppress(subprocess.TimeoutExpired):  # a fork of ours may hold the door open
                self._process.wait(1)

    def _start(self) -> None:
        self.close()
        self._door, inside = socket.socketpair()
        settings = {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OPENBLAS_NUM_THREADS": "1"}
        with inside:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=inside.fileno(),
                stdout=subprocess.DEVNULL,
                env=os.environ | settings,
                start_new_session=True,  # out of Ctrl-C's reach
            )


_nursery = _Nursery()
atexit.register(_nursery.close)


def _run_nursery() -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # children then need no reaping
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # it is lower already
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_DECODER_BYTES, MAX_DECODER_BYTES))
    door = socket.socket(fileno=sys.stdin.fileno())
    door.setblocking(True)
    while descriptors := socket.recv_fds(door, 1, 1)[1]:
        os.set_blocking(descriptors[0], True)
        with Connection(descriptors[0]) as caller, suppress(OSError):
            decoder = caller.recv()  # which imports it
            if not os.fork():
                try:
                    door.close()
                    _run_decoder(decoder, caller)
                finally:
                    os._exit(0)
    os.killpg(0, signal.SIGKILL)  # with any child that is stuck


def _run_decoder(decoder: Callable[..., Iterator[object]], caller: Connection) -> None:
    caller.send(os.getpid())
    size, seconds, (name, *args), kwargs = caller.recv()

    def read_at(offset: int, count: int) -> bytes:
        caller.send(("read", offset, count))
        return caller.recv_bytes()

    file = io.BufferedReader(Cursor(read_at, size))
    try:
        signal.setitimer(signal.ITIMER_PROF, seconds)  # its signal ends the process
        for item in decoder(file, name, *args, **kwargs):
            caller.send(("yield", item))
            signal.setitimer(signal.ITIMER_PROF, seconds)
        caller.send("return")
    except InputError as error:
        caller.send(("raise", str(error)))
    except Exception as error:  # the decoders raise many kinds
        caller.send(("raise", f"{name} is damaged: {one_line(error)}"))


if __name__ == "__main__":
    _run_nursery()
