"""Arithmetic on indices, written as Python and run as ONNX nodes."""

from dataclasses import dataclass
from typing import Any

from greenroom.pipeline.convert.writer import GraphWriter


@dataclass(frozen=True)
class Integers:
    """A graph's int64 value. Division rounds towards zero, so divide nothing negative."""

    graph: GraphWriter
    name: str

    def op(self, op_type: str, *others: "Operand", **attributes: Any) -> "Integers":
        graph = self.graph
        names = (each.name if isinstance(each, Integers) else graph.ints(each) for each in others)
        return Integers(graph, graph.op(op_type, self.name, *names, **attributes))

    def __add__(self, other: "Operand") -> "Integers":
        return self.op("Add", other)

    def __sub__(self, other: "Operand") -> "Integers":
        return self.op("Sub", other)

    def __mul__(self, other: "Operand") -> "Integers":
        return self.op("Mul", other)

    def __floordiv__(self, other: "Operand") -> "Integers":
        return self.op("Div", other)

    def __mod__(self, other: "Operand") -> "Integers":
        return self.op("Mod", other)

    def __divmod__(self, other: "Operand") -> tuple["Integers", "Integers"]:
        return self // other, self % other


Operand = Integers | int | list[int]
