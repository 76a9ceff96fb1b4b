"""The heads whose attention to an encoder's frames tells where each token comes from."""

from dataclasses import dataclass
from typing import NamedTuple


class Head(NamedTuple):
    queries: str  # a tensor inside the decoder's graph: [batch, tokens, heads * size]
    keys: str  # one of its inputs: [batch, heads, frames, size]
    number: int
    scale: float


@dataclass(frozen=True)
class Alignment:
    heads: tuple[Head, ...]
    head_size: int
    median_width: int  # in frames

    @property
    def queries(self) -> list[str]:
        return list(dict.fromkeys(head.queries for head in self.heads))
