"""Copying a package to a folder of the user's, and mending such a copy."""

import os
import shutil
from pathlib import Path

from greenroom.pipeline.errors import InputError, ModelError, one_line
from greenroom.pipeline.files import file_within, is_file
from greenroom.pipeline.package import checksums
from greenroom.pipeline.package.reader import DESCRIPTIONS

# Other exporters often leave out a checkpoint's settings, or cut them short, so users bring them.
_EDITABLE = (*DESCRIPTIONS, "generation_config.json", "preprocessor_config.json")


def export(package: Path, destination: Path) -> Path:
    """The destination is new, empty, or a damaged copy of the same package."""
    partial = destination.absolute().with_name(f".{destination.name}.{os.getpid()}.partial")

    def copy(source: str, target: str) -> None:
        shutil.copyfile(file_within(package, os.path.relpath(source, package)), target)
        written = Path(source).stat()  # its time tells whether a manifest has been edited
        os.utime(target, ns=(written.st_atime_ns, written.st_mtime_ns))

    try:
        is_taken = destination.exists() and (not destination.is_dir() or any(destination.iterdir()))
        damaged = _damaged_in_copy(destination, package) if is_taken else []
        if is_taken and not damaged:
            raise InputError(f"{destination} already exists")
        shutil.copytree(package, partial, copy_function=copy)
        if not checksums.is_sealed(partial):
            checksums.seal(partial, _EDITABLE)
        if not is_taken:
            return partial.replace(destination)
        for name in damaged:
            (destination / name).parent.mkdir(parents=True, exist_ok=True)
            (partial / name).replace(destination / name)
        return destination
    except OSError as error:
        raise InputError(f"cannot write {destination}: {one_line(error)}") from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _damaged_in_copy(copy: Path, package: Path) -> list[str]:
    """Nothing for a folder that is not known to be a copy of this package."""
    if not is_file(copy / checksums.FILE_NAME):
        return []
    wanted = checksums.measure(package)
    try:
        recorded = checksums.read(copy)
    except ModelError:
        recorded = None
    damaged = recorded.damaged(copy, afresh=True) if recorded else [checksums.FILE_NAME]
    if recorded and all(recorded.sha256[name] == wanted.get(name) for name in damaged):
        # Another model may share a damaged tokenizer with this one, but not all its files.
        shared = (wanted.keys() & recorded.sha256.keys()) - recorded.editable.keys()
        return damaged if all(recorded.sha256[name] == wanted[name] for name in shared) else []
    found = checksums.measure(copy)
    is_whole = all(found.get(name) == wanted[name] for name in wanted.keys() - set(_EDITABLE))
    return [checksums.FILE_NAME] if is_whole else []
