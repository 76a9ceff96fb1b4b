"""What every way of marking thoughts provides."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from enum import Enum, auto

ANY_TOKENS = "<[*]>*"

# One that is left open is not searched again and again.
_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"?')


class ThoughtStage(Enum):
    """How far the thinking is where the prompt ends."""

    AHEAD = auto()  # the model may open a thought
    OPEN = auto()
    OVER = auto()


class ThoughtReader(ABC):
    """Follows one answer. Each method returns what is meant for the user, and keeps the rest."""

    def __init__(self) -> None:
        self.is_thinking = False
        self.markers: Mapping[int, str] = {}  # the tokens that are now for `mark`, by id
        self._thoughts = ""

    @abstractmethod
    def read(self, text: str) -> str: ...

    @abstractmethod
    def mark(self, marker: str) -> str: ...

    @abstractmethod
    def finish(self) -> str: ...

    def take_thoughts(self) -> str:
        thoughts, self._thoughts = self._thoughts, ""
        return thoughts


class Thinking(ABC):
    """One model's way."""

    is_expected = True  # if not, its tokenizer has the markers, but its template knows none
    closing: str  # the answer follows this

    @abstractmethod
    def stage(self, prompt: str, begun: str) -> ThoughtStage:
        """`begun` is the end of the prompt that the caller wrote as the start of the answer."""

    @abstractmethod
    def reader(self, stage: ThoughtStage) -> ThoughtReader | None: ...

    @abstractmethod
    def grammar(
        self, answer: str | None, stage: ThoughtStage, budget: int | None, ends: Collection[int]
    ) -> str | None:
        """Thoughts of at most `budget` tokens, none of them among the `ends` of a turn, and then
        what the grammar `answer` allows, or else anything.
        """


def tokens_but(excluded: Collection[int], most: int | None) -> str:
    """In llguidance's Lark. Unlike a regex, it takes special tokens and broken characters too."""
    if most == 0:
        return ""
    times = "*" if most is None else f"{{0,{most}}}"
    return f"<[^{','.join(map(str, sorted(excluded)))}]>{times}"


def as_rule(name: str, grammar: str) -> str:
    """Its names, and what it ignores, stay its own."""
    return f"{name}: %lark {{\n{grammar}\n}}"


def names_token(grammar: str, spelling: str, token: int) -> bool:
    """As a symbol, and not within a string, such as a schema's description."""
    symbols = _STRING.sub("", grammar)
    return spelling in symbols or f"<[{token}]>" in symbols
