"""The thread that turns a decode loop, and takes orders for it between turns."""

import logging
import queue
import threading
from collections.abc import Callable

from greenroom.pipeline.decode.loop import DecodeLoop
from greenroom.pipeline.errors import ReplicaLostError, one_line

logger = logging.getLogger(__name__)

Order = Callable[[DecodeLoop], object]


class LoopThread:
    def __init__(self, loop: DecodeLoop) -> None:
        self._loop = loop
        self._orders: queue.SimpleQueue[Order | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="greenroom-decode", daemon=True)
        self._thread.start()

    def submit(self, order: Order) -> None:
        self._orders.put(order)

    def close(self) -> None:
        self._orders.put(None)
        self._thread.join()

    def _run(self) -> None:
        is_busy = False
        while True:
            try:
                while not (is_busy and self._orders.empty()):
                    if (order := self._orders.get()) is None:
                        return
                    order(self._loop)
                    is_busy = True
                is_busy = self._loop.turn()
            except Exception as error:  # a fault of ours, in no one request: nobody may hang on it
                logger.exception("the decode loop failed")
                for sequence_id, job in list(self._loop.jobs.items()):
                    job.send(ReplicaLostError(f"the decoder failed: {one_line(error)}"))
                    self._loop.cancel(sequence_id)
