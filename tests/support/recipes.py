"""From a recipe, and the shapes that transformers gave it, to a checkpoint without torch."""

import json
import math
import re
import zlib
from dataclasses import dataclass, field
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from support import checkpoints

RECORDS = Path(__file__).parents[1] / "reference" / "families"
MEDIA = Path(__file__).parents[2]  # what the paths in a question start from
ANSWER_TOKENS = 10
CHAT_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")

SIZES = {
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
QUESTION = {"prompt": "Does the other shelf hold ten jars of honey, or is there an error in it?"}
CLIP = "tests/reference/numbered.mov"  # `videos.lossless`, of 23 frames


@dataclass(frozen=True)
class Recipe:
    config: dict
    questions: tuple = (QUESTION,)  # a `prompt`, and lists of paths as `images` and the like
    is_resaved: bool = True  # or else config.json stays as it is here, with what it leaves out
    renamed: dict = field(default_factory=dict)  # pattern: replacement, for older tensor names
    spreads: dict = field(default_factory=dict)  # pattern of tensors' names: (mean, deviation)
    special_tokens: tuple = CHAT_TOKENS  # see `checkpoints.token_ids`; the first three have roles
    template: str = checkpoints.LLAMA_TEMPLATE
    tokenizer_config: dict = field(default_factory=dict)
    files: dict = field(default_factory=dict)  # other JSON files, such as the processor's config

    def write(self, folder, record):
        """`record` has the `config` and the `shapes`. Returns `folder`."""
        roles = dict(
            zip(("pad_token", "bos_token", "eos_token"), self.special_tokens, strict=False)
        )
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", **roles, **self.tokenizer_config}
        files = {
            "config.json": record["config"],
            "tokenizer.json": checkpoints.tokenizer(self.special_tokens),
            "tokenizer_config.json": settings,
            **self.files,
        }
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (folder / name).write_text(json.dumps(content), encoding="utf-8")
        (folder / "chat_template.jinja").write_text(self.template, encoding="utf-8")
        tensors = {name: self._weight(name, shape) for name, shape in record["shapes"].items()}
        save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
        return folder

    def _weight(self, name, shape):
        stated = (spread for pattern, spread in self.spreads.items() if re.search(pattern, name))
        spread = next(stated, None) or _usual_spread(name, shape)
        # NumPy never changes this generator's stream, on which the records depend.
        weight = np.random.RandomState(zlib.crc32(name.encode())).normal(*spread, shape)
        if name.endswith(("embed_tokens.weight", "lm_head.weight")):
            weight[len(checkpoints.token_ids(())) :] /= 8  # so that special tokens never win
        # By way of float32: versions of ml_dtypes round float64 differently.
        return np.asarray(weight, np.float32).astype(ml_dtypes.bfloat16)


def _usual_spread(name, shape):
    """Each layer's output is as large as its input, so every part of the model shows in it."""
    if name.endswith("bias"):
        return 0, 0.2
    if len(shape) < 2:
        return 1, 0.2
    inputs = shape[-1] if "experts" in name else math.prod(shape[1:])
    # The gain sharpens attention: an even average would hide a wrong position or a lost key.
    return 0, (2 if re.search("q_proj|qkv|embed_tokens|lm_head", name) else 1) * inputs**-0.5


def read_record(name):
    return json.loads((RECORDS / f"{name}.json").read_text())


def with_paths(question):
    return {k: [MEDIA / path for path in v] if type(v) is list else v for k, v in question.items()}
