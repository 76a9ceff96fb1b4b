"""LoRA adapters as PEFT saves them, written without torch. See `reference/make_adapters.py`."""

import json
import re
import zlib
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from support.checkpoints import write_idefics3, write_llama, write_qwen
from support.families import RECIPES
from support.recipes import read_record

RECORDS = Path(__file__).parents[1] / "reference" / "adapters.json"
WEIGHTS = "adapter_model.safetensors"
PROMPT = np.random.RandomState(0).randint(0, 256, 40).tolist()
ANSWER_TOKENS = 6
ENGINE = {"in_process": True, "device": "cpu", "precision": "f32", "speculate": "off", "threads": 1}
ASKED = {"input_ids": PROMPT, "max_tokens": ANSWER_TOKENS, "temperature": 0, "logprobs": 0}
ASKED |= {"ignore_eos": True}


def _family(name):
    return lambda folder: RECIPES[name].write(folder, read_record(name))


BASES = {
    "llama": write_llama,
    "llama-padded-tied": lambda folder: write_llama(
        folder, hidden_size=40, attention_bias=True, mlp_bias=True, tie_word_embeddings=True
    ),
    "qwen3-padded": lambda folder: write_qwen(folder, version=3, head_dim=10),
    "idefics3": write_idefics3,
    **{
        name: _family(name)
        for name in (
            *("phi3", "lfm2", "gpt_oss", "mistral3-published", "qwen2_5_vl-published", "qwen3_vl"),
            *("qwen3_5", "qwen3_5_moe_text", "gemma3-published", "gemma3n_text", "gemma4-experts"),
        )
    },
}

# Their settings, and which of the language model's linear modules each changes.
ADAPTERS = {
    "whole": ({"r": 4, "lora_alpha": 6}, ".*"),
    "mixed": (
        {
            "r": 20,
            "lora_alpha": 3,
            "use_rslora": True,
            "rank_pattern": {"v_proj": 3, r"layers\.1\..*": 7},
            "alpha_pattern": {"down_proj": 1.5},
        },
        r".*\.(q_proj|v_proj|qkv_proj|up_proj|down_proj|w3|in_proj_z)",
    ),
}


def write_adapter(folder, modules, settings, chosen=".*", *, seed=0, dtype=np.float32):
    """`modules` has each one's [outputs, inputs]. Returns `folder`."""
    names, tensors = [name for name in modules if re.fullmatch(chosen, name)], {}
    for name in names:
        ranks = settings.get("rank_pattern", {}).items()
        rank = next((n for key, n in ranks if re.search(rf"\.{key}$", name)), settings["r"])
        (outputs, inputs), key = modules[name], f"base_model.model.{name}.lora_{{}}.weight"
        # NumPy never changes this generator's stream, on which the records depend.
        random = np.random.RandomState(zlib.crc32(name.encode()) ^ rank ^ seed)
        tensors[key.format("A")] = random.normal(0, inputs**-0.5, (rank, inputs)).astype(dtype)
        tensors[key.format("B")] = random.normal(0, 0.3 / rank**0.5, (outputs, rank)).astype(dtype)
    folder.mkdir(parents=True)
    save_file(tensors, folder / WEIGHTS, metadata={"format": "pt"})
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "target_modules": names, **settings}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def write_adapters(folder, modules):
    return {name: write_adapter(folder / name, modules, *own) for name, own in ADAPTERS.items()}


def linear_modules(checkpoint, pattern=r".*\.layers\..*_proj"):
    """For a checkpoint whose tensors have their modules' names."""
    shapes = {
        name.removesuffix(".weight"): tensor.shape
        for name, tensor in load_file(checkpoint / "model.safetensors").items()
    }
    return {name: shape for name, shape in shapes.items() if re.fullmatch(pattern, name)}


def recorded(base):
    """Its `modules`, and PEFT's `answers` by adapter."""
    return json.loads(RECORDS.read_text())["bases"][base]
