"""Qwen3.5-0.8B's shape, with its tower."""

from dataclasses import replace

from benchmarks.shapes.tensors import gated, weights, with_biases, within, write_tiled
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
PIXELS = {"shortest_edge": 256**2, "longest_edge": 4096**2}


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


def language_model(text):
    width = text["hidden_size"]
    shapes = weights(embed_tokens=(text["vocab_size"], width), norm=(width,))
    norms = weights(input_layernorm=(width,), post_attention_layernorm=(width,))
    ffn = within("mlp", gated(width, text["intermediate_size"]))
    for number in range(text["num_hidden_layers"]):
        mixer = attention if number % 4 == 3 else delta_rule
        shapes |= within(f"layers.{number}", norms | mixer(text) | ffn)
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


def write_checkpoint(folder):
    made = recipe("qwen3_5", TOWER, {"text_config": TEXT, "tie_word_embeddings": True})
    made = replace(made, files={name: c | {"size": PIXELS} for name, c in made.files.items()})
    made.write(folder, {"config": made.config, "shapes": {}})
    write_tiled(folder / "model.safetensors", language_model(TEXT) | tower())
    return folder
