"""Settings of Gemma 3, Gemma 4 and Mistral 3 that are not followed are refused by name."""

import json

import pytest

from greenroom.pipeline.convert import read_recipe
from greenroom.pipeline.errors import ModelError
from support.families import RECIPES


@pytest.mark.parametrize(
    ("name", "section", "key", "value"),
    [
        ("gemma3", "text_config", "use_bidirectional_attention", True),
        ("gemma3", "text_config", "rope_parameters", {"rope_type": "linear", "factor": 8}),
        ("gemma3", "text_config", "rope_scaling", {"rope_type": "dynamic", "factor": 8}),
        ("gemma3", "text_config", "hidden_activation", "mish"),
        ("gemma3", "vision_config", "model_type", "clip_vision_model"),
        ("gemma3", None, "mm_tokens_per_image", 400),
        ("gemma4", "text_config", "use_bidirectional_attention", "all"),
        ("gemma4", "text_config", "global_head_dim", 1024),
        ("gemma4", "text_config", "per_layer_config", {"2": {"skip": ["mlp"]}}),
        ("gemma4", "text_config", "per_layer_config", {"2": {"head_dim": 32}}),
        ("gemma4", "text_config", "per_layer_config", {"5": {"head_dim": 32}}),
        ("gemma4", "text_config", "num_kv_shared_layers", 3),
        ("gemma4", "vision_config", "head_dim", 10),
        ("gemma4", "vision_config", "rope_parameters", {"rope_type": "yarn"}),
        ("gemma4", "audio_config", "hidden_act", "gelu"),
        ("gemma4", "audio_config", "attention_invalid_logits_value", -3),
        ("gemma4-experts", "text_config", "hidden_activation", "silu"),
        ("gemma4-experts", "text_config", "top_k_experts", 7),
        ("gemma4-experts", "text_config", "num_global_key_value_heads", 3),
        ("mistral3", "text_config", "model_type", "mistral4"),
        ("mistral3", "vision_config", "head_dim", 64),
        ("mistral3", "vision_config", "rope_parameters", {"rope_type": "yarn"}),
        ("mistral3", None, "vision_feature_layer", [-1, -2]),
        ("mistral3", None, "vision_feature_layer", 3),
    ],
)
def test_it_is_refused_before_any_weight_is_read(tmp_path, name, section, key, value):
    config = RECIPES[name].config
    change = {section: config[section] | {key: value}} if section else {key: value}
    (tmp_path / "config.json").write_text(json.dumps(config | change))
    with pytest.raises(ModelError, match="rope_type" if key == "rope_scaling" else key):
        read_recipe(tmp_path, name)
