"""Models of real sizes with random bfloat16 weights, each as an embedding and a decoder."""

import math
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np
from onnx import TensorProto

from generation import spec_of
from greenroom.pipeline.backends.native.compile.decoder import lower_decoder
from greenroom.pipeline.backends.native.compile.encoder import cut_encoder
from greenroom.pipeline.backends.native.compile.trunk import Trunk
from greenroom.pipeline.backends.native.compile.weights.precision import at_precision
from greenroom.pipeline.package.graph import Graph
from support.toy_decoder import Builder

CONTEXT = 2048
_SLACK = 1 << 17  # numbers by which tensors in one file may be shifted


@dataclass(frozen=True)
class Recurrence:
    """Gated linear attention, in all layers but every `period`th."""

    key_heads: int
    heads: int
    head_size: int
    period: int = 4


@dataclass(frozen=True)
class Shape:
    name: str
    layers: int
    width: int
    inner: int  # of the MLP, and of each expert
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    head_norms: bool = True
    recurrence: Recurrence | None = None
    experts: int = 0  # beside a shared one
    chosen: int = 0

    def in_miniature(self):
        """Small enough for the stand-in. They share sizes, and so compiled kernels."""
        sizes = {"width": 64, "inner": 32, "heads": 2, "kv_heads": 1, "head_size": 16}
        recurrence = self.recurrence and Recurrence(1, 2, 16, period=2)
        mixture = {"experts": min(self.experts, 4), "chosen": min(self.chosen, 2)}
        layers = 2 if recurrence else 1
        return replace(
            self, layers=layers, vocabulary=67, recurrence=recurrence, **sizes, **mixture
        )

    def write(self, folder):
        embedding = _Noisy(folder)
        tokens = embedding.input("input_ids", TensorProto.INT64, "batch", "tokens")
        rows = embedding.op("Gather", embedding.noise(self.vocabulary, self.width, depth=1), tokens)
        output = embedding.output("inputs_embeds", "batch", "tokens", self.width)
        embedding.op("Cast", rows, to=TensorProto.FLOAT, outputs=[output])
        embedding.save(folder / "embedding.onnx")
        _Decoder(self, folder).save(folder / "decoder.onnx")
        return folder

    def lowered(self, folder, precision):
        lowered = lower_decoder(spec_of(self.write(folder), CONTEXT), with_embedding=True)
        return replace(lowered, plan=at_precision(lowered.plan, precision))


QWEN3 = Shape("Qwen3-0.6B", 28, 1024, 3072, 16, 8, 128, 151936)
SMOLVLM = Shape("SmolVLM-256M", 30, 576, 1536, 9, 3, 64, 49280, head_norms=False)
SEVEN_B = Shape("Qwen2.5-7B", 28, 3584, 18944, 28, 4, 128, 152064, head_norms=False)
HYBRID = Shape(
    "Qwen3.5-0.8B", 24, 1024, 3584, 8, 2, 256, 248320, recurrence=Recurrence(16, 16, 128)
)
# Qwen3.5-35B-A3B's layers, with so few of them, of experts and of tokens that it loads quickly.
MIXTURE = Shape(
    "Mixture",
    4,
    2048,
    512,
    16,
    2,
    256,
    32768,
    recurrence=Recurrence(16, 32, 128),
    experts=32,
    chosen=8,
)


@dataclass(frozen=True)
class Tower:
    """A vision encoder's layers, as in SigLIP."""

    name: str
    layers: int
    width: int
    inner: int
    heads: int
    frames: int  # of a picture

    def in_miniature(self):
        return replace(self, layers=1, width=32, inner=32, heads=2, frames=8)

    def trunk(self, folder):
        graph, width = _Noisy(folder), self.width
        op, linear, ones = graph.op, graph.linear, np.ones(width, np.float32)
        x = graph.input("x", TensorProto.FLOAT, "items", "frames", width)
        for _ in range(self.layers):
            y = op("LayerNormalization", x, ones, 0 * ones)
            qkv = (linear(y, width, width) for _ in "qkv")
            y = op("com.microsoft.MultiHeadAttention", *qkv, num_heads=self.heads)
            x = op("Add", x, linear(y, width, width))
            y = linear(op("LayerNormalization", x, ones, 0 * ones), width, self.inner)
            x = op("Add", x, linear(op("Gelu", y), self.inner, width))
        graph.output(x, "items", "frames", width)
        graph.save(folder / "encoder.onnx")
        [trunk] = (p for p in cut_encoder(Graph(folder / "encoder.onnx")) if isinstance(p, Trunk))
        return trunk


SIGLIP = Tower("SmolVLM's encoder", 12, 768, 3072, 12, 1024)


class _Noisy(Builder):
    """Tensors of one size overlap in one file, so that a 7B model takes little time and disk."""

    def __init__(self, folder):
        super().__init__()
        self._folder = folder

    def noise(self, *shape, depth):
        """A short run, repeated. Its length is a prime, so the rows differ."""
        count, number = math.prod(shape), len(self.graph.initializer)
        path = self._folder / f"noise-{count}-{depth}.bin"
        if not path.exists():
            run = np.random.default_rng([count, depth]).standard_normal(200_003) * depth**-0.5
            np.resize(run.astype(ml_dtypes.bfloat16).view(np.uint16), count + _SLACK).tofile(path)
        tensor = self.graph.initializer.add(name=f"{path.stem}-{number}", dims=shape)
        tensor.data_type, tensor.data_location = TensorProto.BFLOAT16, TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value=path.name)
        tensor.external_data.add(key="offset", value=str(2 * (101 * number % _SLACK)))
        tensor.external_data.add(key="length", value=str(2 * count))
        return tensor.name

    def weights(self, *shape, depth):
        return self.op("Cast", self.noise(*shape, depth=depth), to=TensorProto.FLOAT)

    def linear(self, x, depth, width, **options):
        return self.op("MatMul", x, self.weights(depth, width, depth=depth), **options)


class _Decoder(_Noisy):
    def __init__(self, shape, folder):
        super().__init__(folder)
        self.shape, op = shape, self.op
        x = self.input("inputs_embeds", TensorProto.FLOAT, "batch", "tokens", shape.width)
        mask = self.input("attention_mask", TensorProto.INT64, "batch", "total")
        lengths = op("Sub", op("ReduceSum", mask, [1]), [1]), op("Gather", op("Shape", mask), 1)
        frequencies = 1e6 ** -np.linspace(0, 1, shape.head_size // 2)
        angles = np.outer(np.arange(CONTEXT), frequencies).astype(np.float32)
        self.shared = [op("Cast", length, to=TensorProto.INT32) for length in lengths]
        self.shared += [op("Cast", wave(angles), to=TensorProto.FLOAT) for wave in (np.cos, np.sin)]

        for layer in range(shape.layers):
            is_recurrent = shape.recurrence and (layer + 1) % shape.recurrence.period
            mixer = self._delta_rule if is_recurrent else self._attention
            x = op("Add", x, mixer(self._norm(x, shape.width), layer))
            mlp = self._experts if shape.experts else self._mlp
            x = op("Add", x, mlp(self._norm(x, shape.width)))
        logits = self.output("logits", "batch", "tokens", shape.vocabulary)
        self.linear(self._norm(x, shape.width), shape.width, shape.vocabulary, outputs=[logits])

    def _carried(self, name, *shape):
        past = self.input(f"past_key_values.{name}", TensorProto.FLOAT, "batch", *shape)
        return past, self.output(f"present.{name}", "batch", *shape)

    def _mlp(self, x):
        op, width, inner = self.op, self.shape.width, self.shape.inner
        gate, up = (self.linear(x, width, inner) for _ in range(2))
        return self.linear(op("Mul", op("Mul", gate, op("Sigmoid", gate)), up), inner, width)

    def _experts(self, x):
        op, width, inner, count = self.op, self.shape.width, self.shape.inner, self.shape.experts
        routed = op(
            "com.microsoft.MoE",
            x,
            op("Reshape", self.linear(x, width, count), [-1, count]),
            self.weights(count, 2 * inner, width, depth=width),
            "",
            self.weights(count, width, inner, depth=inner),
            k=self.shape.chosen,
            activation_type="swiglu",
            swiglu_fusion=1,
            normalize_routing_weights=1,
        )
        share = op("Sigmoid", self.linear(x, width, 1))
        return op("com.microsoft.GatedAdd", routed, self._mlp(x), share)

    def _delta_rule(self, x, layer):
        op, width, sizes = self.op, self.shape.width, self.shape.recurrence
        heads, size = sizes.heads, sizes.head_size
        keys, values = sizes.key_heads * size, heads * size
        channels = 2 * keys + values
        past, present = self._carried(f"{layer}.conv", channels, 3)
        mixed = op(
            "com.microsoft.CausalConvWithState",
            op("Transpose", self.linear(x, width, channels), perm=[0, 2, 1]),
            *(self.weights(channels, 1, 4, depth=4), "", past),
            activation="silu",
            outputs=[f"mixed_{layer}", present],
        )
        q, k, v, decay, beta = (f"{name}_{layer}" for name in ("q", "k", "v", "decay", "beta"))
        by_token = op("Transpose", mixed, perm=[0, 2, 1])
        op("Split", by_token, [keys, keys, values], axis=-1, outputs=[q, k, v])
        q, k = (op("LpNormalization", op("Reshape", y, [0, 0, -1, size])) for y in (q, k))
        q, k = (op("Reshape", y, [0, 0, -1]) for y in (q, k))

        z, a, b = (self.linear(x, width, columns) for columns in (values, heads, heads))
        rates = np.zeros(heads, np.float32), np.full(heads, -0.1, np.float32)
        op("com.microsoft.LinearAttentionGate", a, *rates, b, outputs=[decay, beta])
        past, present = self._carried(f"{layer}.recurrent", heads, size, size)
        read = op(
            "com.microsoft.LinearAttention",
            *(q, k, v, past, decay, beta),
            q_num_heads=sizes.key_heads,
            kv_num_heads=heads,
            outputs=[f"read_{layer}", present],
        )
        gated = op("com.microsoft.GatedRMSNorm", read, np.ones(size, np.float32), z)
        return self.linear(gated, values, width)

    def _norm(self, x, size):
        return self.op("RMSNormalization", x, np.ones(size, np.float32), epsilon=1e-6)

    def _projection(self, x, heads, *, normed):
        size = self.shape.head_size
        y = self.linear(x, self.shape.width, heads * size)
        if not normed:
            return y
        by_head = self._norm(self.op("Reshape", y, [0, -1, size]), size)
        return self.op("Reshape", by_head, [0, -1, heads * size])

    def _attention(self, x, layer):
        shape, kv = self.shape, (self.shape.kv_heads, "length", self.shape.head_size)
        halves = [self._carried(f"{layer}.{half}", *kv) for half in ("key", "value")]
        attended = self.op(
            "com.microsoft.GroupQueryAttention",
            self._projection(x, shape.heads, normed=shape.head_norms),
            self._projection(x, shape.kv_heads, normed=shape.head_norms),
            self._projection(x, shape.kv_heads, normed=False),
            *(past for past, _ in halves),
            *self.shared,
            outputs=[f"attention_{layer}", *(present for _, present in halves)],
            num_heads=shape.heads,
            kv_num_heads=shape.kv_heads,
            do_rotary=1,
        )
        columns = shape.heads * shape.head_size
        if shape.recurrence:  # Qwen3.5 gates this layer's output too
            gate = self.op("Sigmoid", self.linear(x, shape.width, columns))
            attended = self.op("Mul", attended, gate)
        return self.linear(attended, columns, shape.width)
