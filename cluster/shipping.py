"""Packing this greenroom, compiled kernels and all, for a Ray job to carry.

`python -m greenroom.cluster.shipping FOLDER` makes what the runtime_env files beside it name.
"""

import shutil
import sys
from importlib.metadata import requires
from pathlib import Path

_LEFT_OUT = shutil.ignore_patterns("__pycache__", ".*", "kuberay", "Dockerfile*", "*.yaml")


def pack(folder: Path) -> None:
    """Writes FOLDER/requirements.txt, and FOLDER/greenroom/ with files where a checkout links."""
    source = Path(__file__).parents[1]
    shutil.copytree(source, folder / "greenroom", ignore=_LEFT_OUT, dirs_exist_ok=True)
    (folder / "requirements.txt").write_text("".join(f"{line}\n" for line in dependencies()))


def dependencies() -> list[str]:
    """Without the extras. A node's own Ray satisfies ours, and pip then leaves it alone."""
    return [line for line in requires("greenroom") or () if "extra ==" not in line]


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("usage: python -m greenroom.cluster.shipping FOLDER")
    pack(Path(sys.argv[1]))
