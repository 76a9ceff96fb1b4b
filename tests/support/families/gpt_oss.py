"""gpt-oss, in floats and as it is published."""

import json
import zlib

import numpy as np
from safetensors.numpy import load_file, save_file

from support.recipes import SIZES, Recipe

_GPT_OSS = SIZES | {
    "model_type": "gpt_oss",
    "head_dim": 16,
    "num_local_experts": 5,
    "num_experts_per_tok": 2,
    "sliding_window": 20,
    "max_position_embeddings": 131072,
}
_SINKS = {"sinks": (3, 1)}  # large enough to take a share from the keys


class Mxfp4(Recipe):
    """Its experts have random codes, in place of the floats that transformers saved."""

    def write(self, folder, record):
        tensors = load_file(super().write(folder, record) / "model.safetensors")
        for name in [name for name in tensors if name.endswith("_proj")]:
            experts, depth, lines = tensors.pop(name).shape
            random, blocks = np.random.RandomState(zlib.crc32(name.encode())), depth // 32
            tensors[f"{name}_blocks"] = random.randint(0, 256, (experts, lines, blocks, 16), "u1")
            tensors[f"{name}_scales"] = random.randint(121, 125, (experts, lines, blocks), "u1")
        save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
        config = record["config"] | {"quantization_config": {"quant_method": "mxfp4"}}
        (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
        return folder


RECIPES = {
    "gpt_oss": Recipe(
        _GPT_OSS
        | {"swiglu_limit": 1.0, "swiglu_alpha": 1.3, "head_dim": 12, "attention_bias": False}
        | {"layer_types": ["full_attention", "sliding_attention"], "intermediate_size": 40}
        | {"rope_parameters": {"rope_type": "default"}, "max_position_embeddings": 512},
        spreads=_SINKS,
    ),
    "gpt_oss-mxfp4": Mxfp4(_GPT_OSS, is_resaved=False, spreads=_SINKS),
}
