"""Models of real sizes with random bfloat16 weights, each as an embedding and a decoder."""

from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np
from onnx import TensorProto

from support.toy_decoder import Builder

CONTEXT = 2048
_RANDOM = np.random.default_rng(0)


@dataclass(frozen=True)
class Shape:
    name: str
    layers: int
    width: int
    inner: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    head_norms: bool

    def in_miniature(self):
        """Small enough for the stand-in."""
        sizes = {"layers": 1, "width": 32, "inner": 48, "head_size": 16, "vocabulary": 101}
        return replace(self, heads=self.heads // self.kv_heads, kv_heads=1, **sizes)

    def write(self, folder):
        embedding = Builder()
        tokens = embedding.input("input_ids", TensorProto.INT64, "batch", "tokens")
        rows = embedding.op("Gather", _random(self.vocabulary, self.width, scale=1), tokens)
        output = embedding.output("inputs_embeds", "batch", "tokens", self.width)
        embedding.op("Cast", rows, to=TensorProto.FLOAT, outputs=[output])
        embedding.save(folder / "embedding.onnx")
        _Decoder(self).save(folder / "decoder.onnx")
        return folder


SHAPES = [
    Shape("Qwen3-0.6B", 28, 1024, 3072, 16, 8, 128, 151936, head_norms=True),
    Shape("SmolVLM-256M", 30, 576, 1536, 9, 3, 64, 49280, head_norms=False),
]


def _random(*shape, scale):
    """A short run of noise, repeated. Its length is a prime, so the rows differ."""
    noise = _RANDOM.standard_normal(200_003, np.float32) * scale
    return np.resize(noise.astype(ml_dtypes.bfloat16), shape)


class _Decoder(Builder):
    def __init__(self, shape):
        super().__init__()
        self.shape, op = shape, self.op
        x = self.input("inputs_embeds", TensorProto.FLOAT, "batch", "tokens", shape.width)
        mask = self.input("attention_mask", TensorProto.INT64, "batch", "total")
        lengths = op("Sub", op("ReduceSum", mask, [1]), [1]), op("Gather", op("Shape", mask), 1)
        frequencies = 1e6 ** -np.linspace(0, 1, shape.head_size // 2)
        angles = np.outer(np.arange(CONTEXT), frequencies).astype(np.float32)
        self.shared = [op("Cast", length, to=TensorProto.INT32) for length in lengths]
        self.shared += [op("Cast", wave(angles), to=TensorProto.FLOAT) for wave in (np.cos, np.sin)]

        for layer in range(shape.layers):
            x = op("Add", x, self._attention(self._norm(x, shape.width), layer))
            y = self._norm(x, shape.width)
            gate, up = (self._linear(y, shape.width, shape.inner) for _ in range(2))
            gated = op("Mul", op("Mul", gate, op("Sigmoid", gate)), up)
            x = op("Add", x, self._linear(gated, shape.inner, shape.width))
        logits = self.output("logits", "batch", "tokens", shape.vocabulary)
        self._linear(self._norm(x, shape.width), shape.width, shape.vocabulary, outputs=[logits])

    def _linear(self, x, depth, width, **options):
        weights = self.op("Cast", _random(depth, width, scale=depth**-0.5), to=TensorProto.FLOAT)
        return self.op("MatMul", x, weights, **options)

    def _norm(self, x, size):
        return self.op("RMSNormalization", x, np.ones(size, np.float32), epsilon=1e-6)

    def _projection(self, x, heads, *, normed):
        size = self.shape.head_size
        y = self._linear(x, self.shape.width, heads * size)
        if not normed:
            return y
        by_head = self._norm(self.op("Reshape", y, [0, -1, size]), size)
        return self.op("Reshape", by_head, [0, -1, heads * size])

    def _attention(self, x, layer):
        shape, halves = self.shape, (f"{layer}.key", f"{layer}.value")
        kv = ("batch", shape.kv_heads, "length", shape.head_size)
        attended = self.op(
            "com.microsoft.GroupQueryAttention",
            self._projection(x, shape.heads, normed=shape.head_norms),
            self._projection(x, shape.kv_heads, normed=shape.head_norms),
            self._projection(x, shape.kv_heads, normed=False),
            *(self.input(f"past_key_values.{half}", TensorProto.FLOAT, *kv) for half in halves),
            *self.shared,
            outputs=[f"attention_{layer}", *(self.output(f"present.{h}", *kv) for h in halves)],
            num_heads=shape.heads,
            kv_num_heads=shape.kv_heads,
            do_rotary=1,
        )
        return self._linear(attended, shape.heads * shape.head_size, shape.width)
