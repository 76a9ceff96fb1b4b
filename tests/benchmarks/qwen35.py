"""Qwen3.5-0.8B's shape with random weights: converted, and asked about a picture.

Its checkpoint is written once, without torch, and takes 1.7 GB in --packages.
"""

import argparse
import sys
import time
from dataclasses import replace
from pathlib import Path
from statistics import median

import numpy as np
from PIL import Image
from speed import CAT, ROUNDS, load, table

from greenroom.pipeline.convert import convert

sys.path.insert(0, str(Path(__file__).parents[1]))
from support.families.qwen_vl import recipe

TEXT = {
    "vocab_size": 248_320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "max_position_embeddings": 262_144,
    "rope_parameters": {"rope_theta": 1e7},
}
TOWER = {
    "depth": 12,
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_heads": 12,
    "patch_size": 16,
    "out_hidden_size": 1024,
}
# Few layers and a small vocabulary, so that the experts are much of a step.
MIXTURE = {
    "vocab_size": 4096,
    "num_hidden_layers": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
PIXELS = {"shortest_edge": 256**2, "longest_edge": 4096**2}


def within(module, shapes):
    return {f"{module}.{name}": shape for name, shape in shapes.items()}


def weights(**shapes):
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def with_biases(**shapes):
    return weights(**shapes) | {f"{name}.bias": shape[:1] for name, shape in shapes.items()}


def gated(width, inner):
    return weights(gate_proj=(inner, width), up_proj=(inner, width), down_proj=(width, inner))


def attention(text):
    width, head = text["hidden_size"], text["head_dim"]
    q, kv = text["num_attention_heads"] * head, text["num_key_value_heads"] * head
    shapes = weights(q_proj=(2 * q, width), k_proj=(kv, width), v_proj=(kv, width))
    return within("self_attn", shapes | weights(o_proj=(width, q), q_norm=(head,), k_norm=(head,)))


def delta_rule(text):
    width, heads, head = (
        text[key] for key in ("hidden_size", "linear_num_value_heads", "linear_value_head_dim")
    )
    qkv = 2 * text["linear_num_key_heads"] * text["linear_key_head_dim"] + heads * head
    shapes = weights(in_proj_qkv=(qkv, width), in_proj_z=(heads * head, width))
    shapes |= weights(in_proj_a=(heads, width), in_proj_b=(heads, width), conv1d=(qkv, 1, 4))
    shapes |= weights(norm=(head,), out_proj=(width, heads * head))
    return within("linear_attn", shapes | {"A_log": (heads,), "dt_bias": (heads,)})


def ffn(text):
    width, experts = text["hidden_size"], text.get("num_experts")
    if not experts:
        return gated(width, text["intermediate_size"])
    shapes = weights(gate=(experts, width), shared_expert_gate=(1, width))
    for number in range(experts):
        shapes |= within(f"experts.{number}", gated(width, text["moe_intermediate_size"]))
    return shapes | within("shared_expert", gated(width, text["shared_expert_intermediate_size"]))


def language_model(text):
    width = text["hidden_size"]
    shapes = weights(embed_tokens=(text["vocab_size"], width), norm=(width,))
    norms = weights(input_layernorm=(width,), post_attention_layernorm=(width,))
    for number in range(text["num_hidden_layers"]):
        mixer = attention if number % 4 == 3 else delta_rule
        shapes |= within(f"layers.{number}", norms | mixer(text) | within("mlp", ffn(text)))
    return within("model.language_model", shapes)


def tower():
    width, inner, patch = TOWER["hidden_size"], TOWER["intermediate_size"], TOWER["patch_size"]
    layer = with_biases(norm1=(width,), norm2=(width,))
    layer |= within("attn", with_biases(qkv=(3 * width, width), proj=(width, width)))
    layer |= within("mlp", with_biases(linear_fc1=(inner, width), linear_fc2=(width, inner)))
    merger = with_biases(norm=(width,), linear_fc1=(4 * width, 4 * width))
    merger |= with_biases(linear_fc2=(TOWER["out_hidden_size"], 4 * width))
    shapes = weights(pos_embed=(48**2, width)) | within("merger", merger)
    shapes |= within("patch_embed", with_biases(proj=(width, 3, 2, patch, patch)))
    for number in range(TOWER["depth"]):
        shapes |= within(f"blocks.{number}", layer)
    return within("model.visual", shapes)


def checkpoint(packages, experts=0):
    """In bfloat16, as Qwen's are. With `experts`, it is a small mixture of that many."""
    folder = packages / f"qwen35-checkpoint-{experts}-experts"
    if (folder / "model.safetensors").exists():
        return folder
    kind, text = "qwen3_5", TEXT
    if experts:
        kind, text = "qwen3_5_moe", TEXT | MIXTURE | {"num_experts": experts}
    made = recipe(kind, TOWER, {"text_config": text, "tie_word_embeddings": True})
    made = replace(made, files={name: c | {"size": PIXELS} for name, c in made.files.items()})
    return made.write(folder, {"config": made.config, "shapes": language_model(text) | tower()})


def main(arguments):
    source, package = checkpoint(arguments.packages), arguments.packages / "qwen35-converted"
    rows, rng = {}, np.random.default_rng(0)
    if not package.exists():
        start = time.perf_counter()
        convert(source, package, source.name)
        rows["converting"] = f"{time.perf_counter() - start:.1f} s"

    def ask(pipe):
        picture = np.array(Image.open(CAT).convert("RGB").resize((arguments.side,) * 2))
        picture[0] = rng.integers(0, 256, picture[0].shape)  # so that no cache has met it
        return pipe.generate("What is this?", images=[picture], max_tokens=32, ignore_eos=True)

    with load(package, backend="native", precision="int8", in_process=True) as pipe:
        _, *results = (ask(pipe) for _ in range(1 + ROUNDS))  # the first warms it up
    assert all(result.captured_steps == len(result.tokens) - 1 for result in results)
    first_token = median(result.first_token_s for result in results)
    rows[f"first token, after {len(results[0].input_ids)}"] = f"{first_token:.2f} s"
    rows["decode"] = f"{median(result.decode_tok_s for result in results):.1f} tokens/s"
    table(f"Qwen3.5-0.8B's shape at int8, a picture of {arguments.side} x {arguments.side}", rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--packages", type=Path, default=Path("build/packages"))
    parser.add_argument("--side", type=int, default=512, help="of the picture, in pixels")
    main(parser.parse_args())
