"""What a rule is given.

A rule takes the node and its inputs (None where one is omitted), emits operations, and returns
the node's outputs. It refuses what it cannot express with `require` or `expect`.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from greenroom.kernels.plan import (
    Buffer,
    Cache,
    Constant,
    Linear,
    Op,
    PlanError,
    RowByRow,
    Rows,
    Weight,
    reads,
    require,
)
from greenroom.pipeline.backends.native.compile.values import (
    Outside,
    Past,
    PerToken,
    Probe,
    Probed,
    Stored,
    Value,
)

V = TypeVar("V")
Input = Value | None
Rule = Callable[..., Sequence[Input]]


@dataclass
class Borders:
    """What an encoder's trunk takes from outside."""

    dtype: np.dtype[Any]  # of the graph's floats
    entries: dict[tuple[str, tuple[int, ...]], PerToken] = field(default_factory=dict)
    masks: dict[Cache, str | None] = field(default_factory=dict)


@dataclass
class Tape:
    """The operations so far, and what rules need to know of the whole graph."""

    probes: tuple[Probe, ...]
    positions: PerToken | None = None  # each token's place in its sequence
    # Buffers whose rows are not the decoder's tokens but an encoder's frames, and how many.
    frames: dict[Buffer, int] = field(default_factory=dict)
    borders: Borders | None = None  # only an encoder's trunk has them
    is_in_head: bool = False  # the graph has dropped all tokens but the last
    ops: list[Op] = field(default_factory=list)
    results: dict[Weight, str] = field(default_factory=dict)  # the tensor that each product gives
    _writers: dict[Buffer, Op] = field(default_factory=dict)
    _shared: dict[Hashable, Rows] = field(default_factory=dict)

    def emit(self, op: Op) -> Rows:
        [frames, *others] = {self.frames.get(rows.buffer) for rows in reads(op)} or {None}
        require(not others, "it mixes the encoder's rows with the decoder's")
        require(isinstance(op, RowByRow) or not self.is_in_head, "it follows the last token's cut")
        if frames:
            self.frames[op.out.buffer] = frames
        self.ops.append(op)
        self._writers[op.out.buffer] = op
        return op.out

    def writer(self, operand: Rows | Constant) -> Op | None:
        """The operation whose whole result this is."""
        op = self._writers.get(operand.buffer) if isinstance(operand, Rows) else None
        return op if op and op.out == operand else None

    def once(self, key: Hashable, compute: Callable[[], Rows]) -> Rows:
        """For what every layer asks for again."""
        if key not in self._shared:
            self._shared[key] = compute()
        return self._shared[key]


@dataclass(frozen=True)
class Node:
    operator: str
    attributes: dict[str, Any]
    outputs: Sequence[str]
    tape: Tape

    def emit(self, op: Op) -> Rows:
        if isinstance(op, Linear):
            self.tape.results[op.weights[0]] = self.outputs[0]
        return self.tape.emit(op)

    def entered(self, value: Input, *dims: int) -> Input:
        """If it comes from outside, it becomes rows with these sizes. Anything else stays."""
        if isinstance(value, Outside) and (borders := self.tape.borders):
            return borders.entries.setdefault((value.name, dims), PerToken.new(dims, borders.dtype))
        return value

    def settings(self, **lowered: Sequence[Any]) -> Mapping[str, Any]:
        """Attributes that must have one of these values. The first is the default."""
        found = {name: self.attributes.get(name, values[0]) for name, values in lowered.items()}
        for name, setting in found.items():
            require(setting in lowered[name], f"{name}={setting} is not supported")
        return found

    def is_last_axis(self, x: PerToken) -> bool:
        return bool(x.dims) and self.attributes.get("axis", -1) in (-1, x.rank - 1)

    def continues(self, past: Input, output: int) -> Past:
        """A carried input, once it is known that this output of the node carries it on."""
        past = expect(past, Past, "the past")
        is_pair = past.present in self.outputs[output : output + 1]
        require(is_pair, "its past and present are not the manifest's pairs")
        return past


_KINDS = {
    Constant: "a constant",
    PerToken: "computed for each token",
    Outside: "computed before the layers",
    Past: "carried from the last call",
    Probed: "computed from the lengths",
    Stored: "another layer's KV",
}


def expect(value: Input, kind: type[V], role: str) -> V:
    if not isinstance(value, kind):
        raise PlanError(f"{role} must be {_KINDS[kind]}")
    return value


def vector(value: Input, role: str) -> PerToken:
    x = expect(value, PerToken, role)
    require(x.is_vector, f"{role} must be one vector a token")
    return x


def fixed_inputs(inputs: Sequence[Input], count: int, last: str) -> list[Input]:
    """Exactly `count` inputs, of which `last` names the last."""
    require(not any(inputs[count:]), f"inputs past {last} are not supported")
    return [*inputs, *[None] * count][:count]
