"""From ONNX graphs to a plan, node by node."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np
import onnx

from greenroom.kernels import plan
from greenroom.kernels.plan import Constant, Op, Plan, Rows, require
from greenroom.pipeline.backends.native.folding import fold
from greenroom.pipeline.backends.native.fusion import fuse
from greenroom.pipeline.backends.native.operators import RULES, Input, Node
from greenroom.pipeline.backends.native.values import (
    MAX_EXACT_INTEGER,
    FromMask,
    Past,
    PerToken,
    Value,
)
from greenroom.pipeline.backends.seams import DeclinedError
from greenroom.pipeline.errors import one_line
from greenroom.pipeline.package.graph import Graph, Port, attributes
from greenroom.pipeline.package.spec import Component, PipelineSpec

# The names of a decoder plan's own inputs and outputs. Routed inputs go by their ports.
TOKENS, POSITIONS, LOGITS, DRAWN = "<tokens>", "<positions>", "<logits>", "<drawn>"


class Lowering:
    """One graph. Only the nodes that the wanted outputs depend on are looked at."""

    def __init__(
        self, graph: Graph, inputs: Mapping[str, Value], positions: PerToken | None = None
    ) -> None:
        self.ops: list[Op] = []
        self._graph = graph
        self._values: dict[str, Input] = {"": None, **inputs}
        self._positions = positions

    def outputs(self, names: Iterable[str]) -> dict[str, PerToken]:
        names = list(names)
        for node in self._nodes_behind(names):
            try:
                values = zip(node.output, self._lower(node), strict=False)
            except (ValueError, TypeError, LookupError, ArithmeticError) as error:
                # Beside a rule's own refusals, these are what a malformed node raises.
                label = node.name or node.output[0]
                raise DeclinedError(
                    f"node {label!r} ({node.op_type}): {one_line(error)}"
                ) from error
            # An omitted output has the empty name, which must go on meaning an omitted input.
            self._values.update((name, value) for name, value in values if name and value)
        found = {name: self._values.get(name) for name in names}
        results = {n: v for n, v in found.items() if isinstance(v, PerToken) and v.fold == 1}
        if missing := found.keys() - results.keys():
            raise DeclinedError(f"the output {min(missing)!r} is not one row a token")
        return results

    def _nodes_behind(self, names: Iterable[str]) -> list[onnx.NodeProto]:
        needed, nodes = set(names), []
        for node in reversed(self._graph.model.graph.node):
            if needed.intersection(node.output):
                needed.update(filter(None, node.input))
                nodes.append(node)
        return nodes[::-1]

    def _lower(self, node: onnx.NodeProto) -> list[Input]:
        is_standard = node.domain in ("", "ai.onnx")
        operator = node.op_type if is_standard else f"{node.domain}.{node.op_type}"
        settings = attributes(node)
        if operator == "Constant":
            [value] = settings.values()
            array = self._graph.array(value) if "value" in settings else np.array(value)
            return [Constant(self._qualified(node.output[0]), array)]

        inputs = [self._value(name) for name in node.input]
        static = [value for value in inputs if isinstance(value, Constant | FromMask)]
        if len(static) == len(inputs):
            return [fold(operator, settings, static, self._qualified(node.output[0]))]
        require(operator in RULES, "this operator is not supported")
        context = Node(settings, node.output, self.ops.append, self._positions)
        return RULES[operator](context, *inputs)

    def _value(self, name: str) -> Input:
        if name not in self._values:
            require(name in self._graph.initializers, f"its input {name!r} is not available")
            array = self._graph.array(self._graph.initializers[name])
            self._values[name] = Constant(self._qualified(name), array)
        return self._values[name]

    def _qualified(self, name: str) -> str:
        """Two graphs of a package may use one name for different tensors."""
        return "/".join((*self._graph.path.parts[-2:], name))


def per_token_input(name: str, port: Port) -> PerToken:
    dims = (port.shape or ())[2:]
    if len(port.shape or ()) < 2 or not all(dims):
        raise DeclinedError(f"the input {name!r} is {port}, not [batch, tokens, fixed sizes]")
    return PerToken.new(tuple(filter(None, dims)), port.dtype)


@dataclass(frozen=True)
class DecoderPlan:
    plan: Plan
    embeds_tokens: bool


def lower_decoder(spec: PipelineSpec, *, with_embedding: bool) -> DecoderPlan:
    """With `with_embedding`, the every-step components join the plan if they can be lowered."""
    decoder, io = spec.decoder, spec.io
    if spec.position_axes > 1:
        raise DeclinedError(f"its input {io.positions!r} has positions on several axes")
    if spec.vocab_size > MAX_EXACT_INTEGER:
        raise DeclinedError(f"vocabularies go up to {MAX_EXACT_INTEGER:,} tokens")
    tokens, positions = (PerToken.new((), np.dtype(np.int64)) for _ in range(2))
    routed = {p: per_token_input(p, decoder.inputs[p]) for p in spec.per_token_inputs(decoder)}
    values: dict[str, Value] = {past: Past(present) for past, present in io.kv.items()}
    values |= routed
    values |= {
        port: v for port, v in ((decoder.token_input, tokens), (io.positions, positions)) if port
    }
    if io.mask:
        values[io.mask] = FromMask.mask(decoder.inputs[io.mask].dtype)

    lowering = Lowering(Graph(decoder.path), values, positions)
    logits = lowering.outputs([io.logits])[io.logits].rows
    if logits.width != spec.vocab_size:
        raise DeclinedError(f"it computes {logits.width} logits, not {spec.vocab_size}")
    ops = [_adapt(op, spec) for op in fuse(lowering.ops, [logits])]
    drawn = Rows.new(1)
    ops.append(plan.Sample(logits, tuple(spec.placeholders.values()), drawn))
    # After the last attention no row depends on another, so most rows can stop there.
    head_start = max((i + 1 for i, op in enumerate(ops) if isinstance(op, plan.Attend)), default=0)

    embed = _lower_embedding(spec, tokens, routed) if with_embedding and routed else None
    inputs = {TOKENS: tokens, POSITIONS: positions, **routed}
    result = Plan(
        inputs={name: value.rows for name, value in inputs.items()},
        outputs={LOGITS: logits, DRAWN: drawn},
        embed=tuple(embed or ()),
        body=tuple(ops[:head_start]),
        head=tuple(ops[head_start:]),
    )
    return DecoderPlan(result, embeds_tokens=embed is not None)


def _adapt(op: Op, spec: PipelineSpec) -> Op:
    if isinstance(op, plan.CumSum):
        raise DeclinedError("a CumSum over tokens would need state between steps")
    if isinstance(op, plan.Attend) and spec.io.window:
        return replace(op, window=spec.io.window, sinks=spec.io.sinks)
    return op


def _lower_embedding(
    spec: PipelineSpec, tokens: PerToken, routed: Mapping[str, PerToken]
) -> list[Op] | None:
    """Operations that fill the decoder's routed inputs for a generated token."""
    if spec.held_inputs:
        return None
    ops: list[Op] = []
    computed: dict[str, PerToken] = {}
    try:
        for component in spec.step_components:
            lowering = Lowering(
                Graph(component.path), _step_inputs(spec, component, tokens, computed)
            )
            outputs = lowering.outputs(component.outputs)
            computed |= {component.endpoint(port): value for port, value in outputs.items()}
            ops += lowering.ops
        sources = {port: computed[spec.edges[spec.decoder.endpoint(port)]].rows for port in routed}
        copies = [plan.Map("copy", (sources[port],), value.rows) for port, value in routed.items()]
    except (DeclinedError, plan.PlanError):
        return None
    return [*fuse(ops, list(sources.values())), *copies]


def _step_inputs(
    spec: PipelineSpec, component: Component, tokens: PerToken, computed: Mapping[str, PerToken]
) -> dict[str, Value]:
    values: dict[str, Value] = {component.token_input: tokens} if component.token_input else {}
    for port in spec.data_inputs(component):
        endpoint = component.endpoint(port)
        source = computed.get(spec.edges.get(endpoint, ""))
        values[port] = source or Constant(f"absent {endpoint}", spec.resolve(endpoint, {}))
    return values
