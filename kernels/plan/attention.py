"""Attention, and what prepares its queries, keys and values."""

import math
from dataclasses import dataclass

from greenroom.kernels.plan.operands import Constant, Norm, Rows, require

MAX_HEAD_SIZE = 512


def _check_rotary(cos: Rows | None, sin: Rows | None, head_size: int) -> None:
    require((cos and cos.width) == (sin and sin.width), "the cosines do not match the sines")
    require(not cos or 2 * cos.width <= head_size, "rotary is wider than a head")


@dataclass(frozen=True, eq=False)
class Cache:
    """One layer's keys and values, in pages. The layout inside a page is the target's own.

    With a `length` it holds that many of an encoder's frames, and every query sees them all.
    """

    heads: int
    head_size: int
    length: int | None = None

    def __post_init__(self) -> None:
        require(self.heads > 0, "there are no KV heads")
        require(0 < self.head_size <= MAX_HEAD_SIZE, f"head sizes go up to {MAX_HEAD_SIZE}")
        require(self.length is None or self.length > 0, "there are no keys")

    @property
    def width(self) -> int:
        return self.heads * self.head_size


@dataclass(frozen=True, eq=False)
class Rotate:
    """Normalise each head, and turn each pair of its columns by the row's angle for that pair.

    A head's columns past the pairs do not rotate.
    """

    x: Rows
    cos: Rows
    sin: Rows
    head_size: int
    out: Rows
    interleaved: bool = False
    norm: Norm | None = None

    def __post_init__(self) -> None:
        _check_rotary(self.cos, self.sin, self.head_size)
        require(self.x.width % self.head_size == 0, "the input does not fit its heads")
        require(self.x.width == self.out.width, "the output's width does not match")
        require(not self.norm or self.norm.size == self.head_size, "bad head norm")


@dataclass(frozen=True, eq=False)
class AppendKV:
    """Prepare q and k as Rotate does, write k and v into the row's page, and leave q in `out`."""

    q: Rows
    k: Rows
    v: Rows
    cache: Cache
    out: Rows
    cos: Rows | None = None
    sin: Rows | None = None
    interleaved: bool = False
    q_norm: Norm | None = None
    k_norm: Norm | None = None

    def __post_init__(self) -> None:
        size = self.cache.head_size
        require(self.k.width == self.v.width == self.cache.width, "K or V does not fit its heads")
        require(self.q.width % self.cache.width == 0, "the query heads do not share KV evenly")
        require(self.q.width == self.out.width, "the output's width does not match")
        _check_rotary(self.cos, self.sin, size)
        require(all(n.size == size for n in (self.q_norm, self.k_norm) if n), "bad head norm")


@dataclass(frozen=True, eq=False)
class Attend:
    """Attention over the row's range of keys.

    With a window, position p sees of them only the first `sinks` and those after p - window.
    If it `is_causal` it sees none after p, though the range may reach further for other layers.
    With a `softcap` c, a scaled score s becomes c * tanh(s / c).
    `sink_scores` gives each query head one more score in its softmax, whose value is zero.
    """

    q: Rows
    cache: Cache
    scale: float
    out: Rows
    window: int | None = None
    sinks: int = 0
    softcap: float = 0
    is_causal: bool = False
    sink_scores: Constant | None = None

    def __post_init__(self) -> None:
        require(self.q.width % self.cache.width == 0, "the query heads do not share KV evenly")
        require(self.q.width == self.out.width, "the output's width does not match")
        require(math.isfinite(self.scale), "the scale is not finite")
        require((self.window is None or self.window > 0) and self.sinks >= 0, "bad window")
        require(not (self.window and self.cache.length), "only causal attention has a window")
        require(0 <= self.softcap < math.inf, "bad soft cap")
        heads = self.q.width // self.cache.head_size
        require(not self.sink_scores or self.sink_scores.shape == (heads,), "bad head sinks")

    @property
    def group(self) -> int:
        """How many query heads share a KV head."""
        return self.q.width // self.cache.width
