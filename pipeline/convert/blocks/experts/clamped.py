"""Experts with biases and a clamped SwiGLU, in floats or in MXFP4, as gpt-oss has them."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from greenroom.kernels.plan import Swiglu
from greenroom.pipeline.convert.blocks.products import Product
from greenroom.pipeline.convert.blocks.stack import Stack
from greenroom.pipeline.convert.writer import GraphWriter
from greenroom.pipeline.errors import ModelError

_BLOCK = 32  # numbers that share a scale in MXFP4


@dataclass(frozen=True)
class ClampedExperts:
    """The checkpoint has gate and up by turns, which is the order that ONNX Runtime takes."""

    name: str
    router: Product
    count: int
    chosen: int
    inner: int
    swiglu: Swiglu

    def write(self, stack: Stack, x: str) -> str:
        graph, own = stack.graph, f"{stack.layer}.{self.name}"
        logits = self.router.write(stack, x, stack.width, self.count)
        inputs = [x, graph.op("Reshape", logits, graph.ints([-1, self.count]))]
        shapes = {"gate_up": (2 * self.inner, stack.width), "down": (stack.width, self.inner)}
        is_mxfp4 = f"{own}.down_proj_blocks" in graph.package.checkpoint
        read = self._mxfp4 if is_mxfp4 else self._floats
        for part, (lines, depth) in shapes.items():
            inputs += read(graph, f"{own}.{part}_proj", lines, depth)
            inputs.append(graph.weight(f"{own}.{part}_proj_bias", (self.count, lines)))
        settings: dict[str, Any] = {
            "k": self.chosen,
            "normalize_routing_weights": 1,
            "activation_type": "swiglu",
            "activation_alpha": float(self.swiglu.alpha),
            "activation_beta": float(self.swiglu.beta),
            "swiglu_limit": float(self.swiglu.limit),
            "swiglu_fusion": 1,
        }
        if not is_mxfp4:
            return graph.op("com.microsoft.MoE", *inputs, **settings)
        unscaled = graph.constant(f"{self.count} ones", np.ones(self.count, np.float32))
        return graph.op(
            "com.microsoft.QMoE",
            *(*inputs, *[""] * 7, unscaled, unscaled),
            **settings,
            quant_type="fp4",
            expert_weight_bits=4,
            block_size=_BLOCK,
            weights_prepacked=1,  # which for MXFP4 means line by line, as the checkpoint has them
        )

    def _floats(self, graph: GraphWriter, name: str, lines: int, depth: int) -> list[str]:
        tensor, shape = graph.package.checkpoint.tensor, (self.count, depth, lines)
        return [graph.widen(graph.stacked(name, self.count, lambda n: tensor(name, shape, n).T))]

    def _mxfp4(self, graph: GraphWriter, name: str, lines: int, depth: int) -> list[str]:
        """The codes and the scales, byte for byte."""
        if depth % _BLOCK:
            raise ModelError(f"{name} is in MXFP4, but {depth} inputs are not whole blocks of 32")
        shards, blocks = graph.package.checkpoint.shards, (self.count, lines, depth // _BLOCK)
        codes = shards.array(f"{name}_blocks", (*blocks, _BLOCK // 2), ["U8"])
        scales = shards.array(f"{name}_scales", blocks, ["U8", "F8_E8M0"])
        return [
            graph.in_pieces(f"{name}_blocks", codes, (self.count, lines, depth // 2)),
            graph.in_pieces(f"{name}_scales", scales.view(ml_dtypes.float8_e8m0fnu), blocks),
        ]
