"""What the rest of greenroom knows about a back end."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from greenroom.kernels.arrays import Array
from greenroom.kernels.draw import Want
from greenroom.kernels.plan import CacheGroup
from greenroom.pipeline.package.spec import Tensors

MAX_BATCH = 64


class DeclinedError(Exception):
    """The native back end cannot run this graph. The message says why."""


class NoCudaError(Exception):
    """Something that CUDA needs is missing. The message names it."""


@dataclass(frozen=True)
class Engine:
    """What runs a component."""

    backend: str
    device: str
    detail: str
    fallbacks: tuple[str, ...] = ()  # each fast kernel that gave way to a plain one, and why


class ComponentSession(Protocol):
    """Stateless: named tensors in, named tensors out."""

    @property
    def engine(self) -> Engine: ...

    def run(self, feeds: Tensors) -> Tensors: ...


@dataclass(slots=True)
class Chunk:
    """Positions `start` to `end` of the sequence that has this lane.

    `tokens` are the sequence's, from its first. On a decoder that `runs_ahead` they may lack the
    chunk's last, which the step before is drawing.
    `pages` cover the chunk too. They only grow while a sequence has its lane, but one that has slid
    out of its window may become -1.
    `states` are blocks by how many tokens each has seen: that of `start` is read, later ones made.
    `extras` holds routed tensors as [1, tokens, ...] and the request's fixed ones, by port. It also
    has the positions and the last keys, where they are not simply counted.
    """

    lane: int
    tokens: Sequence[int]
    start: int
    end: int
    pages: Mapping[CacheGroup, Sequence[int]]
    states: Mapping[int, int] = field(default_factory=dict)
    extras: Tensors = field(default_factory=dict)
    wants: Sequence[Want] = ()  # of its last rows
    wants_queries: bool = False
    adapter: int = 0  # which of the spec's, counted from 1


class Outcome(NamedTuple):
    """A step that may still be under way."""

    was_captured: bool
    # Waits, and gives a row for each want, as `draw.pick_of` has it. One more step may come first.
    picks: Callable[[], Array]
    # Likewise the final rows: all of a decoder that has an `mtp`, and that head's wanted ones.
    hidden: Callable[[], Array] | None = None
    # Likewise every row of the tensors that an alignment needs, if a chunk wants them.
    queries: Callable[[], Tensors] | None = None


@dataclass(frozen=True)
class Limits:
    context: int  # tokens in a sequence
    chunk: int  # rows of prompts in a step
    pages: int | None = None  # in each group; None: as many as suit `memory`
    memory: int | None = None  # bytes for weights, buffers and blocks; None: a share of the host's
    batch: int = MAX_BATCH
    span: int = 0  # tokens that see each other, and so share a step even if they exceed `chunk`
    sharers: int = 1  # stages on this host, which divide that share of its memory

    @property
    def longest_chunk(self) -> int:
        return max(self.chunk, self.span)

    @property
    def rows(self) -> int:
        return self.longest_chunk + self.batch

    @property
    def wanted(self) -> int:
        """Rows of a step that get logits, each as wide as the vocabulary."""
        return min(self.rows, max(self.batch, MAX_BATCH))


class PipelineDecoderComponent(ABC):
    """Stateful: its blocks never leave it. The caller says what goes into which.

    A step changes no block that it reads, so it can be run again.
    """

    engine: Engine
    limits: Limits
    blocks: Mapping[CacheGroup, int]  # how many each group has
    use_kv = True  # if not, every chunk must start at the sequence's first token
    runs_ahead = False  # a step goes on after `step` has returned, and feeds the next its tokens
    stages = 1  # so many steps can be worked on at once, if none needs another's tokens
    # It holds the every-step components, so generated tokens need no `extras`.
    embeds_tokens = False
    why_eager: str | None = None
    mtp: "PipelineDecoderComponent | None" = None  # its head for multi-token prediction, if in use

    @property
    def page_count(self) -> int:
        return max((count for group, count in self.blocks.items() if group.grows), default=0)

    @abstractmethod
    def step(self, chunks: Sequence[Chunk]) -> Outcome: ...

    @abstractmethod
    def logits(self) -> Array:
        """The last step's, for each of its wants, as float32 on the host."""

    @abstractmethod
    def release(self, lane: int) -> None:
        """The lane's next chunk will be of another sequence."""
