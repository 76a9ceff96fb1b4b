"""Gemma 3n E2B's shape, with both of its towers."""

from dataclasses import replace

from benchmarks.shapes.tensors import gated, norms, repeated, weights, within, write_tiled
from support.families import RECIPES

WIDTH, LAYERS, INNER, HEAD, PER_LAYER = 2048, 30, 8192, 256, 256
TEXT = {"num_hidden_layers": LAYERS, "intermediate_size": INNER, "num_kv_shared_layers": 10}
# Channels; each inverted block's growth and two kernels; pairs with attention, its heads and size.
STAGES = [
    (256, [(6, 3, 5), *[(4, 5, 0), (4, 3, 0)] * 2], 0, 0, 0),
    (640, [(6, 5, 5), *[(4, 5, 0)] * 7, (1, 0, 0)], 14, 12, 64),
    (1280, [(6, 5, 5)], 19, 16, 96),
]


def language_model():
    q, kv = 8 * HEAD, 2 * HEAD
    attention = weights(q_proj=(q, WIDTH), k_proj=(kv, WIDTH), v_proj=(kv, WIDTH))
    attention |= weights(o_proj=(WIDTH, q)) | norms(HEAD, "q_norm", "k_norm")
    altup = weights(correction_coefs=(4, 4), prediction_coefs=(16, 4), modality_router=(4, WIDTH))
    altup |= norms(WIDTH, "router_norm") | {"correct_output_scale": (WIDTH,)}
    laurel = weights(linear_left=(64, WIDTH), linear_right=(WIDTH, 64), post_laurel_norm=(WIDTH,))
    places = "input", "post_attention", "pre_feedforward", "post_feedforward"
    layer = norms(WIDTH, "post_per_layer_input_norm", *(f"{place}_layernorm" for place in places))
    layer |= weights(
        per_layer_input_gate=(PER_LAYER, WIDTH), per_layer_projection=(WIDTH, PER_LAYER)
    )
    layer |= within("self_attn", attention) | within("mlp", gated(WIDTH, INNER))
    layer |= within("altup", altup) | within("laurel", laurel)

    shapes = weights(
        embed_tokens=(262_400, WIDTH),
        embed_tokens_per_layer=(262_144, LAYERS * PER_LAYER),
        per_layer_model_projection=(LAYERS * PER_LAYER, WIDTH),
        per_layer_projection_norm=(PER_LAYER,),
        norm=(WIDTH,),
    )
    for kind in ("altup_projections", "altup_unembed_projections"):
        shapes |= repeated(kind, [{"weight": (WIDTH, WIDTH)}] * 3)
    return shapes | repeated("layers", [layer] * LAYERS)


def unit(name, outputs, inputs, kernel=1):
    return within(name, weights(conv=(outputs, inputs, kernel, kernel), bn=(outputs,)))


def inverted(inputs, outputs, growth, start=0, middle=0):
    inner = growth * inputs
    shapes = unit("pw_exp", inner, inputs) | unit("pw_proj", outputs, inner)
    shapes |= unit("dw_start", inputs, 1, start) if start else {}
    return shapes | (unit("dw_mid", inner, 1, middle) if middle else {})


def multi_query(width, heads, size, is_coarse):
    kv = weights(proj=(size, width, 1, 1))
    kv |= weights(down_conv=(width, 1, 3, 3), norm=(width,)) if is_coarse else {}
    shapes = within("query", weights(proj=(heads * size, width, 1, 1)))
    shapes |= within("output", weights(proj=(width, heads * size, 1, 1)))
    return norms(width, "norm") | within("attn", shapes | within("key", kv) | within("value", kv))


def vision_tower():
    edges = [
        weights(conv_exp=(4 * n, n, 3, 3), bn1=(4 * n,), conv_pwl=(128, 4 * n, 1, 1), bn2=(128,))
        for n in (64, 128, 128)
    ]
    stages, inputs = [repeated("0", edges)], 128
    for width, convolutions, pairs, heads, size in STAGES:
        blocks = [inverted(width if n else inputs, width, *c) for n, c in enumerate(convolutions)]
        blocks += [multi_query(width, heads, size, width == 640), inverted(width, width, 2)] * pairs
        scaled = [block | {"layer_scale.gamma": (width,)} for block in blocks]
        stages, inputs = [*stages, repeated(str(len(stages)), scaled)], width
    shapes = unit("conv_stem", 64, 3, 3) | {"conv_stem.conv.bias": (64,)}
    shapes |= within("msfa", within("ffn", inverted(640 + 1280, 2048, 2)) | norms(2048, "norm"))
    return shapes | within("blocks", {k: v for stage in stages for k, v in stage.items()})


def audio_tower(width=1536):
    square = width, width
    ffn = weights(ffw_layer_1=(4 * width, width), ffw_layer_2=(width, 4 * width))
    ffn |= norms(width, "pre_layer_norm", "post_layer_norm")
    heads = weights(q_proj=square, k_proj=square, v_proj=square) | {"per_dim_scale": (width // 8,)}
    heads |= within("relative_position_embedding", weights(pos_proj=square))
    attention = within("attn", heads) | weights(post=square)
    convolution = weights(linear_start=(2 * width, width), depthwise_conv1d=(width, 1, 5))
    convolution |= weights(linear_end=square) | norms(width, "pre_layer_norm", "conv_norm")
    layer = within("ffw_layer_start", ffn) | within("ffw_layer_end", ffn) | norms(width, "norm")
    layer |= within("attention", attention | norms(width, "pre_attn_norm", "post_norm"))
    stem = within("conv_0", weights(conv=(128, 1, 3, 3), norm=(128,)))
    stem |= within("conv_1", weights(conv=(32, 128, 3, 3), norm=(32,)))
    stem |= weights(input_proj_linear=(width, 32 * 32))
    layers = repeated("conformer", [layer | within("lconv1d", convolution)] * 12)
    return within("subsample_conv_projection", stem) | layers


def embedder(width):
    shapes = weights(embedding=(128, width), embedding_projection=(WIDTH, width))
    return shapes | norms(width, "hard_embedding_norm", "soft_embedding_norm")


def all_shapes():
    shapes = within("language_model", language_model()) | within("audio_tower", audio_tower())
    shapes |= within("embed_vision", embedder(2048)) | within("embed_audio", embedder(1536))
    return within("model", shapes | within("vision_tower.timm_model", vision_tower()))


def write_checkpoint(folder):
    """The tiny recipe lends its tokenizer and placeholders. Other sizes are the defaults."""
    tiny = RECIPES["gemma3n"]
    config = {key: value for key, value in tiny.config.items() if key.endswith(("_id", "_type"))}
    processor = tiny.files["preprocessor_config.json"]
    processor = processor | {"size": {"height": 768, "width": 768}, "feature_size": 128}
    recipe = replace(tiny, files={"preprocessor_config.json": processor})
    recipe.write(folder, {"config": config | {"text_config": TEXT}, "shapes": {}})
    write_tiled(folder / "model.safetensors", all_shapes())
    return folder
