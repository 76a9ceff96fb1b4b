"""The one retry path: a request that loses a replica starts again, from its tokens so far."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable
from contextlib import AsyncExitStack, aclosing

from greenroom.actors.driver.trace import Trace
from greenroom.pipeline.errors import GreenroomError, ReplicaLostError, TensorsLostError
from greenroom.pipeline.results import Piece

logger = logging.getLogger(__name__)

MAX_LOSSES = 3  # in a row
CLEARING_TOKENS = 32  # a request that gets this much further was not what killed its replica


class Failover:
    """A request that kills replicas takes its neighbours along, and they all look alike.

    So those with one life left run one at a time, each until it is cleared, and only the culprit
    loses its last.
    """

    def __init__(self) -> None:
        self._trial = asyncio.Lock()

    async def run(
        self, attempt: Callable[[], AsyncGenerator[Piece]], trace: Trace
    ) -> AsyncGenerator[Piece]:
        losses = 0
        while True:
            try:
                async with AsyncExitStack() as trial, aclosing(attempt()) as pieces:
                    if losses == MAX_LOSSES - 1:
                        await trial.enter_async_context(self._trial)
                    tokens = 0
                    async for piece in pieces:
                        tokens += len(piece.tokens)
                        if losses and tokens >= CLEARING_TOKENS:
                            losses = 0
                            await trial.aclose()
                        yield piece
                return
            except (ReplicaLostError, TensorsLostError) as error:
                losses += 1
                if losses == MAX_LOSSES:
                    problem = f"{MAX_LOSSES} replicas in a row were lost on this request"
                    logger.warning("request %s: given up: %s", trace.id, problem)
                    raise GreenroomError(f"{problem}; the last: {error}") from error
                trace.failovers += 1
                logger.info("request %s: starting again, as %s", trace.id, error)
