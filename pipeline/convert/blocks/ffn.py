"""Feed-forward blocks: dense, or a mixture of experts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from greenroom.kernels.arrays import Array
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
        up, down = (
            graph.widen(graph.stacked(f"{stack.layer}.{self.name}.{name}", self.count, read))
            for name, read in (
                ("gate_up_proj", lambda expert: self._gate_and_up(stack, expert)),
                ("down_proj", lambda expert: self._down(stack, expert)),
            )
        )
        y = graph.op(
            "com.microsoft.MoE",
            *(x, graph.op("Reshape", logits, graph.ints([-1, self.count])), up, "", down),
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

    def _gate_and_up(self, stack: Stack, expert: int) -> Array:
        """Their lines by turns, which is the one order that ONNX Runtime's CPU kernel takes."""
        shape = self.inner, stack.width
        both = self._matrices(stack, expert, "gate_up_proj", ["gate_proj", "up_proj"], shape)
        return both.swapaxes(0, 1).reshape(-1, stack.width)

    def _down(self, stack: Stack, expert: int) -> Array:
        shape = stack.width, self.inner
        return self._matrices(stack, expert, "down_proj", ["down_proj"], shape).reshape(shape)

    def _matrices(
        self, stack: Stack, expert: int, joint: str, parts: list[str], shape: tuple[int, int]
    ) -> Array:
        """[parts, *shape]. Checkpoints keep each expert's apart, or all in the tensor `joint`."""
        checkpoint, own = stack.graph.package.checkpoint, f"{stack.layer}.{self.name}"
        if f"{own}.{joint}" not in checkpoint:
            return np.stack([checkpoint.tensor(f"{own}.{expert}.{p}.weight", shape) for p in parts])
        whole = self.count, len(parts) * shape[0], shape[1]
        return checkpoint.tensor(f"{own}.{joint}", whole, expert).reshape(-1, *shape)
