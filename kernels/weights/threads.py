"""Work on several threads, whose results are too large to hold at once."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


def results_in_order(tasks: Iterable[Callable[[], T]], threads: int) -> Iterator[T]:
    """Only two tasks a thread are drawn ahead of the result that is awaited."""
    pending: deque[Future[T]] = deque()
    pool = ThreadPoolExecutor(threads, thread_name_prefix="greenroom-packing")
    try:
        for task in tasks:
            pending.append(pool.submit(task))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
