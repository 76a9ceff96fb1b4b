"""The small files in which a package says how to prepare its prompts."""

from pathlib import Path
from typing import Any

from greenroom.pipeline.files import is_file, read_mapping
from greenroom.pipeline.package.graph import file_within


def read_settings(folder: Path, name: str) -> dict[str, Any]:
    """Empty if the package has no such file."""
    return read_mapping(file_within(folder, name)) if is_file(folder / name) else {}
