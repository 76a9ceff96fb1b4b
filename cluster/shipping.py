"""Packing this greenroom, compiled kernels and all, for a Ray job to carry.

`python -m greenroom.cluster.shipping FOLDER` makes what the runtime_env files beside it name.
"""

import shutil
import sys
from importlib.metadata import requires
from importlib.util import find_spec
from pathlib import Path

# In a checkout each of these is a folder of its own.
_PARTS = ("", "cluster", "actors", "pipeline", "kernels")
_LEFT_OUT = shutil.ignore_patterns("__pycache__", ".*", "kuberay", "Dockerfile*", "*.yaml")


def pack(folder: Path) -> None:
    """Writes FOLDER/greenroom/, in the shape that imports need, and FOLDER/requirements.txt."""
    for part in _PARTS:
        spec = find_spec(f"greenroom.{part}".rstrip("."))
        assert spec and spec.origin
        target = folder / "greenroom" / part
        shutil.copytree(Path(spec.origin).parent, target, ignore=_LEFT_OUT, dirs_exist_ok=True)
    (folder / "requirements.txt").write_text("".join(f"{line}\n" for line in dependencies()))


def dependencies() -> list[str]:
    """Without the extras. A node's own Ray satisfies ours, and pip then leaves it alone."""
    return [line for line in requires("greenroom") or () if "extra ==" not in line]


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("usage: python -m greenroom.cluster.shipping FOLDER")
    pack(Path(sys.argv[1]))
