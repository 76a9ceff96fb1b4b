"""Threads for each model, so that its prompts and pictures never wait behind another's."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_chosen: ContextVar[ThreadPoolExecutor | None] = ContextVar("threads", default=None)


def use_threads(threads: ThreadPoolExecutor) -> None:
    """For `asyncio.to_thread` in this task, and in all that it starts."""
    _chosen.set(threads)


def let_tasks_choose_threads() -> None:
    asyncio.get_running_loop().set_default_executor(_Dispatcher())


class _Dispatcher(ThreadPoolExecutor):
    def submit(self, work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        submit = threads.submit if (threads := _chosen.get()) else super().submit
        return submit(work, *args, **kwargs)
