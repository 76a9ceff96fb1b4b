"""The one way from a graph to a plan, for decoders, embeddings and encoders."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from greenroom.kernels.plan import AppendKV, CumSum, Ops, Plan
from greenroom.pipeline.backends.native.compile.fusion import fuse
from greenroom.pipeline.backends.native.compile.rules.node import Tape
from greenroom.pipeline.backends.native.compile.values import PerToken, Value, probes_for
from greenroom.pipeline.backends.native.compile.walk import Lowering
from greenroom.pipeline.backends.seams import DeclinedError
from greenroom.pipeline.package.graph import Graph


@dataclass(frozen=True)
class Compiled:
    inputs: Mapping[str, PerToken]
    outputs: Mapping[str, PerToken]
    ops: Ops

    def refuse_running_sums(self) -> None:
        if any(isinstance(op, CumSum) for op in self.ops):
            raise DeclinedError("a CumSum over tokens would need state between steps")

    def as_plan(self) -> Plan:
        """For a component whose every row gives an output."""
        inputs = {name: value.rows for name, value in self.inputs.items()}
        outputs = {name: value.rows for name, value in self.outputs.items()}
        return Plan(inputs, outputs, self.ops)


def compile(
    graph: Graph,
    inputs: Mapping[str, Value],
    outputs: Iterable[str],
    tape: Tape | None = None,
    *,
    quantising: bool = False,
    lender: Graph | None = None,
) -> Compiled:
    """Lower and fuse what lies between the tensors `inputs` and `outputs`, or decline."""
    tape = tape or Tape(probes_for(0))
    results = Lowering(graph, inputs, tape, lender).outputs(outputs)
    # Frames' KV is stored for what attends to it, though nothing reads that operation's result.
    stored = [op.out for op in tape.ops if isinstance(op, AppendKV) and op.cache.length]
    ops = fuse(tape.ops, [*(x.rows for x in results.values()), *stored], quantising=quantising)
    rows = {name: value for name, value in inputs.items() if isinstance(value, PerToken)}
    return Compiled(rows, results, tuple(ops))
