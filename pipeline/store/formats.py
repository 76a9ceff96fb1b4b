"""Weights that do not convert, told from the names of their files, and what to use instead."""

from collections.abc import Collection
from fnmatch import fnmatch

from greenroom.pipeline.convert.quantized.choice import INSTEAD
from greenroom.pipeline.convert.shards import INDEX, SINGLE_FILE
from greenroom.pipeline.errors import ModelError

_ADVICE = {
    "pytorch_model*.bin": (
        "pickles are never read; choose a `--revision` that has safetensors, or load it with "
        "transformers, whose `save_pretrained` writes them"
    ),
    "consolidated*": "that is its maker's own format; use a repository in transformers' format",
    "*.gguf": f"GGUF does not convert; {INSTEAD}",
    "weights*.npz": f"MLX's files do not convert; {INSTEAD}",
}


def refuse_other_formats(name: object, files: Collection[str]) -> None:
    """For a folder or a repository that is no package."""
    if SINGLE_FILE in files or INDEX in files:
        return
    for pattern, advice in _ADVICE.items():
        if found := sorted(file for file in files if fnmatch(file, pattern)):
            raise ModelError(f"{name} has {found[0]} and no {SINGLE_FILE}: {advice}")
