"""What became of a row."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Outcome:
    text: str | None = None
    reasoning: str | None = None
    finish_reason: str | None = None  # None if the model gave no answer
    error: str | None = None
    value: Any = None  # the text, parsed under a JSON Schema
    segments: list[dict[str, Any]] | None = None  # of a recording, if they were asked for
    status: int | None = None  # with `body`, the response to a line in OpenAI's format
    body: dict[str, Any] | None = None
    tokens: int = 0
    started: float | None = None  # seconds since the epoch
    is_outage: bool = False  # the error is the cluster's, not the row's
