"""Whose a request is, and what a door can learn about it beside its answer."""

import secrets
import time
from dataclasses import dataclass, field


@dataclass
class Trace:
    """The id names the request in every actor's log. The stages add up to its whole time."""

    id: str = field(default_factory=lambda: secrets.token_hex(8))
    seconds: dict[str, float] = field(default_factory=dict)
    failovers: int = 0
    model: str = ""  # its served name or its adapter's, once a server knows it
    cache_salt: bytes = field(default=b"", repr=False)  # only equal ones share the caches
    _lap_started: float = field(default_factory=time.perf_counter, repr=False)

    def lap(self, stage: str) -> None:
        """Count the time since the last lap as this stage's."""
        now = time.perf_counter()
        self.seconds[stage] = self.seconds.get(stage, 0) + now - self._lap_started
        self._lap_started = now
