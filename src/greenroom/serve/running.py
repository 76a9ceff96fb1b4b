"""A service that has started, in this process or on Ray."""

from collections.abc import Callable
from typing import NamedTuple


class Running(NamedTuple):
    names: list[str]  # of the models that have loaded
    # Takes no more requests, waits so many seconds for those under way, and counts those left.
    drain: Callable[[float], int]
