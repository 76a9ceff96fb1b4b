"""A decoder in the arrangements that exporters use, written twice: in ONNX and in plain NumPy.

Its package has an every-step `embedding`, whose outputs `inputs_embeds` and `extra` are routed.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx
import yaml
from onnx import TensorProto, helper

VOCABULARY, WIDTH, INNER, EXTRA, CONTEXT = 53, 40, 56, 5, 256
HEADS, KV_HEADS, HEAD = 4, 2, 16
QKV = {"q": HEADS * HEAD, "k": KV_HEADS * HEAD, "v": KV_HEADS * HEAD}
EPSILON = 1e-3


class Builder:
    """Values are their names. A node is named after its first output."""

    def __init__(self):
        self.graph = onnx.GraphProto(name="toy")

    def input(self, name, dtype, *shape):
        self.graph.input.append(helper.make_tensor_value_info(name, dtype, shape))
        return name

    def output(self, name, *shape):
        self.graph.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))
        return name

    def op(self, operator, *inputs, outputs=(), **attributes):
        """An input that is not a name becomes an initializer."""
        domain, _, operator = operator.rpartition(".")
        names = [x if isinstance(x, str) else self._constant(x) for x in inputs]
        outputs = outputs or [f"{operator}_{len(self.graph.node)}"]
        node = helper.make_node(operator, names, outputs, outputs[0], domain=domain, **attributes)
        self.graph.node.append(node)
        return outputs[0]

    def save(self, path):
        opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
        onnx.save(helper.make_model(self.graph, opset_imports=opsets, ir_version=11), path)

    def _constant(self, value):
        name = f"constant_{len(self.graph.initializer)}"
        self.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
        return name


@dataclass(frozen=True)
class Toy:
    concat_kv: bool = False  # attention spelled out, in place of GroupQueryAttention
    packed_qkv: bool = False
    head_norms: bool = False
    biases: bool = False
    outliers: tuple = (0, 0)  # in the first layer's Q and K biases, where a head turns slowest
    skip_norms: bool = False
    interleaved: bool = False
    position_ids: bool = False
    graph_windows: tuple = (None, None)  # one for each layer
    manifest_window: int | None = None
    sinks: int | None = None

    def __str__(self):
        plain = vars(Toy())
        return ",".join(f"{k}={getattr(self, k)}" for k in plain if getattr(self, k) != plain[k])

    @cached_property
    def weights(self):
        random = np.random.default_rng(0)
        matrices = {name: (WIDTH, width) for name, width in QKV.items()}
        matrices |= {"o": (QKV["q"], WIDTH), "down": (INNER, WIDTH)}
        matrices |= {"gate": (WIDTH, INNER), "up": (WIDTH, INNER)}
        norms = {"before": WIDTH, "between": WIDTH, "q_norm": HEAD, "k_norm": HEAD}
        angles = np.outer(np.arange(CONTEXT), 100.0 ** -np.linspace(0, 1, HEAD // 2))
        weights = {
            "inputs_embeds": random.normal(size=(VOCABULARY, WIDTH)),
            "extra": random.normal(size=(VOCABULARY, EXTRA)),
            "mix": random.normal(0, 0.4, (EXTRA, WIDTH)),
            "final": random.uniform(0.5, 1.5, WIDTH),
            "head": random.normal(0, 0.2, (WIDTH, VOCABULARY)),
            "cos": np.cos(angles),
            "sin": np.sin(angles),
        }
        for layer in range(2):
            for name, shape in matrices.items():
                weights[layer, name] = random.normal(0, 1.4 * shape[0] ** -0.5, shape)
                weights[layer, name, "bias"] = random.normal(0, 0.3, shape[1]) * self.biases
            weights |= {(layer, name): random.uniform(0.5, 1.5, n) for name, n in norms.items()}
        for name, outlier in zip("qk", self.outliers, strict=True):
            weights[0, name, "bias"][HEAD // 2 - 1 :: HEAD] += outlier
        return {name: array.astype(np.float32) for name, array in weights.items()}

    def extras(self, tokens):
        """What the embedding routes to the decoder."""
        return {port: self.weights[port][None, tokens] for port in ("inputs_embeds", "extra")}

    def logits(self, tokens):
        """Every position at once, in float64, with no cache."""
        w = {name: array.astype(float) for name, array in self.weights.items()}

        def linear(x, *name):
            return x @ w[name] + w[*name, "bias"]

        x = w["inputs_embeds"][tokens] + w["extra"][tokens] @ w["mix"]
        for layer in range(2):
            y = _rms_norm(x, w[layer, "before"])
            q, k, v = (linear(y, layer, name).reshape(len(x), -1, HEAD) for name in QKV)
            if self.head_norms:
                q, k = _rms_norm(q, w[layer, "q_norm"]), _rms_norm(k, w[layer, "k_norm"])
            x = x + linear(self._attend(self._rotate(q), self._rotate(k), v, layer), layer, "o")
            y = _rms_norm(x, w[layer, "between"])
            gate, up = linear(y, layer, "gate"), linear(y, layer, "up")
            x = x + linear(gate / (1 + np.exp(-gate)) * up, layer, "down")
        return _rms_norm(x, w["final"]) @ w["head"]

    def _rotate(self, x):
        """As complex numbers. Q and K come out in one order, which is all that a score needs."""
        real, imaginary = (x[..., ::2], x[..., 1::2]) if self.interleaved else np.split(x, 2, -1)
        turns = (self.weights["cos"] + 1j * self.weights["sin"])[: len(x), None]
        turned = (real + 1j * imaginary) * turns
        return np.concatenate([turned.real, turned.imag], -1)

    def _attend(self, q, k, v, layer):
        imposed = self.manifest_window if self.sinks is not None else None
        window = self.graph_windows[layer] or imposed or CONTEXT
        query, key = np.ogrid[: len(q), : len(q)]
        is_seen = (key <= query) & ((query - key < window) | (key < (self.sinks or 0)))
        k, v = (np.repeat(x, HEADS // KV_HEADS, axis=1) for x in (k, v))
        weights = np.exp(np.einsum("qhd,khd->hqk", q, k) / np.sqrt(HEAD)) * is_seen
        weights /= weights.sum(-1, keepdims=True)
        return np.einsum("hqk,khd->qhd", weights, v).reshape(len(q), -1)

    def write(self, folder):
        """Returns `folder`, now a package."""
        embedding = Builder()
        tokens = embedding.input("input_ids", TensorProto.INT64, "batch", "tokens")
        for port, width in (("inputs_embeds", WIDTH), ("extra", EXTRA)):
            output = embedding.output(port, "batch", "tokens", width)
            embedding.op("Gather", self.weights[port], tokens, outputs=[output])
        folder.mkdir(exist_ok=True)
        embedding.save(folder / "embedding.onnx")
        _DecoderBuilder(self).save(folder / "decoder.onnx")
        (folder / "inference_metadata.yaml").write_text(yaml.safe_dump(self._manifest()))
        return folder

    @property
    def has_positions(self):
        return self.position_ids or self.concat_kv

    def _manifest(self):
        halves = [f"{layer}.{half}" for layer in range(2) for half in ("key", "value")]
        io = {
            "attention_mask_input": "attention_mask",
            "position_ids_input": "position_ids" if self.has_positions else None,
            "kv_inputs": [f"past_key_values.{half}" for half in halves],
            "kv_outputs": [f"present.{half}" for half in halves],
        }
        attention = {"sliding_window": self.manifest_window, "sink_tokens": self.sinks}
        pipeline = {
            "models": {
                "embedding": {"filename": "embedding.onnx", "io": {"token_input": "input_ids"}},
                "decoder": {"filename": "decoder.onnx", "io": io},
            },
            "dataflow": [
                {"from": f"embedding.{p}", "to": f"decoder.{p}"} for p in ("inputs_embeds", "extra")
            ],
            "strategy": {"kind": "autoregressive", "decoder": "decoder"},
            "phases": {"embedding": {"run_on": "every_step"}},
        }
        model = {"max_sequence_length": CONTEXT, "attention": attention}
        return {"model": model, "pipeline": pipeline}


def _rms_norm(x, weight):
    return x / np.sqrt(np.mean(x**2, -1, keepdims=True) + EPSILON) * weight


class _DecoderBuilder(Builder):
    def __init__(self, toy):
        super().__init__()
        self.toy, self.w, op = toy, toy.weights, self.op
        x = self.input("inputs_embeds", TensorProto.FLOAT, "batch", "tokens", WIDTH)
        extra = self.input("extra", TensorProto.FLOAT, "batch", "tokens", EXTRA)
        self.input("attention_mask", TensorProto.INT64, "batch", "total")
        if toy.has_positions:
            self.input("position_ids", TensorProto.INT64, "batch", "tokens")

        update = op("MatMul", extra, self.w["mix"])
        for layer in range(2):
            x, y = self._add_and_norm(x, update, self.w[layer, "before"])
            update = self._linear(self._attention(y, layer), layer, "o")
            x, y = self._add_and_norm(x, update, self.w[layer, "between"])
            gate, up = self._linear(y, layer, "gate"), self._linear(y, layer, "up")
            gated = op("Mul", op("Mul", gate, op("Sigmoid", gate)), up)
            update = self._linear(gated, layer, "down")
        _, y = self._add_and_norm(x, update, self.w["final"])
        logits = self.output("logits", "batch", "tokens", VOCABULARY)
        op("MatMul", y, self.w["head"], outputs=[logits])

    @cached_property
    def _tables(self):
        return self._constant(self.w["cos"]), self._constant(self.w["sin"])

    def _linear(self, x, layer, *names):
        y = self.op("MatMul", x, np.hstack([self.w[layer, name] for name in names]))
        biases = np.hstack([self.w[layer, name, "bias"] for name in names])
        return self.op("Add", y, biases) if self.toy.biases else y

    def _add_and_norm(self, x, update, weight):
        if not self.toy.skip_norms:
            total = self.op("Add", x, update)
            return total, self.op("RMSNormalization", total, weight, epsilon=EPSILON)
        total = f"total_{len(self.graph.node)}"
        operator = "com.microsoft.SkipSimplifiedLayerNormalization"
        outputs = [f"normed_{total}", "", "", total]
        return total, self.op(operator, x, update, weight, outputs=outputs, epsilon=EPSILON)

    def _head_norm(self, x, weight, width):
        heads = self.op("Reshape", x, [0, -1, HEAD])
        normed = self.op("SimplifiedLayerNormalization", heads, weight, epsilon=EPSILON)
        return self.op("Reshape", normed, [0, -1, width])

    def _attention(self, x, layer):
        toy, halves = self.toy, (f"{layer}.key", f"{layer}.value")
        if toy.packed_qkv:
            qkv = [self._linear(x, layer, *QKV), "", ""]
        else:
            qkv = [self._linear(x, layer, name) for name in QKV]
        if toy.head_norms:
            if toy.packed_qkv:
                packed, qkv = qkv[0], [f"{name}_{layer}" for name in QKV]
                self.op("Split", packed, list(QKV.values()), outputs=qkv, axis=-1)
            for i, name in enumerate("qk"):
                qkv[i] = self._head_norm(qkv[i], self.w[layer, f"{name}_norm"], QKV[name])
        past = [
            self.input(f"past_key_values.{half}", TensorProto.FLOAT, "batch", KV_HEADS, "old", HEAD)
            for half in halves
        ]
        present = [self.output(f"present.{h}", "batch", KV_HEADS, "kept", HEAD) for h in halves]
        if toy.concat_kv:
            return self._spelled_out(*qkv, past, present)
        last = self.op("Sub", self.op("ReduceSum", "attention_mask", [1]), [1])
        total = self.op("Gather", self.op("Shape", "attention_mask"), 1)
        return self.op(
            "com.microsoft.GroupQueryAttention",
            *qkv,
            *past,
            *(self.op("Cast", length, to=TensorProto.INT32) for length in (last, total)),
            *self._tables,
            "position_ids" if toy.position_ids else "",
            outputs=[f"attention_{layer}", *present],
            num_heads=HEADS,
            kv_num_heads=KV_HEADS,
            do_rotary=1,
            rotary_interleaved=int(toy.interleaved),
            local_window_size=toy.graph_windows[layer] or -1,
        )

    def _spelled_out(self, q, k, v, past, present):
        op, tables = self.op, self._tables
        q, k, v = (
            op("Transpose", op("Reshape", x, [0, 0, -1, HEAD]), perm=[0, 2, 1, 3])
            for x in (q, k, v)
        )
        q, k = (op("RotaryEmbedding", x, *tables, "position_ids") for x in (q, k))
        shared_head = np.arange(HEADS) // (HEADS // KV_HEADS)
        k, v = (
            op("Gather", op("Concat", old, new, outputs=[kept], axis=2), shared_head, axis=1)
            for old, new, kept in zip(past, (k, v), present, strict=True)
        )
        scores = op("MatMul", q, op("Transpose", k, perm=[0, 1, 3, 2]))
        scores = op("Mul", scores, np.float32(HEAD**-0.5))
        first_hidden = op("Add", op("Gather", op("Shape", past[0]), 2), 1)
        everywhere = op("Expand", np.float32(-1e9), op("Shape", scores, start=2))
        weights = op("Softmax", op("Add", scores, op("Trilu", everywhere, first_hidden)))
        attended = op("Transpose", op("MatMul", weights, v), perm=[0, 2, 1, 3])
        return op("Reshape", attended, [0, 0, -1])
