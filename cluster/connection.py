"""This process's one connection to Ray, shared by all of its pipelines."""

import logging
import socket
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

import ray

from greenroom.actors.relay import hearing_warnings
from greenroom.cluster.guard import guarded_ray, without_ray_notices
from greenroom.pipeline.errors import InputError, UnavailableError, one_line

logger = logging.getLogger(__name__)

_PATIENCE_SECONDS = 60

_lock = threading.Lock()
_ours = ExitStack()  # undoes the connection, if we made it
_users = 0


@contextmanager
def connected(address: str | None = None, **embedded_options: Any) -> Iterator[None]:
    """Use the Ray that is connected, else join `address`, else start one for as long as needed."""
    global _users
    with _lock:
        if not ray.is_initialized():
            with ExitStack() as stack:
                stack.enter_context(without_ray_notices())
                stack.enter_context(_joined(address) if address else _embedded(embedded_options))
                _ours.push(stack.pop_all())
        elif address not in (None, "auto", current := ray.get_runtime_context().gcs_address):
            if _endpoint(address) != _endpoint(current):
                raise InputError(
                    f"this process is connected to the Ray at {current}, not {address}"
                )
        _users += 1
    try:
        with hearing_warnings():
            yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _ours.close()


def _endpoint(address: str | None) -> tuple[str | None, int | None]:
    try:
        parts = urlsplit(f"//{address}")
        return {"localhost": "127.0.0.1"}.get(parts.hostname or "", parts.hostname), parts.port
    except ValueError:
        return None, None


@contextmanager
def _joined(address: str) -> Iterator[None]:
    host, port = _endpoint(address)
    if address != "auto" and not (host and port):
        raise InputError(f"the address {address!r} is neither HOST:PORT nor 'auto'")
    try:
        if port:  # Ray itself would go on trying for minutes
            socket.create_connection((host, port), timeout=10).close()
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except Exception as error:
        raise UnavailableError(f"cannot join the Ray at {address}: {one_line(error)}") from error
    try:
        yield
    finally:
        ray.shutdown()  # which only disconnects


@contextmanager
def _embedded(options: dict[str, Any]) -> Iterator[None]:
    """Ray's processes die with the thread that started them, so that is a thread of their own."""
    started: Future[None] = Future()
    stop, stopped = threading.Event(), threading.Event()

    def keep() -> None:
        try:
            with guarded_ray(**options):
                started.set_result(None)
                stop.wait()
        except Exception as error:
            if not started.done():
                started.set_exception(UnavailableError(f"Ray did not start: {one_line(error)}"))
        stopped.set()

    threading.Thread(target=keep, name="greenroom-ray", daemon=True).start()
    try:
        started.result()
        yield
    finally:
        stop.set()
        if not started.done():
            logger.warning("stopping Ray, once it has started")
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not stopped.is_set() and time.monotonic() < deadline:
            with suppress(KeyboardInterrupt):  # a second Ctrl-C would leave Ray's agents behind
                stopped.wait(1)
