"""From an ONNX graph to operations, node by node."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import onnx

from greenroom.kernels.plan import Constant, Op, require
from greenroom.pipeline.backends.native.compile.folding import FOLDS, evaluate, settled
from greenroom.pipeline.backends.native.compile.operators import KNOWN_ATTRIBUTES, RULES
from greenroom.pipeline.backends.native.compile.rules.node import Input, Node, Tape
from greenroom.pipeline.backends.native.compile.rules.norms import continue_norm
from greenroom.pipeline.backends.native.compile.values import (
    PerToken,
    Probed,
    Squares,
    Value,
    probes_for,
)
from greenroom.pipeline.backends.native.compile.weights.naming import borrowed_names, qualified
from greenroom.pipeline.backends.seams import DeclinedError
from greenroom.pipeline.errors import one_line
from greenroom.pipeline.package.graph import Graph, Port, attributes


class Lowering:
    """One graph. Only the nodes that the wanted outputs depend on are looked at.

    A constant that the `lender` has too goes by its name there, so a target holds it once.
    """

    def __init__(
        self,
        graph: Graph,
        inputs: Mapping[str, Value],
        tape: Tape | None = None,
        lender: Graph | None = None,
    ) -> None:
        self.tape = tape or Tape(probes_for(0))
        self._graph = graph
        self._borrowed = borrowed_names(graph, lender) if lender else {}
        self._values: dict[str, Input] = {"": None, **inputs}

    @property
    def ops(self) -> list[Op]:
        return self.tape.ops

    def outputs(self, names: Iterable[str]) -> dict[str, PerToken]:
        names = list(names)
        self._lower_behind(names)
        found = {name: self._values.get(name) for name in names}
        results = {n: v for n, v in found.items() if isinstance(v, PerToken) and v.is_batched}
        if missing := found.keys() - results.keys():
            raise DeclinedError(f"the output {min(missing)!r} is not one row a token")
        return results

    def constant(self, name: str) -> Constant:
        self._lower_behind([name])
        is_known = name in self._values or name in self._graph.initializers
        if is_known and isinstance(value := self._value(name), Constant):
            return value
        raise DeclinedError(f"{name!r} is not a constant")

    def as_far_as_possible(
        self, names: Iterable[str]
    ) -> tuple[Mapping[str, Input], dict[str, DeclinedError]]:
        """The tensors on the way to `names` that lower, and what stands before each other one."""
        obstacles: dict[str, DeclinedError] = {}
        for node in self._graph.behind(names, given=self._values)[0]:
            obstacle = next((obstacles[name] for name in node.input if name in obstacles), None)
            try:
                if not obstacle:
                    self._lower_node(node)
            except DeclinedError as error:
                obstacle = error
            if obstacle:
                obstacles |= dict.fromkeys(filter(None, node.output), obstacle)
        return self._values, obstacles

    def _lower_behind(self, names: Sequence[str]) -> None:
        for node in self._graph.behind(names, given=self._values)[0]:
            self._lower_node(node)

    def _lower_node(self, node: onnx.NodeProto) -> None:
        try:
            values = zip(node.output, self._lower(node), strict=False)
        except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError) as error:
            # Beside a rule's own refusals, these are what a malformed node raises.
            label = node.name or node.output[0]
            raise DeclinedError(f"node {label!r} ({node.op_type}): {one_line(error)}") from error
        # An omitted output has the empty name, which must go on meaning an omitted input.
        self._values.update((name, value) for name, value in values if name and value)

    def _lower(self, node: onnx.NodeProto) -> Sequence[Input]:
        is_standard = node.domain in ("", "ai.onnx")
        operator = node.op_type if is_standard else f"{node.domain}.{node.op_type}"
        settings = attributes(node)
        settings |= {name: text.decode() for name, text in settings.items() if type(text) is bytes}
        if operator == "Constant":
            [(kind, value)] = settings.items()
            literal = np.float32 if "float" in kind else None
            array = self._graph.array(value) if kind == "value" else np.array(value, literal)
            return [Constant(self._qualified(node.output[0]), array)]
        if operator == "Split":
            settings["num_outputs"] = len(node.output)

        inputs = [self._value(name) for name in node.input]
        context = Node(operator, settings, node.output, self.tape)
        if any(isinstance(x, Squares) for x in inputs):
            return continue_norm(context, inputs)
        static = [x for x in inputs if x is None or isinstance(x, Constant | Probed)]
        is_put_off = operator == "DequantizeLinear"
        if len(static) == len(inputs) and not (is_put_off or _slices_weight(operator, static)):
            return self._fold(context, static)
        require(operator in RULES, "this operator is not supported")
        unknown = settings.keys() - KNOWN_ATTRIBUTES.get(node.op_type, settings)
        require(not unknown, f"the attribute {min(unknown, default='')} is not supported")
        return RULES[operator](context, *inputs)

    def _fold(self, node: Node, inputs: Sequence[Constant | Probed | None]) -> list[Input]:
        require(node.operator in FOLDS, "this operator is not supported on constants or masks")
        is_fixed = all(x.name for x in inputs if isinstance(x, Constant))
        results = zip(node.outputs, evaluate(node.operator, node.attributes, inputs), strict=False)
        return [settled(s, self._qualified(name) if is_fixed else None) for name, s in results]

    def _value(self, name: str) -> Input:
        if name not in self._values:
            require(name in self._graph.initializers, f"its input {name!r} is not available")
            array = self._graph.array(self._graph.initializers[name])
            self._values[name] = Constant(self._qualified(name), array)
        return self._values[name]

    def _qualified(self, name: str) -> str:
        return self._borrowed.get(name) or qualified(self._graph, name)


def _slices_weight(operator: str, inputs: Sequence[Input]) -> bool:
    """Whether it takes rows of a matrix that depend on the call's lengths."""
    is_weight = isinstance(inputs[0], Constant) and inputs[0].array.ndim == 2
    return operator == "Slice" and is_weight and isinstance(inputs[1], Probed)


def per_token_input(name: str, port: Port) -> PerToken:
    dims = (port.shape or ())[2:]
    if len(port.shape or ()) < 2 or not all(dims):
        raise DeclinedError(f"the input {name!r} is {port}, not [batch, tokens, fixed sizes]")
    return PerToken.new(tuple(filter(None, dims)), port.dtype)
