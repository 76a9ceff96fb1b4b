"""Qwen3.5's recipes, with a head for multi-token prediction in their checkpoints."""

import re

from support.families import RECIPES
from support.recipes import RECORDS, read_record

DRAFTS = RECORDS.parent / "mtp.json"
NAMES = ("qwen3_5", "qwen3_5_moe", "qwen3_5_text-defaults", "qwen3_5_moe_text")
DEPTH = 3
ATTENTION_LAYER = 1


def name_in_head(name):
    """Its layer has the tensors of the model's layer of attention. None for any other."""
    found = re.search(rf"\.layers\.{ATTENTION_LAYER}\.(.*)", name)
    return found and f"mtp.layers.0.{found[1]}"


def write(folder, name, shapes=(), **config):
    """`shapes` and `config` replace what it would have."""
    record = read_record(name)
    text = record["config"].get("text_config", record["config"])
    width = text["hidden_size"]
    text |= {"mtp_num_hidden_layers": 1, "mtp_use_dedicated_embeddings": False} | config
    head = {name_in_head(n): shape for n, shape in record["shapes"].items() if name_in_head(n)}
    norms = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
    head |= {f"mtp.{norm}.weight": [width] for norm in norms}
    record["shapes"] |= head | {"mtp.fc.weight": [width, 2 * width]} | dict(shapes)
    return RECIPES[name].write(folder, record)
