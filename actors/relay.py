"""Warnings and progress, on their way from Ray's unwatched processes to the job's caller.

They take the channel on which Ray publishes errors. That needs no actor and stores nothing, and a
warning outlives its sender. It has only private names, and Ray's version is pinned.
"""

import json
import logging
import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any

import ray
from ray.exceptions import RayError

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
    subscriber = channel.subscribe()

    def listen() -> None:
        with suppress(OSError, RayError):  # Ray has gone
            while ray.is_initialized() and not ended.is_set():
                _, message = subscriber.poll()
                if not message:  # at once and for ever, if the cluster's head has died
                    ended.wait(1)
                elif message["job_id"] == channel.address.binary():
                    kind, sender, number = message["type"].split()
                    if sender == channel.sender:
                        return
                    if kind == _PROGRESS:
                        progress.bar.show(*json.loads(message["error_message"]))
                    else:
                        _log(message["error_message"], sender, int(number))

    with _lock:
        _logged.clear()  # a model that is loaded again has its say again
    thread = threading.Thread(target=listen, name="greenroom-relay", daemon=True)
    thread.start()
    try:
        yield
    finally:
        if ray.is_initialized() and channel.publish(""):  # it arrives behind all earlier ones
            thread.join(_PATIENCE_SECONDS)
        ended.set()
        subscriber.close()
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


class _Channel:
    def __init__(self) -> None:
        self._worker: Any = ray._private.worker.global_worker
        # Not the job's own id, under which Ray would print each message as an error of its own.
        self.address: Any = ray.JobID(bytes(255 - b for b in self._worker.current_job_id.binary()))
        self.sender = secrets.token_hex(8)
        self._numbers = count()

    def subscribe(self) -> Any:
        raylet: Any = ray._raylet
        subscriber = raylet.GcsErrorSubscriber(address=self._worker.gcs_client.address)
        subscriber.subscribe()
        return subscriber

    def publish(self, text: str, kind: str = _WARNING) -> bool:
        key, label = self.address.hex().encode(), f"{kind} {self.sender} {next(self._numbers)}"
        text = text.encode(errors="backslashreplace").decode()  # a file's name need not be UTF-8
        with suppress(OSError, RayError):
            self._worker.gcs_client.publish_error(
                key, label, text, self.address, timeout=_PATIENCE_SECONDS
            )
            return True
        return False


class _Sender(logging.Handler):
    def __init__(self, level: int) -> None:
        super().__init__(level)
        self._channel = _Channel()

    def emit(self, record: logging.LogRecord) -> None:
        self._channel.publish(record.getMessage())

    def report(self, task: str, done: int, total: int) -> None:
        self._channel.publish(json.dumps([task, done, total]), _PROGRESS)
