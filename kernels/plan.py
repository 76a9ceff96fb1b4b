"""A plan: a flat list of operations over token-major float32 rows.

Every operation writes one buffer, `out`, that no other operation writes. Token ids, counts and
truth values are rows too: float32 holds them exactly below 2**24.

Each operation checks its shapes when it is built, so a target can trust them.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from greenroom.kernels.blocks import Quantized

Array = NDArray[Any]

PAGE_TOKENS = 32
MAX_HEAD_SIZE = 512
# The order is the kernels' numbering, here and in MAP_ARITY.
WEIGHT_DTYPES = (np.dtype(np.float32), np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16))
MAP_ARITY = {
    "copy": 1,
    "sigmoid": 1,
    "silu": 1,
    "add": 2,
    "sub": 2,
    "mul": 2,
    "div": 2,
    "equal": 2,
    "where": 3,
    "gelu": 1,
    "gelu_tanh": 1,
    "tanh": 1,
    "softplus": 1,
    "max": 2,
    "min": 2,
}
ACTIVATIONS = (None, "silu", "gelu", "gelu_tanh")


class PlanError(ValueError):
    """The operands do not fit the operation."""


def require(condition: object, problem: str) -> None:
    if not condition:
        raise PlanError(problem)


@dataclass(frozen=True, eq=False)
class Buffer:
    """One row of `width` numbers for each token of a step."""

    width: int

    def __post_init__(self) -> None:
        require(self.width > 0, "a tensor is empty")


@dataclass(frozen=True)
class Rows:
    """Some adjacent columns of a buffer."""

    buffer: Buffer
    offset: int
    width: int

    @staticmethod
    def new(width: int) -> "Rows":
        return Rows(Buffer(width), 0, width)

    def columns(self, offset: int, width: int) -> "Rows":
        require(offset >= 0 and 0 < width <= self.width - offset, "a slice leaves its tensor")
        return Rows(self.buffer, self.offset + offset, width)


@dataclass(frozen=True, eq=False)
class Constant:
    """An array known before the step. Within a package, equal names mean equal content.

    One that came with a request has no name, and is never cached.
    """

    name: str | None
    array: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    @property
    def nbytes(self) -> int:
        return self.array.nbytes


Weight = Constant | Quantized


def format_of(weight: Weight) -> str:
    """How its numbers are stored: "float32", "float16", "bfloat16", "int8" or "int4"."""
    if isinstance(weight, Quantized):
        require(weight.bits in (4, 8), f"{weight.bits}-bit weights are not supported")
        return f"int{weight.bits}"
    require(weight.array.dtype in WEIGHT_DTYPES, f"{weight.array.dtype} weights are not supported")
    return str(weight.array.dtype.name)


@dataclass(frozen=True)
class Norm:
    """RMS normalisation of each run of `len(weight)` columns; when `centered`, layer norm."""

    weight: Constant
    epsilon: float
    centered: bool = False
    bias: Constant | None = None

    def __post_init__(self) -> None:
        require(self.weight.array.ndim == 1 and self.size, "the norm's weight is not a vector")
        require(self.epsilon >= 0, "the norm's epsilon is negative")
        require(not self.bias or self.bias.shape == self.weight.shape, "bad bias for the norm")

    @property
    def size(self) -> int:
        return self.weight.array.size


@dataclass(frozen=True)
class Rotary:
    """Tables of [positions, pairs]. A head's columns past the pairs do not rotate."""

    cos: Constant
    sin: Constant
    interleaved: bool = False

    def __post_init__(self) -> None:
        cos, sin = self.cos.array, self.sin.array
        require(cos.ndim == 2 and cos.size and cos.shape == sin.shape, "bad rotary tables")

    @property
    def positions(self) -> int:
        return len(self.cos.array)

    @property
    def pairs(self) -> int:
        return int(self.cos.array.shape[1])


@dataclass(frozen=True, eq=False)
class Cache:
    """One layer's keys and values, in pages. The layout inside a page is the target's own.

    With a `length` it takes no pages from the pool: each slot has room for that many positions,
    and a query sees them all. That serves encoders and cross attention.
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
class Linear:
    """out = activation(norm(x) @ weights + bias) + residual; [in, out] weights side by side.

    When `gated` there are two weights and no bias: activation(x @ first) * (x @ second).
    """

    x: Rows
    weights: tuple[Weight, ...]
    out: Rows
    norm: Norm | None = None
    bias: Constant | None = None
    residual: Rows | None = None
    gated: bool = False
    activation: str | None = None

    def __post_init__(self) -> None:
        shapes = [weight.shape for weight in self.weights]
        require(all(len(s) == 2 and s[0] == self.x.width for s in shapes), "shapes do not match")
        require(len(set(map(format_of, self.weights))) == 1, "the weights' types differ")
        require(self.activation in ACTIVATIONS, f"{self.activation} cannot follow a product")
        require(not self.gated or (self.activation and not self.bias), "bad gate")
        widths = [shape[1] for shape in shapes]
        fits = widths == [self.out.width] * 2 if self.gated else sum(widths) == self.out.width
        require(fits, "the output's width does not match")
        require(not self.norm or self.norm.size == self.x.width, "the norm does not span the row")
        require(not self.bias or self.bias.array.shape == (self.out.width,), "bad bias")
        require(not self.residual or self.residual.width == self.out.width, "bad residual")

    @property
    def format(self) -> str:
        return format_of(self.weights[0])


@dataclass(frozen=True, eq=False)
class Normalize:
    x: Rows
    norm: Norm
    out: Rows

    def __post_init__(self) -> None:
        require(self.x.width == self.out.width, "the output's width does not match")
        require(self.x.width % self.norm.size == 0, "the norm's weight does not fit the row")


@dataclass(frozen=True, eq=False)
class Map:
    """An elementwise function. A constant is one row for all; a width of 1 is broadcast."""

    function: str
    args: tuple[Rows | Constant, ...]
    out: Rows

    def __post_init__(self) -> None:
        require(MAP_ARITY[self.function] == len(self.args), "wrong number of operands")
        widths = {arg.width if isinstance(arg, Rows) else arg.array.size for arg in self.args}
        require(widths <= {1, self.out.width}, "the operands do not broadcast")


@dataclass(frozen=True, eq=False)
class Gather:
    """out = table[index]. A negative index counts from the end; one outside gives NaN."""

    table: Weight
    index: Rows
    out: Rows

    def __post_init__(self) -> None:
        require(self.shape[1:] == (self.out.width,), "the table is not a matrix")
        require(self.format and self.index.width == 1, "a token has several indices")

    @property
    def shape(self) -> tuple[int, ...]:
        """[entries, width]"""
        return self.table.shape[::-1] if isinstance(self.table, Quantized) else self.table.shape

    @property
    def format(self) -> str:
        return format_of(self.table)


@dataclass(frozen=True, eq=False)
class Select:
    """out = x[columns]"""

    x: Rows
    columns: tuple[int, ...]
    out: Rows

    def __post_init__(self) -> None:
        require(len(self.columns) == self.out.width, "the output's width does not match")
        require(0 <= min(self.columns) <= max(self.columns) < self.x.width, "no such column")


@dataclass(frozen=True, eq=False)
class Rotate:
    """Normalise each head and rotate it by the row's own angles, as AppendKV does by position."""

    x: Rows
    cos: Rows
    sin: Rows
    head_size: int
    out: Rows
    interleaved: bool = False
    norm: Norm | None = None

    def __post_init__(self) -> None:
        require(self.cos.width == self.sin.width, "bad rotary tables")
        require(2 * self.cos.width <= self.head_size, "rotary is wider than a head")
        require(self.x.width % self.head_size == 0, "the input does not fit its heads")
        require(self.x.width == self.out.width, "the output's width does not match")
        require(not self.norm or self.norm.size == self.head_size, "bad head norm")


@dataclass(frozen=True, eq=False)
class CumSum:
    """The running total over each sequence's rows in this step."""

    x: Rows
    out: Rows

    def __post_init__(self) -> None:
        require(self.x.width == self.out.width == 1, "only one number a token can be summed")


@dataclass(frozen=True, eq=False)
class AppendKV:
    """Normalise and rotate q and k, write k and v into the row's page, and leave q in `out`."""

    q: Rows
    k: Rows
    v: Rows
    cache: Cache
    out: Rows
    rotary: Rotary | None = None
    q_norm: Norm | None = None
    k_norm: Norm | None = None

    def __post_init__(self) -> None:
        size = self.cache.head_size
        require(self.k.width == self.v.width == self.cache.width, "K or V does not fit its heads")
        require(self.q.width % self.cache.width == 0, "the query heads do not share KV evenly")
        require(self.q.width == self.out.width, "the output's width does not match")
        require(not self.rotary or 2 * self.rotary.pairs <= size, "rotary is wider than a head")
        require(all(n.size == size for n in (self.q_norm, self.k_norm) if n), "bad head norm")


@dataclass(frozen=True, eq=False)
class Attend:
    """Causal attention over the row's pages.

    With a window, position p sees the first `sinks` positions and p - window + 1 to p.
    With a `softcap` c, a scaled score s becomes c * tanh(s / c).
    """

    q: Rows
    cache: Cache
    scale: float
    out: Rows
    window: int | None = None
    sinks: int = 0
    softcap: float = 0

    def __post_init__(self) -> None:
        require(self.q.width % self.cache.width == 0, "the query heads do not share KV evenly")
        require(self.q.width == self.out.width, "the output's width does not match")
        require(math.isfinite(self.scale), "the scale is not finite")
        require((self.window is None or self.window > 0) and self.sinks >= 0, "bad window")
        require(not (self.window and self.cache.length), "only causal attention has a window")
        require(0 <= self.softcap < math.inf, "bad soft cap")

    @property
    def group(self) -> int:
        """How many query heads share a KV head."""
        return self.q.width // self.cache.width


@dataclass(frozen=True, eq=False)
class Convolve:
    """Each column's causal convolution over its sequence, with a [taps, columns] weight.

    The last tap meets the row itself. The slot keeps earlier rows; those before position 0 are 0.
    """

    x: Rows
    weight: Constant
    out: Rows
    bias: Constant | None = None
    silu: bool = False

    def __post_init__(self) -> None:
        require(self.weight.shape[1:] == (self.x.width,) and self.taps > 1, "bad weight")
        require(not self.bias or self.bias.shape == (self.x.width,), "bad bias")
        require(self.x.width == self.out.width, "the output's width does not match")

    @property
    def taps(self) -> int:
        return self.weight.shape[0]

    @property
    def state_size(self) -> int:
        return (self.taps - 1) * self.x.width


@dataclass(frozen=True)
class Gates:
    """decay becomes scale * softplus(decay + bias), and beta becomes sigmoid(beta)."""

    bias: Constant
    scale: Constant


@dataclass(frozen=True, eq=False)
class DeltaRule:
    """Gated linear attention. The slot keeps a matrix S for each head, which is 0 at position 0.

        S *= exp(decay);  S += outer(k, beta * (v - k @ S));  out = scale * q @ S

    `decay` and `beta` have one number a head. Adjacent heads may share q and k. The norms are each
    of one head, and the result is multiplied by silu(out_gate) last.
    """

    q: Rows
    k: Rows
    v: Rows
    decay: Rows
    beta: Rows
    key_size: int
    scale: float
    out: Rows
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    gates: Gates | None = None
    out_norm: Norm | None = None
    out_gate: Rows | None = None

    def __post_init__(self) -> None:
        require(self.decay.width == self.heads, "the decay is not one number a head")
        require(0 < self.key_size <= MAX_HEAD_SIZE, f"head sizes go up to {MAX_HEAD_SIZE}")
        require(self.value_size <= MAX_HEAD_SIZE, f"head sizes go up to {MAX_HEAD_SIZE}")
        key_heads, rest = divmod(self.k.width, self.key_size)
        require(self.q.width == self.k.width and not rest, "Q or K does not fit its heads")
        require(self.heads % key_heads == 0, "the heads do not share Q and K evenly")
        widths = {rows.width for rows in (self.v, self.out, self.out_gate) if rows}
        require(widths == {self.heads * self.value_size}, "V does not fit its heads")
        require(math.isfinite(self.scale), "the scale is not finite")
        require(all(n.size == self.key_size for n in (self.q_norm, self.k_norm) if n), "bad norm")
        require(not self.out_norm or self.out_norm.size == self.value_size, "bad norm")
        vectors = (self.gates.bias, self.gates.scale) if self.gates else ()
        require(all(vector.array.size == self.heads for vector in vectors), "bad gates")

    @property
    def heads(self) -> int:
        return self.beta.width

    @property
    def value_size(self) -> int:
        return self.v.width // self.heads

    @property
    def state_size(self) -> int:
        return self.key_size * self.v.width


@dataclass(frozen=True, eq=False)
class TopK:
    """The row's largest numbers, falling, and then their columns.

    NaN counts as, and becomes, -inf. A tie goes to the lower column.
    """

    x: Rows
    out: Rows

    def __post_init__(self) -> None:
        require(self.out.width % 2 == 0 and self.out.width <= 2 * self.x.width, "k is too large")


@dataclass(frozen=True, eq=False)
class Softmax:
    x: Rows
    out: Rows

    def __post_init__(self) -> None:
        require(self.x.width == self.out.width, "the output's width does not match")


@dataclass(frozen=True, eq=False)
class Experts:
    """For each of the row's choices, side by side: that expert's product, as in Linear.

    `x` is one input for all choices, or one for each. A choice out of range means expert 0.
    """

    x: Rows
    choices: Rows
    weights: tuple[tuple[Weight, ...], ...]  # for each expert
    out: Rows
    gated: bool = False
    activation: str | None = None

    def __post_init__(self) -> None:
        require(self.weights and self.out.width % self.choices.width == 0, "bad experts")
        require(self.x.width in (self.depth, self.depth * self.choices.width), "bad input")
        require(len({product.format for product in self.products}) == 1, "the experts differ")

    @property
    def depth(self) -> int:
        return self.weights[0][0].shape[0]

    @cached_property
    def products(self) -> tuple[Linear, ...]:
        """Each expert as if it stood alone, on rows that no plan holds."""
        x, out = Rows.new(self.depth), Rows.new(self.out.width // self.choices.width)
        return tuple(
            Linear(x, own, out, gated=self.gated, activation=self.activation)
            for own in self.weights
        )


@dataclass(frozen=True, eq=False)
class Mix:
    """out = residual + the weighted sum of the parts, which lie side by side."""

    parts: Rows
    weights: Rows | Constant
    out: Rows
    residual: Rows | None = None

    def __post_init__(self) -> None:
        count = self.weights.width if isinstance(self.weights, Rows) else self.weights.array.size
        require(self.parts.width == count * self.out.width, "the weights do not fit the parts")
        require(not self.residual or self.residual.width == self.out.width, "bad residual")


@dataclass(frozen=True, eq=False)
class Sample:
    """Draw a token at the row's temperature and key; -1 when no token can be drawn."""

    logits: Rows
    banned: tuple[int, ...]
    out: Rows


Recurrent = Convolve | DeltaRule  # these keep state in the row's slot
RowByRow = Linear | Experts | Normalize | Rotate | Select | Map | Gather | TopK | Softmax | Mix
Op = RowByRow | Recurrent | CumSum | AppendKV | Attend | Sample
Ops = tuple[Op, ...]


def reads(op: Op) -> list[Rows]:
    if isinstance(op, Map):
        return [arg for arg in op.args if isinstance(arg, Rows)]
    return [value for name, value in vars(op).items() if type(value) is Rows and name != "out"]


def redirect(op: Op, moved: Mapping[Buffer, Rows]) -> Op:
    """The same operation, with each moved buffer found in its new place."""

    def follow(value: Any) -> Any:
        if isinstance(value, Rows) and value.buffer in moved:
            return moved[value.buffer].columns(value.offset, value.width)
        return tuple(map(follow, value)) if isinstance(value, tuple) else value

    if not any(rows.buffer in moved for rows in (op.out, *reads(op))):
        return op
    return replace(op, **{f.name: follow(getattr(op, f.name)) for f in fields(op)})


@dataclass(frozen=True)
class Plan:
    """Four stages over shared buffers.

    `prime` runs once for a sequence, on an encoder's `frames`, and fills the slot's caches.
    `embed` computes inputs from token ids, and is skipped when those inputs are supplied.
    `body` runs on every row. `head` runs only on the rows whose logits are wanted.
    """

    inputs: Mapping[str, Rows]
    outputs: Mapping[str, Rows]
    body: Ops
    embed: Ops = field(default=(), kw_only=True)
    head: Ops = field(default=(), kw_only=True)
    prime: Ops = field(default=(), kw_only=True)
    frames: Mapping[str, Rows] = field(default_factory=dict, kw_only=True)

    @property
    def ops(self) -> Ops:
        return self.prime + self.embed + self.body + self.head

    @property
    def products(self) -> list[Linear]:
        """Every matrix product, with each expert as one."""
        experts = (p for op in self.ops if isinstance(op, Experts) for p in op.products)
        return [*(op for op in self.ops if isinstance(op, Linear)), *experts]

    @property
    def recurrent(self) -> list[Recurrent]:
        return [op for op in self.ops if isinstance(op, Recurrent)]

    @property
    def caches(self) -> list[Cache]:
        return list(dict.fromkeys(op.cache for op in self.ops if isinstance(op, AppendKV)))

    @property
    def paged_caches(self) -> list[Cache]:
        return [cache for cache in self.caches if cache.length is None]

    @property
    def head_inputs(self) -> list[Rows]:
        """What the head reads of the earlier stages."""
        own = {op.out.buffer for op in self.head}
        buffers = dict.fromkeys(rows.buffer for op in self.head for rows in reads(op))
        return [Rows(buffer, 0, buffer.width) for buffer in buffers if buffer not in own]
