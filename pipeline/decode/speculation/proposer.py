"""What a source of drafts provides, and how it learns what they are worth."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from greenroom.kernels.arrays import Array
from greenroom.pipeline.decode.job import Job

MAX_DEPTH = 15
_PRIOR_WEIGHT, _MEMORY = 3, 0.97


@dataclass
class Draft:
    tokens: list[int] = field(default_factory=list)
    chances: list[float] = field(default_factory=list)  # that a token and all before it are kept

    @property
    def chance(self) -> float:
        """That all of it is kept."""
        return self.chances[-1] if self.chances else 1

    def before(self, unwanted: Collection[int]) -> "Draft":
        end = next((n for n, token in enumerate(self.tokens) if token in unwanted), None)
        return self if end is None else Draft(self.tokens[:end], self.chances[:end])

    def append(self, token: int, chance: float) -> None:
        """`chance` is the token's own, if those before it are right."""
        self.chances.append(self.chance * chance)
        self.tokens.append(token)


class Price(NamedTuple):
    """Of the step that is being planned."""

    answers: int
    seconds: float  # without drafts
    row_seconds: float  # that each drafted token adds

    @property
    def least_chance(self) -> float:
        """Below this, a drafted token slows the step by more than it can gain."""
        return self.answers * self.row_seconds / self.seconds


class Proposer(ABC):
    """A wrong draft costs time, and never changes a token."""

    @abstractmethod
    def promise(self, job: Job) -> float:
        """The chance that its first token would be kept. It is asked at each step, so is quick."""

    @abstractmethod
    def propose(self, jobs: Sequence[Job], price: Price) -> list[Draft]:
        """For each job, of what follows its tokens."""

    @abstractmethod
    def forget(self, job: Job) -> None:
        """It has ended."""

    def observe(self, job: Job, start: int, hidden: Array) -> None:  # noqa: B027
        """The decoder's final rows from this position on, once they are kept, if it gives them."""


class Odds:
    """How often each kind of guess has been right of late, in one answer."""

    def __init__(self) -> None:
        self._counts: dict[Hashable, tuple[float, float]] = {}

    def of(self, kind: Hashable, prior: float) -> float:
        right, tried = self._counts.get(kind, (0, 0))
        return (right + _PRIOR_WEIGHT * prior) / (tried + _PRIOR_WEIGHT)

    def note(self, kind: Hashable, is_right: bool) -> None:
        right, tried = self._counts.get(kind, (0, 0))
        self._counts[kind] = _MEMORY * right + is_right, _MEMORY * tried + 1

    def fade(self, kind: Hashable) -> None:
        """Towards the prior, so that a kind of guess that has failed is tried again some day."""
        right, tried = self._counts.get(kind, (0, 0))
        self._counts[kind] = _MEMORY * right, _MEMORY * tried
