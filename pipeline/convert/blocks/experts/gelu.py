"""Experts gated by GELU, which the `MoE` of ONNX Runtime has only on CUDA.

So they are a function that the graph defines for itself, and that any ONNX runtime expands.
"""

from dataclasses import dataclass

import onnx.parser

from greenroom.pipeline.convert.blocks.ffn import Experts
from greenroom.pipeline.convert.blocks.norms import Norm
from greenroom.pipeline.convert.blocks.stack import Stack

# Each expert that some token chose runs once, on those tokens, and only it is widened.
_FUNCTION = onnx.parser.parse_function("""
<domain: "greenroom", opset_import: ["" : 23]>
GeluExperts (x, choices, shares, gates_and_ups, downs) => (y) {
    rows = Flatten <axis = -1> (x)
    rows_choices = Flatten <axis = -1> (choices)
    rows_shares = Flatten <axis = -1> (shares)
    chosen = Unique (choices)
    flat = Shape (rows)
    zeros = ConstantOfShape (flat)
    total = Scan (zeros, chosen) <num_scan_inputs = 1, body = add (before, expert) => (after) {
        is_own = Equal (rows_choices, expert)
        found = NonZero (is_own)
        places = Transpose (found)
        tokens, ranks = Split <axis = 1, num_outputs = 2> (places)
        own = GatherND (rows, tokens)

        stored_up = Gather (gates_and_ups, expert)
        gate_and_up = CastLike (stored_up, own)
        both = Gemm <transB = 1> (own, gate_and_up)
        by_turns = Constant <value_ints = [0, -1, 2]> ()
        pairs = Reshape (both, by_turns)
        gate, up = Split <axis = 2, num_outputs = 2> (pairs)
        opened = Gelu <approximate = "tanh"> (gate)
        gated = Mul (opened, up)
        hidden = Flatten (gated)
        stored_down = Gather (downs, expert)
        down = CastLike (stored_down, own)
        result = Gemm <transB = 1> (hidden, down)

        own_shares = GatherND (rows_shares, places)
        column = Flatten (own_shares)
        weighted = Mul (result, column)
        after = ScatterND <reduction = "add"> (before, tokens, weighted)
    }>
    whole = Shape (x)
    y = Reshape (total, whole)
}
""")


@dataclass(frozen=True)
class GeluExperts:
    """The router sees the row through a norm of its own, and scales each expert's share."""

    experts: Experts
    norm: Norm  # before the experts

    def write(self, stack: Stack, x: str) -> str:
        ups, downs = (each.stored() for each in self.experts.weights(stack))
        y = stack.norm(x, self.norm)
        return stack.graph.call(_FUNCTION, y, *self._route(stack, x), ups, downs)

    def _route(self, stack: Stack, x: str) -> tuple[str, str]:
        graph, width, experts = stack.graph, stack.width, self.experts
        router = f"{stack.layer}.router"
        gains = graph.weight(f"{router}.scale", (width,), lambda w: w.astype("f4") * width**-0.5)
        x = graph.op("RMSNormalization", x, gains, epsilon=self.norm.epsilon)
        logits = experts.router.write(stack, x, width, experts.count)
        choices = f"{router}/choices"
        best = graph.op("TopK", logits, graph.ints([experts.chosen]), outputs=["", choices])
        table = graph.weight(f"{router}.per_expert_scale", (experts.count,), lambda w: w[:, None])
        scales = graph.op("Squeeze", graph.op("Gather", table, choices), graph.ints([3]))
        return choices, graph.op("Mul", graph.op("Softmax", best), scales)
