"""Warnings and progress, on their way from Ray's unwatched processes to the job's caller."""

import json
import logging
import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count

import ray
from ray.exceptions import RayError

from greenroom.actors.ray_private.core import JobChannel
from greenroom.kernels.weights import progress

logger = logging.getLogger(__name__)

_PATIENCE_SECONDS = 5
_REMEMBERED_WARNINGS = 1000
_WARNING, _PROGRESS = "warning", "progress"

_lock = threading.Lock()
_logged: dict[str, tuple[str, int]] = {}  # each warning's sender, and that sender's count at it


def send_warnings() -> None:
    """For a process of Ray's. Its whole log also goes to standard error, a file among Ray's."""
    ours = logging.getLogger("greenroom")
    if not any(isinstance(handler, _Sender) for handler in ours.handlers):
        file = logging.StreamHandler()
        file.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        ours.addHandler(file)
        ours.addHandler(sender := _Sender(logging.WARNING))
        progress.report = sender.report
        ours.setLevel(logging.INFO)
        ours.propagate = False


@contextmanager
def hearing_warnings() -> Iterator[None]:
    """Logs in this process what the job's others warn of, up to the end of the block."""
    channel, ended = _Channel(), threading.Event()
    channel.subscribe()

    def listen() -> None:
        with suppress(OSError, RayError):  # Ray has gone
            while ray.is_initialized() and not ended.is_set():
                if not (message := channel.receive()):
                    ended.wait(1)
                    continue
                label, text = message
                kind, sender, number = label.split()
                if sender == channel.sender:
                    return
                if kind == _PROGRESS:
                    progress.bar.show(*json.loads(text))
                else:
                    _log(text, sender, int(number))

    with _lock:
        _logged.clear()  # a model that is loaded again has its say again
    thread = threading.Thread(target=listen, name="greenroom-relay", daemon=True)
    thread.start()
    try:
        yield
    finally:
        if ray.is_initialized() and channel.send(""):  # it arrives behind all earlier ones
            thread.join(_PATIENCE_SECONDS)
        ended.set()
        channel.close()
        progress.bar.close()  # a process that died has left its task unfinished


def _log(warning: str, sender: str, number: int) -> None:
    """Once, though several blocks listen and several replicas say the same."""
    with _lock:
        first_sender, last_number = _logged.get(warning, (sender, -1))
        if warning and sender == first_sender and number > last_number:
            _logged[warning] = sender, number
            logger.warning("%s", warning)
        if len(_logged) > _REMEMBERED_WARNINGS:
            del _logged[next(iter(_logged))]


class _Channel(JobChannel):
    """Labels each message with its kind, its sender and its number."""

    def __init__(self) -> None:
        super().__init__()
        self.sender = secrets.token_hex(8)
        self._numbers = count()

    def send(self, text: str, kind: str = _WARNING) -> bool:
        text = text.encode(errors="backslashreplace").decode()  # a file's name need not be UTF-8
        return self.publish(f"{kind} {self.sender} {next(self._numbers)}", text, _PATIENCE_SECONDS)


class _Sender(logging.Handler):
    def __init__(self, level: int) -> None:
        super().__init__(level)
        self._channel = _Channel()

    def emit(self, record: logging.LogRecord) -> None:
        self._channel.send(record.getMessage())

    def report(self, task: str, done: int, total: int) -> None:
        self._channel.send(json.dumps([task, done, total]), _PROGRESS)
