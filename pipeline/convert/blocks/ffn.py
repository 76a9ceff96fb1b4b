"""Feed-forward blocks: dense, or a mixture of experts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from greenroom.pipeline.convert.blocks.experts.weights import ExpertWeights
from greenroom.pipeline.convert.blocks.products import Product, products
from greenroom.pipeline.convert.blocks.stack import Stack
from greenroom.pipeline.convert.writer import GraphWriter

Activation = Callable[[GraphWriter, str], str]
ActivationName = Literal["silu", "swish", "gelu", "gelu_pytorch_tanh", "gelu_new", "quick_gelu"]


def silu(graph: GraphWriter, x: str) -> str:
    return graph.op("Mul", x, graph.op("Sigmoid", x))


def gelu_tanh(graph: GraphWriter, x: str) -> str:
    return graph.op("Gelu", x, approximate="tanh")


ACTIVATIONS: dict[ActivationName, Activation] = {
    "silu": silu,
    "swish": silu,
    "gelu": lambda graph, x: graph.op("Gelu", x, approximate="none"),
    "gelu_pytorch_tanh": gelu_tanh,
    "gelu_new": gelu_tanh,
    "quick_gelu": lambda graph, x: graph.op("com.microsoft.QuickGelu", x, alpha=1.702),
}


@dataclass(frozen=True)
class Dense:
    """down(activation(up(x))), or with a gate, down(activation(gate(x)) * up(x))."""

    inner: int
    activation: Activation
    up: Product
    down: Product
    gate: Product | None = None

    def write(self, stack: Stack, x: str) -> str:
        graph, sizes = stack.graph, (stack.width, self.inner)
        gate = self.gate and self.gate.write(stack, x, *sizes)
        y = self.up.write(stack, x, *sizes)
        y = graph.op("Mul", self.activation(graph, gate), y) if gate else self.activation(graph, y)
        return self.down.write(stack, y, *sizes[::-1])


def gated(name: str, inner: int, activation: Activation = silu, *, has_bias: bool = False) -> Dense:
    """Under the names that most families use."""
    up, down, gate = products(name + ".{}_proj", "up", "down", "gate", has_bias=has_bias)
    return Dense(inner, activation, up, down, gate)


@dataclass(frozen=True)
class Experts:
    """SwiGLU experts, chosen by the softmax of a router. A shared one has a gate of its own."""

    name: str
    router: Product
    count: int
    chosen: int
    inner: int
    renormalises: bool
    shared: tuple[Dense, Product] | None = None

    def write(self, stack: Stack, x: str) -> str:
        graph = stack.graph
        logits = self.router.write(stack, x, stack.width, self.count)
        up, down = self.weights(stack)
        given = x, graph.op("Reshape", logits, graph.ints([-1, self.count]))
        # ONNX Runtime's QMoE always renormalises.
        block = min(up.packed_block or 0, down.packed_block or 0) if self.renormalises else 0
        if block:
            (*first, first_zeros), (*second, second_zeros) = up.packed(block), down.packed(block)
            inputs = *given, *first, "", *second, *[""] * 4, first_zeros, second_zeros
        else:
            inputs = *given, up.floats(), "", down.floats()
        y = graph.op(
            "com.microsoft.QMoE" if block else "com.microsoft.MoE",
            *inputs,
            block_size=block or None,
            expert_weight_bits=4 if block else None,
            k=self.chosen,
            normalize_routing_weights=int(self.renormalises),
            activation_type="swiglu",
            activation_alpha=1.0,
            activation_beta=0.0,
            swiglu_fusion=1,
        )
        if not self.shared:
            return y
        expert, gate = self.shared
        share = graph.op("Sigmoid", gate.write(stack, x, stack.width, 1))
        return graph.op("com.microsoft.GatedAdd", y, expert.write(stack, x), share)

    def weights(self, stack: Stack) -> tuple[ExpertWeights, ExpertWeights]:
        """Gate and up together, and down."""
        own, shape = (stack.graph, f"{stack.layer}.{self.name}"), (self.inner, stack.width)
        return (
            ExpertWeights(*own, "gate_up_proj", ("gate_proj", "up_proj"), self.count, shape),
            ExpertWeights(*own, "down_proj", ("down_proj",), self.count, shape[::-1]),
        )
