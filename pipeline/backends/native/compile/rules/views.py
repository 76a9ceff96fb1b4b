"""Operators that move numbers without changing them.

One rule serves them all. It runs the operator in NumPy on a tensor whose numbers say where they
came from, and reads off the columns that each token ends up with. Adjacent columns cost nothing.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from greenroom.kernels import plan
from greenroom.kernels.arrays import Array
from greenroom.kernels.plan import Constant, Rows, require
from greenroom.pipeline.backends.native.compile.folding import MOVES, axes_of, evaluate, settled
from greenroom.pipeline.backends.native.compile.rules.node import Input, Node, expect
from greenroom.pipeline.backends.native.compile.rules.scaled import transposed
from greenroom.pipeline.backends.native.compile.values import (
    LastToken,
    Past,
    PerToken,
    Probe,
    Probed,
    Scaled,
    Stored,
)


def select(node: Node, rows: Rows, columns: Array) -> Rows:
    if isinstance(earlier := node.tape.writer(rows), plan.Select):
        rows, columns = earlier.x, np.take(earlier.columns, columns)
    if (np.diff(columns) == 1).all():
        return rows.columns(int(columns[0]), len(columns))
    return node.emit(plan.Select(rows, tuple(columns.tolist()), Rows.new(len(columns))))


def move(node: Node, x: Input, *others: Input) -> list[Input]:
    if isinstance(x, Stored):
        return [_move_stored(node, x, *others)]
    if isinstance(x, Scaled):
        return [transposed(node, x)]
    if isinstance(x, LastToken):
        return [_restore_token_axis(node, x, *others)]
    x = expect(x, PerToken, "the input")
    origins = Probed(tuple(_origins(x, probe) for probe in node.tape.probes))
    moved = evaluate(node.operator, node.attributes, [origins, *map(_static, others)])
    return [_read_off(node, x, samples) for samples in moved]


def _static(value: Input) -> Constant | Probed | None:
    if value is None or isinstance(value, Probed):
        return value
    return expect(value, Constant, "every input but the first")


def _origins(x: PerToken, probe: Probe) -> Array:
    """A tensor shaped like `x`, which holds token * width + column."""
    items, tokens = probe.items, probe.new
    numbers = np.arange(items * tokens * x.rows.width).reshape(items, tokens, math.prod(x.lead), -1)
    return numbers.swapaxes(1, 2).reshape(x.shape(tokens, items))


def _read_off(node: Node, x: PerToken, samples: Sequence[Array]) -> PerToken:
    single = samples[0]  # the first probe has one token
    varying = [i for i, size in enumerate(single.shape) if samples[1].shape[i : i + 1] != (size,)]
    require(len(varying) == 1 and single.size, "it mixes tokens")
    lead, (fold, *dims) = single.shape[: varying[0]], single.shape[varying[0] :]
    out, columns = PerToken.new(tuple(dims), x.dtype, fold, lead), single.ravel()
    for probe, sample in zip(node.tape.probes, samples, strict=True):
        token, column = np.divmod(_origins(out, probe), out.rows.width)
        require(np.array_equal(sample, token * x.rows.width + columns[column]), "it mixes tokens")
    return replace(out, rows=select(node, x.rows, columns))


def _move_stored(node: Node, x: Stored, shape: Input = None) -> Stored:
    if node.operator == "Transpose":
        return replace(x, axes="".join(x.axes[axis] for axis in node.attributes["perm"]))
    joined = ([0, 0, x.cache.width], [0, 0, -1], [1, -1, x.cache.width], [0, -1, x.cache.width])
    joins_heads = node.operator == "Reshape" and x.axes == "bths"
    require(joins_heads, "it takes another layer's KV apart")
    require(expect(shape, Constant, "the shape").array.tolist() in joined, "it mixes tokens")
    return replace(x, axes="btw")


def take(node: Node, x: Input, index: Input) -> list[Input]:
    """Gather, by an index that no token decides."""
    if isinstance(x, PerToken) and x.is_batched and node.attributes.get("axis") == 1:
        if isinstance(index, Constant) and index.array.tolist() == -1 and node.tape.positions:
            node.tape.is_in_head = True
            return [LastToken(x)]
    return move(node, x, index)


def _restore_token_axis(node: Node, last: LastToken, axes: Input = None, *_: Input) -> PerToken:
    added = axes_of(node.attributes, expect(axes, Constant, "axes").array if axes else None)
    require((node.operator, added) == ("Unsqueeze", (1,)), "it mixes tokens")
    return last.x


def shape_of(node: Node, x: Input) -> list[Input]:
    def shape(probe: Probe) -> Sequence[int]:
        if isinstance(x, Past):
            return 1, *(size or probe.past for size in x.sizes)
        return expect(x, PerToken, "the input").shape(probe.new, probe.items)

    axes = slice(node.attributes.get("start"), node.attributes.get("end"))
    return [settled([np.array(shape(probe)[axes], np.int64) for probe in node.tape.probes], None)]


def _require_all_frames(node: Node, x: PerToken, bounds: Sequence[Input]) -> None:
    """The probes are too short to show a slice of the first hundred."""
    many = np.broadcast_to(np.int8(0), x.shape(tokens=2**20, items=2**10))
    fixed = (bound and expect(bound, Constant, "a bound").array for bound in bounds)
    kept, axes = MOVES["Slice"](node.attributes, many, *fixed), {0, len(x.lead)}
    require(all(kept.shape[axis] == many.shape[axis] for axis in axes), "it drops frames")


def slice_of(node: Node, x: Input, *bounds: Input) -> list[Input]:
    """Of a constant, table[past:total] is a learned embedding of positions."""
    if isinstance(x, PerToken) and node.tape.borders:
        _require_all_frames(node, x, bounds)
    if not isinstance(x, Constant):
        return move(node, x, *bounds)
    probes, positions = node.tape.probes, expect(node.tape.positions, PerToken, "the position")
    places = [np.broadcast_to(np.arange(p.total + 1)[:, None], (p.total + 1, 2)) for p in probes]
    [taken] = evaluate("Slice", node.attributes, [Probed(tuple(places)), *map(_static, bounds)])
    wanted = (rows[probe.past : probe.total] for rows, probe in zip(places, probes, strict=True))
    is_one_axis = isinstance(bounds[0], Probed) and bounds[0].samples[0].size == 1
    require(is_one_axis and all(map(np.array_equal, taken, wanted)), "it is not by position")
    out = PerToken.new(x.shape[1:], x.array.dtype, lead=())
    node.emit(plan.Gather(x, positions.rows, out.rows))
    return [out]
