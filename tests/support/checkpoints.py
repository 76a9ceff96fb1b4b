"""Tiny Hugging Face checkpoints with seeded random weights. transformers loads them too."""

import json
from itertools import cycle

import ml_dtypes
import numpy as np
from safetensors.numpy import load_file, save_file

SPECIAL_TOKENS = [
    "<|endoftext|>",
    "<|im_start|>",
    "<|im_end|>",
    "<end_of_utterance>",
    "<image>",
    "<fake_token_around_image>",
    "<global-img>",
    *(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)),
]
MERGES = [("Ġ", "t"), ("h", "e"), ("Ġt", "he"), ("i", "n"), ("Ġ", "a"), ("e", "r"), ("Ċ", "Ċ")]


def _byte_symbols():
    """Byte-level BPE spells a printable byte as itself, and the others from U+0100 on."""
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    spare = iter(range(256, 512))
    return [chr(byte if byte in printable else next(spare)) for byte in range(256)]


def token_ids(special_tokens):
    """A byte's id is its value."""
    tokens = [*_byte_symbols(), *map("".join, MERGES), *special_tokens]
    return {token: number for number, token in enumerate(tokens)}


TOKEN_IDS = token_ids(SPECIAL_TOKENS)
VOCABULARY = list(TOKEN_IDS)

LLAMA = {
    "model_type": "llama",
    "vocab_size": len(VOCABULARY),
    "hidden_size": 64,
    "intermediate_size": 112,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "bos_token_id": TOKEN_IDS["<|im_start|>"],
    "eos_token_id": TOKEN_IDS["<|im_end|>"],
    "pad_token_id": TOKEN_IDS["<|endoftext|>"],
}
VISION = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 8,
}
WHISPER = {
    "model_type": "whisper",
    "vocab_size": len(VOCABULARY),
    "num_mel_bins": 20,
    "d_model": 32,
    "encoder_layers": 2,
    "encoder_attention_heads": 4,
    "encoder_ffn_dim": 48,
    "decoder_layers": 3,
    "decoder_attention_heads": 2,
    "decoder_ffn_dim": 40,
    "max_source_positions": 50,
    "max_target_positions": 64,
    "tie_word_embeddings": True,
    "decoder_start_token_id": TOKEN_IDS["<|im_start|>"],
    **{key: LLAMA[key] for key in ("bos_token_id", "eos_token_id", "pad_token_id")},
}

LLAMA_TEMPLATE = (
    "{% for turn in messages %}"
    "{{ '<|im_start|>' ~ turn.role ~ '\n' ~ turn.content ~ '<|im_end|>\n' }}"
    "{% endfor %}"
    "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)
IDEFICS3_TEMPLATE = (
    "{{ bos_token }}{% for turn in messages %}{{ turn.role | title }}: "
    "{% for part in turn.content %}{{ '<image>' if part.type == 'image' else part.text }}"
    "{% endfor %}{{ '<end_of_utterance>\n' }}{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt }}"
)


def write_llama(folder, *, seed=0, dtype=ml_dtypes.bfloat16, **overrides):
    """`overrides` are keys of config.json. Returns `folder`."""
    config = {"architectures": ["LlamaForCausalLM"], **LLAMA, **overrides}
    weights = _Weights(seed)
    _add_language_model(weights, config, "model", tied=config["tie_word_embeddings"])
    _write(folder, config, weights, dtype, LLAMA_TEMPLATE, eos="<|im_end|>")
    return folder


def write_qwen(folder, *, version, **overrides):
    identity = {"architectures": [f"Qwen{version}ForCausalLM"], "model_type": f"qwen{version}"}
    return write_llama(folder, **identity, **overrides)


def write_whisper(folder, *, seed=0, dtype=np.float16, **overrides):
    """Its window is one second, and its tokenizer has none of speech's control tokens."""
    config = {"architectures": ["WhisperForConditionalGeneration"], **WHISPER, **overrides}
    weights = _Weights(seed)
    _add_speech_model(weights, config)
    _write(folder, config, weights, dtype, None, eos="<|im_end|>")
    return folder


def split_into_shards(folder, count):
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    files = [f"model-{n:05}-of-{count:05}.safetensors" for n in range(1, count + 1)]
    shard_of = dict(zip(tensors, cycle(files)))
    for file in files:
        shard = {name: tensor for name, tensor in tensors.items() if shard_of[name] == file}
        save_file(shard, folder / file, metadata={"format": "pt"})
    _write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": shard_of})
    return folder


def amended(write, *, config=(), tensors=()):
    """A writer whose config.json then gets other keys, and whose tensors get other names."""

    def write_amended(folder):
        path = write(folder) / "config.json"
        _write_json(path, json.loads(path.read_text()) | dict(config))
        weights = load_file(folder / "model.safetensors")
        renamed = {dict(tensors).get(name, name): array for name, array in weights.items()}
        save_file(renamed, folder / "model.safetensors", metadata={"format": "pt"})
        return folder

    return write_amended


def write_idefics3(folder, *, seed=0, dtype=ml_dtypes.bfloat16, text=(), vision=(), **overrides):
    """`text` and `vision` override keys of the two inner configs. Returns `folder`."""
    text, vision = LLAMA | dict(text), VISION | dict(vision)
    config = {
        "architectures": ["Idefics3ForConditionalGeneration"],
        "model_type": "idefics3",
        "image_token_id": TOKEN_IDS["<image>"],
        "pad_token_id": TOKEN_IDS["<|endoftext|>"],
        "scale_factor": 2,
        "tie_word_embeddings": False,
        "text_config": text,
        "vision_config": vision,
    } | overrides
    tile, factor = vision["image_size"], config["scale_factor"]
    weights = _Weights(seed)
    _add_language_model(weights, text, "model.text_model", tied=config["tie_word_embeddings"])
    _add_vision_model(weights, vision, "model.vision_model")
    merged_width = vision["hidden_size"] * factor**2
    weights.linear("model.connector.modality_projection.proj", merged_width, text["hidden_size"])
    _write(folder, config, weights, dtype, IDEFICS3_TEMPLATE, eos="<end_of_utterance>")

    processor = {"processor_class": "Idefics3Processor"}
    steps = ("convert_rgb", "resize", "image_splitting", "rescale", "normalize", "pad")
    images = {
        "image_processor_type": "Idefics3ImageProcessor",
        **{f"do_{step}": True for step in steps},
        "size": {"longest_edge": 2 * tile},
        "max_image_size": {"longest_edge": tile},
        "resample": 1,
        "rescale_factor": 1 / 255,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }
    tokens_per_tile = (tile // vision["patch_size"] // factor) ** 2
    _write_json(folder / "preprocessor_config.json", processor | images)
    _write_json(folder / "processor_config.json", processor | {"image_seq_len": tokens_per_tile})
    return folder


class _Weights(dict):
    """Each layer's output is as large as its input, so every part of the model shows in it."""

    def __init__(self, seed):
        # NumPy never changes this generator's stream, on which the kept references depend.
        self._random = np.random.RandomState(seed)

    def normal(self, name, shape, scale=1.0, mean=0.0):
        self[name] = self._random.normal(mean, scale, shape).astype(np.float32)

    def linear(self, layer, inputs, outputs, *, bias=False, gain=1.0):
        self.normal(f"{layer}.weight", (outputs, inputs), gain * inputs**-0.5)
        if bias:
            self.normal(f"{layer}.bias", outputs, 0.2)

    def norm(self, layer, width, *, bias=False):
        self.normal(f"{layer}.weight", width, 0.2, mean=1)
        if bias:
            self.normal(f"{layer}.bias", width, 0.2)


def _add_language_model(weights, config, prefix, *, tied):
    width, inner = config["hidden_size"], config["intermediate_size"]
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    size = config.get("head_dim") or width // heads
    bias, mlp_bias = config.get("attention_bias"), config.get("mlp_bias")
    qkv_bias = bias or config["model_type"] == "qwen2"
    # A tied table at full size would make every token predict itself.
    weights.normal(f"{prefix}.embed_tokens.weight", (config["vocab_size"], width), 0.2)
    for number in range(config["num_hidden_layers"]):
        layer = f"{prefix}.layers.{number}"
        weights.norm(f"{layer}.input_layernorm", width)
        # The gain sharpens attention: an even average would hide a wrong position or a lost key.
        weights.linear(f"{layer}.self_attn.q_proj", width, heads * size, bias=qkv_bias, gain=2)
        weights.linear(f"{layer}.self_attn.k_proj", width, kv_heads * size, bias=qkv_bias)
        weights.linear(f"{layer}.self_attn.v_proj", width, kv_heads * size, bias=qkv_bias)
        weights.linear(f"{layer}.self_attn.o_proj", heads * size, width, bias=bias)
        if config["model_type"] == "qwen3":
            weights.norm(f"{layer}.self_attn.q_norm", size)
            weights.norm(f"{layer}.self_attn.k_norm", size)
        weights.norm(f"{layer}.post_attention_layernorm", width)
        weights.linear(f"{layer}.mlp.gate_proj", width, inner, bias=mlp_bias)
        weights.linear(f"{layer}.mlp.up_proj", width, inner, bias=mlp_bias)
        weights.linear(f"{layer}.mlp.down_proj", inner, width, bias=mlp_bias)
    weights.norm(f"{prefix}.norm", width)
    if not tied:
        weights.linear("lm_head", width, config["vocab_size"], gain=2)
        # Special tokens score 0 and never win, so a greedy answer is as long as a test asks.
        weights["lm_head.weight"][TOKEN_IDS[SPECIAL_TOKENS[0]] :] = 0


def _add_vision_model(weights, config, prefix):
    width, inner, patch = config["hidden_size"], config["intermediate_size"], config["patch_size"]
    patches, embeddings = (config["image_size"] // patch) ** 2, f"{prefix}.embeddings"
    weights.normal(f"{embeddings}.patch_embedding.weight", (width, 3, patch, patch), 2 / patch)
    weights.normal(f"{embeddings}.patch_embedding.bias", width, 0.2)
    weights.normal(f"{embeddings}.position_embedding.weight", (patches, width), 0.5)
    for number in range(config["num_hidden_layers"]):
        layer = f"{prefix}.encoder.layers.{number}"
        for name in ("layer_norm1", "layer_norm2"):
            weights.norm(f"{layer}.{name}", width, bias=True)
        for name in ("q", "k", "v", "out"):
            weights.linear(f"{layer}.self_attn.{name}_proj", width, width, bias=True)
        weights.linear(f"{layer}.mlp.fc1", width, inner, bias=True)
        weights.linear(f"{layer}.mlp.fc2", inner, width, bias=True)
    weights.norm(f"{prefix}.post_layernorm", width, bias=True)


def _add_speech_model(weights, config):
    width = config["d_model"]
    for name, channels in (("conv1", config["num_mel_bins"]), ("conv2", width)):
        weights.normal(f"model.encoder.{name}.weight", (width, channels, 3), channels**-0.5)
        weights.normal(f"model.encoder.{name}.bias", width, 0.2)
    weights.normal("model.decoder.embed_tokens.weight", (config["vocab_size"], width), 0.2)
    if not config["tie_word_embeddings"]:
        weights.linear("proj_out", width, config["vocab_size"], gain=2)
    stacks = {
        "encoder": (config["max_source_positions"], ["self_attn"]),
        "decoder": (config["max_target_positions"], ["self_attn", "encoder_attn"]),
    }
    for stack, (positions, attentions) in stacks.items():
        inner = config[f"{stack}_ffn_dim"]
        weights.normal(f"model.{stack}.embed_positions.weight", (positions, width))
        for number in range(config[f"{stack}_layers"]):
            layer = f"model.{stack}.layers.{number}"
            for attention in (f"{layer}.{name}" for name in attentions):
                weights.norm(f"{attention}_layer_norm", width, bias=True)
                weights.linear(f"{attention}.k_proj", width, width, gain=2)
                for name in ("q", "v", "out"):
                    weights.linear(f"{attention}.{name}_proj", width, width, bias=True)
            weights.norm(f"{layer}.final_layer_norm", width, bias=True)
            weights.linear(f"{layer}.fc1", width, inner, bias=True)
            weights.linear(f"{layer}.fc2", inner, width, bias=True)
        weights.norm(f"model.{stack}.layer_norm", width, bias=True)


def _write(folder, config, weights, dtype, template, *, eos):
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {name: array.astype(dtype) for name, array in weights.items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    _write_json(folder / "config.json", config)
    _write_json(folder / "generation_config.json", {"eos_token_id": TOKEN_IDS[eos]})
    _write_json(folder / "tokenizer.json", tokenizer(SPECIAL_TOKENS))
    roles = {"bos_token": "<|im_start|>", "eos_token": eos, "pad_token": "<|endoftext|>"}
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template}
    _write_json(folder / "tokenizer_config.json", roles | settings)


def tokenizer(special_tokens):
    ids = token_ids(special_tokens)
    switches = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    byte_level = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": True,
        "use_regex": True,
    }
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": ids[token], "content": token, "special": True, **switches}
            for token in special_tokens
        ],
        "normalizer": None,
        "pre_tokenizer": byte_level,
        "post_processor": None,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": ids, "merges": MERGES},
    }


def _write_json(path, content):
    path.write_text(json.dumps(content), encoding="utf-8")
