"""Running the service in the foreground, until a signal ends it."""

import logging
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from greenroom.pipeline.errors import InputError, one_line
from greenroom.pipeline.package.holds import Hold
from greenroom.serve.config import ServiceConfig
from greenroom.serve.lineup import Lineup
from greenroom.serve.running import Running

logger = logging.getLogger(__name__)

_ENDINGS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def run(config: ServiceConfig) -> None:
    host, port = config.http.host, config.hosting.port
    if not config.address or not port:  # else the port is on the cluster's head
        port = _checked_port(host, port)  # a mistake should not have to wait for the model
    lineup = Lineup.of(config.models)
    starting = Hold.of(*lineup.specs.values())  # until the drivers hold their own
    with _running(config, lineup, port) as (names, drain):
        starting.close()
        with _first_signal() as ending:
            where = f"http://{_authority(host, port)}"
            print(f"Serving {', '.join(names)} at {where}", file=sys.stderr, flush=True)
            ending.wait()
        if left := drain(config.hosting.drain_seconds):
            logger.warning("%d requests had not ended, and are cut off (see --drain-seconds)", left)


def _running(config: ServiceConfig, lineup: Lineup, port: int) -> AbstractContextManager[Running]:
    if config.in_process:
        from greenroom.serve.in_process import running
    else:
        from greenroom.serve.on_ray import running
    return running(config, lineup, port)


def _checked_port(host: str, port: int) -> int:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        with socket.create_server((host, port), family=family) as trial:
            return int(trial.getsockname()[1])
    except (OSError, TypeError) as error:
        cause = one_line(error).partition(" (while")[0]
        raise InputError(f"cannot listen on {_authority(host, port)}: {cause}") from None


def _authority(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


@contextmanager
def _first_signal() -> Iterator[threading.Event]:
    """A later one is handled as usual, and so ends the draining."""
    ending = threading.Event()
    usual = {number: signal.signal(number, lambda *_: ending.set()) for number in _ENDINGS}
    try:
        yield ending
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)
