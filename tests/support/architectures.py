"""Tiny decoders, layer by layer, in the forms that GenAI's builder and Mobius export.

`write(folder, *layers)` makes a package, and `plain_logits` runs it on ONNX Runtime alone.
"""

import json
from functools import cached_property, partial

import ml_dtypes
import numpy as np
from onnx import TensorProto

from support.plain_ort import open_session
from support.toy_decoder import Builder

VOCABULARY, WIDTH, CONTEXT, FRAMES = 61, 64, 200, 45
FLOAT, INT32, INT64 = TensorProto.FLOAT, TensorProto.INT32, TensorProto.INT64
MS = "com.microsoft."


class Decoder(Builder):
    """Each layer is a method that takes the normalised rows and returns what to add to them."""

    def __init__(self, rounded_to=np.float32):
        super().__init__()
        self.random, self.rounded_to = np.random.default_rng(0), rounded_to
        self.ids = self.input("input_ids", INT64, "batch", "new")
        self.encoder, self.last_kv = None, None

    def weight(self, *shape, depth=None):
        numbers = self.random.normal(0, (depth or shape[0]) ** -0.5, shape)
        return numbers.astype(self.rounded_to).astype(np.float32)

    def gains(self, size):
        return self.random.uniform(0.5, 1.5, size).astype(np.float32)

    def linear(self, x, width, depth=WIDTH):
        return self.op("MatMul", x, self.weight(depth, width))

    def silu(self, x):
        return self.op("Mul", x, self.op("Sigmoid", x))

    def split(self, x, *sizes):
        names = [f"{x}_part{number}" for number in range(len(sizes))]
        self.op("Split", x, sizes, axis=-1, outputs=names)
        return names

    def by_head(self, x, size, function):
        return self.op("Reshape", function(self.op("Reshape", x, [0, 0, -1, size])), [0, 0, -1])

    def carried(self, kind, *shape):
        """A past and its present."""
        name = f"{len(self.graph.node)}.{kind}"
        grown = ["total" if size == "past" else size for size in shape]
        past = self.input(f"past_key_values.{name}", FLOAT, "batch", *shape)
        return past, self.output(f"present.{name}", "batch", *grown)

    def kv(self, heads, size):
        halves = [self.carried(half, heads, "past", size) for half in ("key", "value")]
        past, self.last_kv = zip(*halves, strict=True)
        return past, [f"attended{len(self.graph.node)}", *self.last_kv]

    def tables(self, pairs):
        angles = np.outer(np.arange(CONTEXT), 50.0 ** -np.linspace(0, 1, pairs))
        return [self._constant(wave(angles).astype(np.float32)) for wave in (np.cos, np.sin)]

    @cached_property
    def mask(self):
        return self.input("attention_mask", INT64, "batch", "total")

    @cached_property
    def positions(self):
        return self.input("position_ids", INT64, "batch", "new")

    @cached_property
    def axes(self):
        return self.input("position_ids", INT64, 3, "batch", "new")

    @cached_property
    def lengths(self):
        last = self.op("Sub", self.op("ReduceSum", self.mask, [1], keepdims=0), 1)
        total = self.op("Gather", self.op("Shape", self.mask), 1)
        return [self.op("Cast", length, to=INT32) for length in (last, total)]

    def additive_mask(self, sees):
        """`sees(graph, age)` tells by how much a key may be older than its query."""
        op = self.op
        places = op("CumSum", self.mask, 1)
        new, total = (op("Shape", x, start=1, end=2) for x in (self.ids, self.mask))
        own = op("Slice", places, op("Sub", total, new), total, [1])
        age = op("Sub", op("Unsqueeze", own, [2]), op("Unsqueeze", places, [1]))
        seen = op("And", op("GreaterOrEqual", age, 0), sees(self, age))
        return op("Unsqueeze", op("Where", seen, np.float32(0), np.float32(-3e38)), [1])

    def mlp(self, x):
        gate = self.op("Gelu", self.linear(x, 40), approximate="tanh")
        return self.linear(self.op("Mul", gate, self.linear(x, 40)), WIDTH, 40)

    def biased_mlp(self, x):
        gate, up = (self.op("Add", self.linear(x, 40), self.weight(40, depth=1)) for _ in "gu")
        return self.linear(self.op("Mul", self.silu(gate), up), WIDTH, 40)

    def delta_rule(self, x, spelled_out=False, **attributes):
        op, keys, heads, size, values = self.op, 2 * 8, 6, 8, 6 * 24
        channels = 2 * keys + values
        past, present = self.carried("conv", channels, 2)
        mixed = op(
            f"{MS}CausalConvWithState",
            op("Transpose", self.linear(x, channels), perm=[0, 2, 1]),
            *(self.weight(channels, 1, 3, depth=3), self.weight(channels), past),
            activation="silu",
            outputs=[f"{present}_mixed", present],
        )
        q, k, v = self.split(op("Transpose", mixed, perm=[0, 2, 1]), keys, keys, values)
        z, a, b = (self.linear(x, width) for width in (values, heads, heads))
        shift, rate = self.weight(heads), -self.gains(heads) / 4

        def unit(y):
            if spelled_out:
                return op("Div", y, op("Sqrt", op("ReduceSumSquare", y, [-1])))
            return op("LpNormalization", y)

        q, k = op("Mul", self.by_head(q, size, unit), np.float32(0.7)), self.by_head(k, size, unit)
        if spelled_out:
            gates = op("Mul", rate, op("Softplus", op("Add", a, shift))), op("Sigmoid", b)
        else:
            gates = [f"{a}_decay", f"{b}_beta"]
            op(f"{MS}LinearAttentionGate", a, shift, rate, b, outputs=gates)
        past, present = self.carried("recurrent", heads, size, 24)
        attributes |= {"q_num_heads": 2, "kv_num_heads": heads, "outputs": [f"{q}_read", present]}
        y = op(f"{MS}LinearAttention", q, k, v, past, *gates, **attributes)
        if not spelled_out:
            return self.linear(op(f"{MS}GatedRMSNorm", y, self.gains(24), z), WIDTH, values)
        y, z = (op("Reshape", rows, [-1, 24]) for rows in (y, z))
        y = op("Mul", op("RMSNormalization", y, self.gains(24)), self.silu(z))
        shape = op("Concat", op("Shape", x, end=2), [values], axis=0)
        return self.linear(op("Reshape", y, shape), WIDTH, values)

    def gated_attention(self, x, layout=1):
        """Each head has an output gate, and rotates half its columns by three axes of positions."""
        op, tables = self.op, self.tables(8)
        halves = self.split(op("Reshape", self.linear(x, 4 * 64), [0, 0, 4, 64]), 32, 32)
        q, gate = (op("Reshape", half, [0, 0, -1]) for half in halves)

        def prepare(y, heads):
            y = self.by_head(y, 32, lambda y: op("RMSNormalization", y, self.gains(32)))
            sections = {"mrope_section": [4, 2, 2], "mrope_layout": layout, "num_heads": heads}
            return op(
                f"{MS}MRotaryEmbedding", y, self.axes, *tables, rotary_embedding_dim=16, **sections
            )

        qkv = prepare(q, 4), prepare(self.linear(x, 64), 2), self.linear(x, 64)
        past, outputs = self.kv(2, 32)
        heads = {"num_heads": 4, "kv_num_heads": 2, "outputs": outputs}
        y = op(f"{MS}GroupQueryAttention", *qkv, *past, *self.lengths, **heads)
        return self.linear(op("Mul", y, op("Sigmoid", gate)), WIDTH, 128)

    def computed_rotary(self, x, axes=None):
        """Without tables. `axes` names each pair's axis of positions."""
        op = self.op
        places = op("Cast", self.axes if axes else self.positions, to=FLOAT)
        if axes:
            places = op("Gather", op("Transpose", places, perm=[1, 2, 0]), axes, axis=2)
        else:
            places = op("Unsqueeze", places, [-1])
        angles = op("Mul", places, np.float32(50.0 ** -np.linspace(0, 1, 6)))
        waves = [op("Mul", op(wave, angles), np.float32(1.2)) for wave in ("Cos", "Sin")]

        def prepare(heads):
            y = self.linear(x, heads * 16)
            y = self.by_head(y, 16, lambda y: op("RMSNormalization", y, self.gains(16)))
            return op("RotaryEmbedding", y, *waves, num_heads=heads, rotary_embedding_dim=12)

        qkv = prepare(4), prepare(2), self.linear(x, 32)
        past, outputs = self.kv(2, 16)
        heads = {"num_heads": 4, "kv_num_heads": 2, "outputs": outputs}
        return self.linear(op(f"{MS}GroupQueryAttention", *qkv, *past, *self.lengths, **heads), 64)

    def masked_attention(self, x, size=16, window=CONTEXT, shared=False, sees=None, **attributes):
        """ONNX's own operator. V has a norm without weights."""
        op, tables = self.op, self.tables(size // 2)
        waves = [op("Gather", table, self.positions) for table in tables]
        mask = self.additive_mask(sees or (lambda graph, age: graph.op("Less", age, window)))
        q = op("RotaryEmbedding", self.linear(x, 4 * size), *waves, num_heads=4)
        attributes |= {"q_num_heads": 4, "kv_num_heads": 2}

        def unit(y):
            mean = op("ReduceMean", op("Mul", y, y), [-1])
            return op("Div", y, op("Sqrt", op("Add", mean, np.float32([0.1]))))

        if shared:
            by_token = (op("Transpose", half, perm=[0, 2, 1, 3]) for half in self.last_kv)
            kv = [op("Reshape", half, [0, 0, 2 * size]) for half in by_token]
            return self.linear(op("Attention", q, *kv, mask, **attributes), WIDTH, 4 * size)
        k = op("RotaryEmbedding", self.linear(x, 2 * size), *waves, num_heads=2)
        v = self.by_head(self.linear(x, 2 * size), size, unit)
        past, outputs = self.kv(2, size)
        y = op("Attention", q, k, v, mask, *past, is_causal=1, outputs=outputs, **attributes)
        return self.linear(y, WIDTH, 4 * size)

    def one_head_rotated_in_part(self, x):
        y = self.op("Reshape", self.linear(x, 32), [0, 0, 1, 32])
        y = self.op("Transpose", y, perm=[0, 2, 1, 3])
        y = self.op("RotaryEmbedding", y, *self.tables(4), self.positions, rotary_embedding_dim=8)
        y = self.op("Reshape", self.op("Transpose", y, perm=[0, 2, 1, 3]), [0, 0, 32])
        return self.linear(y, WIDTH, 32)

    def grouped_attention(self, x, shared=False, sinks=False, **attributes):
        op, q = self.op, self.linear(x, 64)
        if shared:
            shape = op("Concat", op("Shape", x, end=1), [0, 32], axis=0)
            kv = [op("ConstantOfShape", shape)] * 2 + list(self.last_kv)
            outputs = [f"{q}_{name}" for name in ("attended", "key", "value")]
        else:
            new = self.linear(x, 32), self.linear(x, 32)
            past, outputs = self.kv(2, 16)
            kv = [*new, *past]
        attributes |= {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1, "outputs": outputs}
        others = [*self.tables(8), *(["", "", 3 * self.gains(4)] if sinks else [])]
        y = op(f"{MS}GroupQueryAttention", q, *kv, *self.lengths, *others, **attributes)
        return self.linear(y, WIDTH)

    def learned_positions(self, x):
        """Whisper's self-attention, whose positions are counted from its past."""
        op = self.op
        past, outputs = self.kv(4, 16)
        start = op("Shape", past[0], start=2, end=3)
        end = op("Add", start, op("Shape", self.ids, start=1))
        x = op("Add", x, op("Slice", self.weight(CONTEXT, WIDTH, depth=1), start, end, [0]))
        x = op("LayerNormalization", x, self.gains(WIDTH), self.weight(WIDTH))
        q, v = (op("Add", self.linear(x, WIDTH), self.weight(WIDTH)) for _ in "qv")
        inputs = q, self.linear(x, WIDTH), v, "", "", "", *past
        y = op(f"{MS}MultiHeadAttention", *inputs, num_heads=4, unidirectional=1, outputs=outputs)
        skip = x, self.gains(WIDTH), self.weight(WIDTH), self.weight(WIDTH)
        return op(f"{MS}SkipLayerNormalization", y, *skip)

    def cross_attention(self, x, projected=False):
        """Over K and V from the encoder, or over its output, which the decoder projects."""
        op, q = self.op, self.linear(x, WIDTH)
        encoder = self.encoder = Builder()
        sound = encoder.input("input_features", FLOAT, "batch", FRAMES, WIDTH)
        if not projected:
            name = encoder.output("encoder_hidden_states", "batch", FRAMES, WIDTH)
            encoder.op("Identity", sound, outputs=[name])
            hidden = self.input(name, FLOAT, "batch", "frames", WIDTH)
            k, v = self.linear(hidden, WIDTH), self.linear(hidden, WIDTH)
            v = op("Add", v, self.weight(WIDTH))
            return op("Attention", q, k, v, q_num_heads=4, kv_num_heads=4, scale=1.0)
        kv, shape = [], ("batch", 4, FRAMES, 16)
        for half in ("key", "value"):
            rows = encoder.op("MatMul", sound, self.weight(WIDTH, WIDTH))
            heads = encoder.op("Reshape", rows, [0, 0, 4, 16])
            name = encoder.output(f"present_{half}_cross_0", *shape)
            encoder.op("Transpose", heads, perm=[0, 2, 1, 3], outputs=[name])
            kv.append(self.input(f"past_{half}_cross_0", FLOAT, *shape))
        return op(f"{MS}MultiHeadAttention", q, *kv, num_heads=4, scale=1.0)

    def experts(self, x, count=5, bits=None, bias=0, zeros=False, **attributes):
        """With a shared expert. `bits` quantises them, in blocks if `block_size` is given."""
        op, block = self.op, attributes.get("block_size")
        is_fp4 = attributes.get("quant_type") == "fp4"
        router = op("Reshape", self.linear(x, count), [-1, count])

        def stack(lines, depth):
            biases = self.weight(count, lines, depth=1) * np.float32(bias)
            if not bits:
                return self.weight(count, lines, depth, depth=depth), biases
            codes = self.random.integers(0, 256, (count, lines, depth * bits // 8), np.uint8)
            scales = self.gains((count, lines, depth // block) if block else (count, lines))
            if is_fp4:
                return codes, (scales**3 / 32).astype(ml_dtypes.float8_e8m0fnu), biases
            return codes, scales * np.float32(2 ** (2 - bits) / depth**0.5), biases

        usual = {"activation_type": "swiglu", "swiglu_fusion": 1, "normalize_routing_weights": 1}
        usual |= {"k": 2} | ({"expert_weight_bits": bits} if bits else {})
        settings = usual | attributes
        is_gated, fusion = settings["activation_type"] == "swiglu", settings["swiglu_fusion"]
        weights = [*stack(64 if is_gated else 32, WIDTH), *stack(WIDTH, 32)]
        (gate, gate_bias), (up, up_bias) = ([w[:, n::2] for w in weights[:2]] for n in (0, 1))
        if fusion == 2:
            weights[:2] = np.hstack([gate, up]), np.hstack([gate_bias, up_bias])
        if fusion == 0 and is_gated:
            weights = [gate, gate_bias, *weights[2:], up, up_bias]
        if zeros:
            points = (self.random.choice([0x79, 0x87], (count, 64, n)) for n in (bits // 4, 1))
            weights += ["", "", "", *(array.astype(np.uint8) for array in points)]
        if is_fp4:  # ONNX Runtime rounds its weights, unless their factors are powers of two
            weights += [*[""] * 7, *self.random.choice(np.float32([0.5, 1, 2]), (2, count))]
        y = op(f"{MS}{'Q' if bits else ''}MoE", x, router, *weights, **settings)
        return op(f"{MS}GatedAdd", y, self.mlp(x), op("Sigmoid", self.linear(x, 1)))

    def streams(self, x):
        """Gemma 3n's AltUp: four streams, mixed by what the token itself gives."""
        op = self.op
        streams = op("Reshape", x, [0, 0, 4, 16])
        shares = op("Reshape", op("Tanh", self.linear(x, 12)), [0, 0, 3, 4])
        mixed = op("MatMul", self.weight(4, 3), op("MatMul", shares, streams))
        return op("Reshape", op("Add", streams, mixed), [0, 0, WIDTH])

    def magnitudes(self, x):
        """Gemma 3n's sparsity by the deviation, its matching of magnitudes, and a norm after."""
        op, y, outputs = self.op, self.linear(x, WIDTH), [f"{x}_standard", "", f"{x}_scale"]
        op("LayerNormalization", y, self.gains(WIDTH), -self.gains(WIDTH), outputs=outputs)
        y = op("Div", op("Relu", outputs[0]), outputs[2])
        wanted = op("Sqrt", op("ReduceSumSquare", op("Reshape", x, [0, 0, 4, 16]), [-1]))
        y = op("Reshape", y, [0, 0, 4, 16])
        own = op("Max", op("Sqrt", op("ReduceMean", op("Mul", y, y), [-1])), np.float32(0.2))
        y = op("Reshape", op("Mul", y, op("Div", wanted, own)), [0, 0, WIDTH])
        return op("RMSNormalization", op("Tanh", y), self.gains(WIDTH))

    def every_expert(self, x):
        op, best = self.op, [f"{x}_best", f"{x}_chosen"]
        op("TopK", self.linear(x, 3), [2], outputs=best)
        shares, total = op("Softmax", best[0]), None
        for expert in range(3):
            is_chosen = op("Cast", op("Equal", best[1], expert), to=FLOAT)
            y = op("Mul", self.mlp(x), op("ReduceSum", op("Mul", shares, is_chosen), [-1]))
            total = op("Add", total, y) if total else y
        return total


MASKED, GROUPED, EXPERTS = Decoder.masked_attention, Decoder.grouped_attention, Decoder.experts
CLAMPED = partial(EXPERTS, bias=1, activation_alpha=1.702, activation_beta=1.0, swiglu_limit=1.5)
ARCHITECTURES = {
    "hybrid": [Decoder.delta_rule, Decoder.mlp, Decoder.gated_attention, Decoder.delta_rule],
    "hybrid, spelled out": [MASKED, partial(Decoder.delta_rule, spelled_out=True, scale=0.5)],
    "no attention": [Decoder.delta_rule, Decoder.mlp],
    "rotary in sections": [partial(Decoder.gated_attention, layout=0)],
    "computed rotary": [Decoder.computed_rotary, Decoder.mlp],
    "computed rotary on axes": [partial(Decoder.computed_rotary, axes=[0, 1, 2, 0, 1, 0])],
    "rotary on one head": [MASKED, Decoder.one_head_rotated_in_part],
    "experts": [Decoder.delta_rule, EXPERTS, GROUPED, partial(EXPERTS, count=9, k=4)],
    "experts, not renormalised": [GROUPED, partial(EXPERTS, normalize_routing_weights=0)],
    "int4 experts": [GROUPED, partial(EXPERTS, bits=4, block_size=32)],
    "int4 experts, by column": [GROUPED, partial(EXPERTS, bits=4)],
    "int4 experts, with zero points": [
        GROUPED,
        partial(EXPERTS, bits=4, block_size=32, zeros=True),
    ],
    "int8 experts, by column": [GROUPED, partial(EXPERTS, bits=8)],
    "experts without gates": [GROUPED, partial(EXPERTS, activation_type="silu", swiglu_fusion=0)],
    "sinks and clamped experts": [partial(GROUPED, sinks=True, local_window_size=9), CLAMPED],
    "clamped int4 experts": [GROUPED, partial(CLAMPED, bits=4, block_size=32)],
    "MXFP4 experts": [
        GROUPED,
        partial(CLAMPED, bits=4, block_size=32, quant_type="fp4", weights_prepacked=1),
    ],
    "a sink at zero, and a biased gate": [partial(GROUPED, smooth_softmax=1), Decoder.biased_mlp],
    "every expert": [GROUPED, Decoder.every_expert],
    "streams and magnitudes": [Decoder.streams, Decoder.magnitudes, GROUPED, Decoder.streams],
    "shared KV, by masks": [
        partial(MASKED, window=9, softcap=2.0),
        partial(MASKED, window=5, shared=True),
        partial(MASKED, size=24),
        partial(MASKED, size=24, shared=True),
    ],
    "shared KV, grouped": [
        partial(GROUPED, local_window_size=9, softcap=2.0),
        partial(GROUPED, local_window_size=9, shared=True),
    ],
    "cross KV": [Decoder.learned_positions, partial(Decoder.cross_attention, projected=True)],
    "encoder output": [Decoder.cross_attention, MASKED, Decoder.mlp],
}


def write(folder, *layers, rounded_to=np.float32, keeps_last=False):
    """`rounded_to` is the type of the checkpoint, which the export widens to float32."""
    graph = Decoder(rounded_to)
    op = graph.op
    x = op("Gather", graph.weight(VOCABULARY, WIDTH, depth=1), graph.ids)
    for layer in layers:
        x = op("Add", x, layer(graph, op("RMSNormalization", x, graph.gains(WIDTH))))
    if keeps_last:
        x = op("Unsqueeze", op("Gather", x, -1, axis=1), [1])
    logits = graph.output("logits", "batch", "kept", VOCABULARY)
    capped = op("Tanh", op("Div", graph.linear(x, VOCABULARY), np.float32(9)))
    op("Mul", capped, np.float32(9), outputs=[logits])

    folder.mkdir(exist_ok=True)
    model = {"context_length": 4 * CONTEXT}
    for name, part in {"decoder": graph, "encoder": graph.encoder}.items():
        if part:
            part.save(folder / f"{name}.onnx")
            model[name] = {"filename": f"{name}.onnx"}
    (folder / "genai_config.json").write_text(json.dumps({"model": model}))
    return folder


def sound(seed):
    return np.random.default_rng(seed).standard_normal((1, FRAMES, WIDTH), np.float32)


def cross_inputs(folder, features):
    """By the decoder's ports; none, if it has no encoder."""
    if not (folder / "encoder.onnx").exists():
        return {}
    session = open_session(folder / "encoder.onnx")
    ports = [port.name.replace("present", "past") for port in session.get_outputs()]
    return dict(zip(ports, session.run(None, {"input_features": features}), strict=True))


def plain_logits(folder, tokens, **given):
    """The whole sequence in one call."""
    session, count = open_session(folder / "decoder.onnx"), len(tokens)
    counted = {"input_ids": tokens, "attention_mask": [1] * count, "position_ids": range(count)}

    def feed(port):
        sizes = [{"batch": 1, "past": 0}.get(size, size) for size in port.shape]
        if port.name in counted:
            return np.broadcast_to(counted[port.name], (*sizes[:-1], count)).copy()
        return np.zeros(sizes, np.float32)

    feeds = {port.name: feed(port) for port in session.get_inputs() if port.name not in given}
    return session.run(["logits"], feeds | given)[0][0]
