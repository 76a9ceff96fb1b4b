"""Ray keeps an actor's log from the user, so its warnings at load travel back to the driver."""

import logging
from collections.abc import Callable
from logging.handlers import BufferingHandler

from greenroom.actors import wire
from greenroom.pipeline.options import EngineOptions


def with_warnings(open_actor: Callable[[], wire.Message], options: EngineOptions) -> bytes:
    """What the actor says of itself, and under `warnings` what it logged meanwhile."""
    handler, logger = BufferingHandler(capacity=1000), logging.getLogger("greenroom")
    handler.setLevel(logging.WARNING)
    if not options.in_process:  # there the log is the user's own already
        logger.addHandler(handler)
    try:
        description = open_actor()
    finally:
        logger.removeHandler(handler)
    return wire.pack(description | {"warnings": [record.getMessage() for record in handler.buffer]})
