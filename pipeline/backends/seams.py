"""What the rest of greenroom knows about a back end."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Protocol

from greenroom.kernels.arrays import Array
from greenroom.kernels.draw import Draw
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


class ComponentSession(Protocol):
    """Stateless: named tensors in, named tensors out."""

    @property
    def engine(self) -> Engine: ...

    def run(self, feeds: Tensors) -> Tensors: ...


class Logits(Enum):
    NONE = auto()
    LAST = auto()
    ALL = auto()


@dataclass(slots=True)
class Chunk:
    """The next tokens of one sequence.

    `extras` holds routed tensors as [1, tokens, ...] and the request's fixed ones, by port.
    `pages` covers the chunk too; a page that has slid out of every window is -1.
    `draw` is the temperature and key for drawing where the logits are.
    """

    sequence: int
    input_tokens: Sequence[int]
    past_len: int
    pages: Sequence[int]
    extras: Tensors = field(default_factory=dict)
    logits: Logits = Logits.LAST
    draw: Draw = Draw()  # noqa: RUF009  (a tuple)


# Picks from one row of logits on the host, for what a plain draw cannot express.
Picker = Callable[[Array], int]


@dataclass(frozen=True)
class Limits:
    context: int  # tokens in a sequence
    chunk: int  # tokens in a chunk
    pages: int | None = None  # None: as many as suit `memory`
    memory: int | None = None  # bytes for weights, buffers and pages; None: a share of the host's
    batch: int = MAX_BATCH


class PipelineDecoderComponent(ABC):
    """Stateful: its KV never leaves it."""

    engine: Engine
    limits: Limits
    page_count: int
    use_kv: bool  # if not, every chunk must start at the sequence's first token
    # Pages hold all of a sequence's state, so it can start from, or go back to, any position.
    resumes_from_pages = True
    # A step that fails can be repeated for each of its sequences alone.
    repeats_safely = True
    sliding_window: int | None  # the widest of the layers'; None if any layer sees everything
    sink_tokens: int
    # It holds the every-step components, so generated tokens need no `extras`.
    embeds_tokens = False
    why_eager: str | None = None

    @abstractmethod
    def step(self, chunks: Sequence[Chunk]) -> bool:
        """Advance each sequence by its chunk, and tell whether that was a captured step."""

    @abstractmethod
    def next_token_logits(self) -> Array:
        """The rows that the step's chunks asked for, in order, as float32 on the host."""

    @abstractmethod
    def sample(self, settings: Sequence[Picker | None]) -> list[int]:
        """A token for each chunk that asked for logits: by its picker, or else by its `draw`."""

    def mirror_last_present_kv(self) -> None:  # noqa: B027  (pages written in place need nothing)
        """Copy the step's new KV into its pages."""

    @abstractmethod
    def retained_kv_len(self, sequence: int) -> int:
        """How many of the sequence's positions it has been advanced through."""

    @abstractmethod
    def rewind(self, sequence: int, length: int) -> None:
        """Forget the positions from `length` on."""

    def reset(self, sequence: int) -> None:
        self.rewind(sequence, 0)
