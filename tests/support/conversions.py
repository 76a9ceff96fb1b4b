"""The tiny checkpoints on which the converter is compared with transformers, and their input."""

from functools import partial

import numpy as np

from support.checkpoints import (
    TOKEN_IDS,
    amended,
    split_into_shards,
    write_idefics3,
    write_llama,
    write_qwen,
    write_whisper,
)

_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_qwen2, _qwen3 = partial(write_qwen, version=2), partial(write_qwen, version=3, head_dim=32)
_WINDOW = {"use_sliding_window": True, "sliding_window": 20}
_TIED = {"tie_word_embeddings": True}
_BIASES = {"attention_bias": True, "mlp_bias": True}
_ORIGINAL = "original_max_position_embeddings"


def _beside_stale_shards(folder):
    return write_llama(split_into_shards(write_llama(folder, seed=1), 2))


CHECKPOINTS = {
    "llama": write_llama,
    "llama-float16": partial(write_llama, dtype=np.float16),
    "llama-float32": partial(write_llama, dtype=np.float32),
    "llama-tied": partial(write_llama, tie_word_embeddings=True),
    "llama-biases": partial(write_llama, attention_bias=True, mlp_bias=True),
    "llama-head-10": partial(write_llama, hidden_size=40, attention_bias=True),
    "llama-head-24": partial(write_llama, head_dim=24, num_key_value_heads=1),
    "llama-linear-rope": partial(write_llama, rope_scaling={"type": "linear", "factor": 4.0}),
    "llama-llama3-rope": partial(write_llama, rope_scaling=_LLAMA3_ROPE),
    "llama-rope-parameters": partial(
        write_llama, rope_parameters={"rope_type": "default", "rope_theta": 500.0}
    ),
    "llama-both-ropes": partial(
        write_llama,
        rope_scaling={"type": "linear", "factor": 4.0},
        rope_parameters={"rope_type": "default", "rope_theta": 500.0},
        rope_theta=2000.0,
    ),
    "llama-outer-original-context": partial(
        write_llama, rope_scaling=_LLAMA3_ROPE, original_max_position_embeddings=256
    ),
    "llama-no-original-context": partial(
        write_llama, rope_scaling={k: v for k, v in _LLAMA3_ROPE.items() if k != _ORIGINAL}
    ),
    "llama-tied-with-its-own-head": amended(write_llama, config=_TIED),
    "llama-tied-with-only-a-head": amended(
        partial(write_llama, **_TIED), tensors={"model.embed_tokens.weight": "lm_head.weight"}
    ),
    "llama-biases-switched-off": amended(
        partial(write_llama, **_BIASES), config=dict.fromkeys(_BIASES, False)
    ),
    "llama-beside-stale-shards": _beside_stale_shards,
    "qwen2-has-fixed-biases": partial(_qwen2, **_BIASES),
    "qwen3-has-no-mlp-bias": partial(_qwen3, **_BIASES),
    "qwen2": _qwen2,
    "qwen2-unused-window": partial(_qwen2, sliding_window=20, max_window_layers=1),
    "qwen2-window": partial(_qwen2, **_WINDOW, max_window_layers=1),
    "qwen3": _qwen3,
    "qwen3-tied-sharded": lambda path: split_into_shards(_qwen3(path, tie_word_embeddings=True), 3),
    "qwen3-head-10": partial(_qwen3, head_dim=10, rms_norm_eps=0.1, attention_bias=True),
    "qwen3-layer-types": partial(
        _qwen3, **_WINDOW, layer_types=["sliding_attention", "full_attention"]
    ),
    "idefics3": write_idefics3,
    "idefics3-tied": partial(write_idefics3, tie_word_embeddings=True),
    "idefics3-tied-with-its-own-head": amended(write_idefics3, config=_TIED),
    "idefics3-text-tied": partial(write_idefics3, text={"tie_word_embeddings": True}),
    "idefics3-erf-gelu": partial(
        write_idefics3, vision={"hidden_act": "gelu", "image_size": 48}, scale_factor=3
    ),
}
# The published shapes, but narrow: `num_hidden_layers` counts only the encoder's.
_LARGE_V3 = {"num_mel_bins": 128, "vocab_size": 51866, "max_target_positions": 448}
_LARGE_V3 |= {"d_model": 64, "encoder_attention_heads": 2, "max_source_positions": 1500}
_LARGE_V3 |= {"encoder_layers": 6, "num_hidden_layers": 6, "median_filter_width": 7}
_DISTIL_ENGLISH = _LARGE_V3 | {"num_mel_bins": 80, "vocab_size": 51864, "use_scan": False}
SPEECH_CHECKPOINTS = {
    "whisper-large-v3": partial(write_whisper, **_LARGE_V3, decoder_layers=6),
    "whisper-large-v3-turbo": partial(write_whisper, **_LARGE_V3, decoder_layers=4),
    "distil-whisper": partial(write_whisper, **_DISTIL_ENGLISH, decoder_layers=2),
    "whisper": write_whisper,
    "whisper-tied-with-its-own-head": amended(
        partial(write_whisper, tie_word_embeddings=False), config=_TIED
    ),
    "whisper-heads-by-another-name": partial(write_whisper, num_attention_heads=2),
    "whisper-untied-sharded": lambda path: split_into_shards(
        write_whisper(path, tie_word_embeddings=False), 2
    ),
}
ANSWER_TOKENS = 8
KEPT_LOGITS = slice(0, 256, 16)  # of the prompt's last position


def speech_prompt_for(config):
    """Token ids, and a window of features."""
    random = np.random.RandomState(0)
    shape = (1, config["num_mel_bins"], 2 * config["max_source_positions"])
    return random.randint(0, 256, 5).tolist(), random.uniform(-1, 1, shape).astype(np.float32)


def prompt_for(config):
    """Token ids, and two tiles of pixels if the model takes them."""
    random = np.random.RandomState(0)
    text = random.randint(0, 256, 90).tolist()
    if "vision_config" not in config:
        return text, None
    size, tile = config["vision_config"]["image_size"], [TOKEN_IDS["<image>"]] * 4
    pixels = random.uniform(-1, 1, (2, 3, size, size)).astype(np.float32)
    return [*text[:3], *tile, text[3], *tile, *text[4:20]], pixels
