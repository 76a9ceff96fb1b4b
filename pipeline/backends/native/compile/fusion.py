"""Passes that turn a layer's two dozen operations into six."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

import numpy as np

from greenroom.kernels.plan import (
    ACTIVATIONS,
    AppendKV,
    Buffer,
    Constant,
    DeltaRule,
    Gates,
    Linear,
    Map,
    Mix,
    Norm,
    Normalize,
    Op,
    Rotate,
    Rows,
    reads,
    redirect,
)
from greenroom.pipeline.backends.native.compile.weights.precision import delicate_products


class Dataflow:
    """Who writes and who reads each buffer. A result that leaves the plan counts as read."""

    def __init__(self, ops: Sequence[Op], results: Iterable[Rows]) -> None:
        self._writers = {op.out: op for op in ops}
        self._readers: dict[Buffer, list[Op | None]] = defaultdict(list)
        for op in ops:
            for rows in reads(op):
                self._readers[rows.buffer].append(op)
        for rows in results:
            self._readers[rows.buffer].append(None)

    def writer(self, operand: Rows | Constant) -> Op | None:
        return self._writers.get(operand) if isinstance(operand, Rows) else None

    def private_writer(self, operand: Rows | Constant) -> Op | None:
        """The writer, if this is the only use of its result."""
        is_private = isinstance(operand, Rows) and len(self._readers[operand.buffer]) == 1
        return self.writer(operand) if is_private else None


def _operand_orders(op: Op | None, function: str) -> list[tuple[Rows | Constant, ...]]:
    return [op.args, op.args[::-1]] if isinstance(op, Map) and op.function == function else []


def _is_bare(op: Linear) -> bool:
    return not (op.bias or op.residual or op.activation)


def _silu(op: Op, flow: Dataflow) -> Op:
    for x, gate in _operand_orders(op, "mul"):
        match flow.writer(gate):
            case Map("sigmoid", args) if args == (x,):
                return Map("silu", args, op.out)
    return op


def _scaled_norm(op: Op, flow: Dataflow) -> Op:
    for normed, factor in _operand_orders(op, "mul"):
        before = flow.private_writer(normed)
        if isinstance(before, Normalize) and isinstance(factor, Constant) and not before.norm.bias:
            if factor.array.size == 1 or factor.array.size == before.norm.size == op.out.width:
                weight = np.multiply(before.norm.weight.array, factor.array.ravel(), dtype="f4")
                return Normalize(
                    before.x, replace(before.norm, weight=Constant(None, weight)), op.out
                )
    return op


def _with_constant(
    operand: Rows | Constant, function: str, flow: Dataflow
) -> tuple[Rows, Constant] | None:
    """The operands, if this is `function` of some rows and one constant for each column."""
    for rows, constant in _operand_orders(flow.writer(operand), function):
        if isinstance(rows, Rows) and isinstance(constant, Constant):
            if isinstance(operand, Rows) and constant.array.size == rows.width == operand.width:
                return rows, constant
    return None


def _delta_gates(op: Op, flow: Dataflow) -> Op:
    if isinstance(op, DeltaRule) and (scaled := _with_constant(op.decay, "mul", flow)):
        match flow.writer(scaled[0]), flow.writer(op.beta):
            case Map("softplus", (total,)), Map("sigmoid", (Rows() as beta,)):
                if shifted := _with_constant(total, "add", flow):
                    return replace(
                        op, decay=shifted[0], beta=beta, gates=Gates(shifted[1], scaled[1])
                    )
    return op


def _delta_norm(op: Op, flow: Dataflow) -> Op:
    if isinstance(op, Normalize) and isinstance(rule := flow.private_writer(op.x), DeltaRule):
        if op.norm.size == rule.value_size:
            return replace(rule, out_norm=op.norm, out=op.out)
    return op


def _delta_output(op: Op, flow: Dataflow) -> Op:
    for result, gate in _operand_orders(op, "mul"):
        match flow.private_writer(result), flow.writer(gate):
            case DeltaRule() as rule, Map("silu", (Rows() as raw,)) if raw.width == rule.out.width:
                return replace(rule, out_gate=raw, out=op.out)
    return op


def _gate(op: Op, flow: Dataflow) -> Op:
    for activated, linear in _operand_orders(op, "mul"):
        gate, up = flow.private_writer(activated), flow.private_writer(linear)
        if isinstance(gate, Linear) and isinstance(up, Linear):
            if gate.activation and not (gate.gated or up.activation):
                if (gate.x, gate.format, gate.out.width) == (up.x, up.format, up.out.width):
                    return replace(_side_by_side([gate, up]), out=op.out, gated=True)
    return op


def _side_by_side(products: Sequence[Linear]) -> Linear:
    """One product that is otherwise like the first."""
    weights = tuple(weight for op in products for weight in op.weights)
    biases = [op.bias.array if op.bias else np.zeros(op.out.width) for op in products]
    joined = np.concatenate([bias.astype(np.float32) for bias in biases])
    bias = Constant(None, joined) if any(op.bias for op in products) else None
    return replace(products[0], weights=weights, bias=bias, out=Rows.new(len(joined)))


def _activation(op: Op, flow: Dataflow) -> Op:
    if isinstance(op, Map) and op.function in ACTIVATIONS:
        linear = flow.private_writer(op.args[0])
        if isinstance(linear, Linear) and not (linear.activation or linear.residual):
            return replace(linear, activation=op.function, out=op.out)
    return op


def _bias(op: Op, flow: Dataflow) -> Op:
    for product, bias in _operand_orders(op, "add"):
        linear = flow.private_writer(product)
        if isinstance(linear, Linear) and _is_bare(linear) and isinstance(bias, Constant):
            if bias.array.size == linear.out.width:
                return replace(linear, bias=replace(bias, array=bias.array.ravel()), out=op.out)
    return op


def _residual(op: Op, flow: Dataflow) -> Op:
    for skip, product in _operand_orders(op, "add"):
        linear = flow.private_writer(product)
        if isinstance(linear, Linear | Mix) and not linear.residual and isinstance(skip, Rows):
            if skip.width == linear.out.width:
                return replace(linear, residual=skip, out=op.out)
    return op


def _rotation(op: Op, flow: Dataflow) -> Op:
    if isinstance(op, AppendKV):
        q, k = flow.writer(op.q), flow.writer(op.k)
        if isinstance(q, Rotate) and isinstance(k, Rotate):
            is_alike = (q.cos, q.sin, q.interleaved) == (k.cos, k.sin, k.interleaved)
            if is_alike and q.head_size == k.head_size == op.cache.head_size:
                return replace(op, q=q.x, k=k.x, cos=q.cos, sin=q.sin, interleaved=q.interleaved)
    return op


def _norms(op: Op, flow: Dataflow) -> Op:
    def normalised(rows: Rows, size: int) -> tuple[Rows, Norm | None]:
        if isinstance(before := flow.writer(rows), Normalize) and before.norm.size == size:
            return before.x, before.norm
        return rows, None

    if isinstance(op, Linear | Rotate):
        x, norm = normalised(op.x, op.x.width if isinstance(op, Linear) else op.head_size)
        return replace(op, x=x, norm=norm)
    if isinstance(op, AppendKV | DeltaRule):
        size = op.cache.head_size if isinstance(op, AppendKV) else op.key_size
        (q, q_norm), (k, k_norm) = normalised(op.q, size), normalised(op.k, size)
        return replace(op, q=q, k=k, q_norm=q_norm, k_norm=k_norm)
    return op


def _norm_residual(op: Op, flow: Dataflow) -> Op:
    for skip, normed in _operand_orders(op, "add"):
        norm = flow.private_writer(normed)
        if isinstance(norm, Normalize) and isinstance(skip, Rows):
            if skip.width == norm.out.width:
                return replace(norm, residual=skip, out=op.out)
    return op


def _drop_unused(ops: Sequence[Op], results: Iterable[Rows]) -> list[Op]:
    """AppendKV needs no special case: its Attend reads the queries that it writes."""
    needed, kept = {rows.buffer for rows in results}, []
    for op in reversed(ops):
        if op.out.buffer in needed:
            needed.update(rows.buffer for rows in reads(op))
            kept.append(op)
    return kept[::-1]


def _merge_siblings(ops: Sequence[Op], results: Sequence[Rows], apart: Collection[Op]) -> list[Op]:
    """Products of the same rows, such as Q, K and V, become one wider product."""
    families: dict[object, list[Linear]] = defaultdict(list)
    leaving = {rows.buffer for rows in results}
    for op in ops:
        if isinstance(op, Linear) and not (op.gated or op.residual or op.out.buffer in leaving):
            families[op.x, op.norm, op.format, op.activation, op in apart].append(op)

    moved: dict[Buffer, Rows] = {}
    merged: dict[Op, Op | None] = {}
    for family in (family for family in families.values() if len(family) > 1):
        wide, start = _side_by_side(family), 0
        for op in family:
            moved[op.out.buffer] = wide.out.columns(start, op.out.width)
            start += op.out.width
        merged |= dict.fromkeys(family)
        merged[family[0]] = wide
    return [redirect(kept, moved) for op in ops if (kept := merged.get(op, op))]


# The delta rule goes first, or the products before it would take its gates' pieces.
_REWRITES = (
    *(_silu, _scaled_norm),
    *(_delta_gates, _delta_norm, _delta_output),
    *(_bias, _activation, _gate, _residual, _rotation, _norms),
    _norm_residual,  # last, so that the others need not ask whether a norm has one
)


def fuse(ops: Sequence[Op], results: Sequence[Rows], *, quantising: bool = False) -> list[Op]:
    """Each rewrite makes an operation absorb its feeders, which then fall out as unused."""
    ops = _drop_unused(ops, results)
    for rewrite in _REWRITES:
        flow = Dataflow(ops, results)
        ops = _drop_unused([rewrite(op, flow) for op in ops], results)
    return _merge_siblings(ops, results, delicate_products(ops) if quantising else ())
