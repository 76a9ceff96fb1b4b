"""A tiny decoder in which each run of the token PICTURE sees itself in both directions."""

from functools import partial
from itertools import groupby

import numpy as np
import yaml

from greenroom.pipeline.package.graph import Graph
from support import architectures
from support.architectures import CONTEXT, GROUPED, INT64, MS, WIDTH, Decoder

PICTURE, MAX_SPAN = 60, 45


def attention(graph, x, window=CONTEXT):
    op = graph.op
    if all(port.name != "last_keys" for port in graph.graph.input):
        graph.input("last_keys", INT64, "batch", "new")
    keys = op("Sub", op("CumSum", graph.mask, 1), 1)
    new = op("Slice", keys, op("Neg", op("Shape", graph.ids, start=1)), [CONTEXT**3], [1])
    own, last = (op("Unsqueeze", name, [2]) for name in (new, "last_keys"))
    seen = op("And", op("LessOrEqual", keys, last), op("Greater", keys, op("Sub", own, window)))
    bias = op("Unsqueeze", op("Where", seen, np.float32(0), np.float32(-3e38)), [1])
    qkv = [graph.linear(x, width) for width in (64, 32, 32)]
    past, outputs = graph.kv(2, 16)
    settings = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1, "causal": 0, "outputs": outputs}
    inputs = *qkv, *past, *graph.lengths, *graph.tables(8), "", bias
    return graph.linear(op(f"{MS}GroupQueryAttention", *inputs, **settings), WIDTH)


def write(folder, **attention_keys):
    """One layer has a window that is shorter than a span, one stays causal, and one sees all."""
    architectures.write(folder, partial(attention, window=20), Decoder.mlp, GROUPED, attention)
    (folder / "genai_config.json").unlink()
    (folder / "decoder.onnx").rename(folder / "model.onnx")
    pasts = [name for name in Graph(folder / "model.onnx").inputs if name.startswith("past")]
    io = {
        "kv_inputs": pasts,
        "kv_outputs": [name.replace("past_key_values", "present") for name in pasts],
        "token_input": "input_ids",
        "bidirectional": {
            "last_key_input": "last_keys",
            "token_ids": PICTURE,
            "max_span": MAX_SPAN,
        },
    }
    model = {"max_sequence_length": CONTEXT, "io": io, "attention": attention_keys}
    (folder / "inference_metadata.yaml").write_text(yaml.safe_dump({"model": model}))
    (folder / "decoder.onnx").symlink_to("model.onnx")  # where `plain_logits` looks
    return folder


def last_keys(prompt, answer=()):
    """[1, tokens]"""
    keys = []
    for token, run in groupby(prompt):
        own = range(len(keys), len(keys) + len(list(run)))
        keys += [own[-1]] * len(own) if token == PICTURE else own
    return np.array([[*keys, *range(len(prompt), len(prompt) + len(answer))]])


def plain_logits(folder, prompt, answer=()):
    return architectures.plain_logits(
        folder, [*prompt, *answer], last_keys=last_keys(prompt, answer)
    )
