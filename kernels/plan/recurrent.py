"""Operations that carry a state of fixed size from row to row.

A segment starts from one block of state, or from zeros, and leaves that block as it was. Its rows
name the blocks that the state after them goes to.
"""

import math
from dataclasses import dataclass

from greenroom.kernels.plan.attention import (
    MAX_HEAD_SIZE,
)
from greenroom.kernels.plan.operands import (
    Constant,
    Norm,
    Rows,
    require,
)


@dataclass(frozen=True, eq=False)
class Convolve:
    """Each column's causal convolution over its sequence, with a [taps, columns] weight.

    The last tap meets the row itself. The state is the rows before it.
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
    """Gated linear attention. The state is a matrix S for each head.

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


Recurrent = Convolve | DeltaRule
