"""The checksums of a package that greenroom wrote. One without them is taken as it is."""

import os
from collections.abc import Collection
from pathlib import Path

import yaml
from pydantic import BaseModel, ValidationError

from greenroom.pipeline.errors import ModelError, one_line
from greenroom.pipeline.files import file_within, home, is_file, read_mapping
from greenroom.pipeline.package.fingerprint import content_hash

FILE_NAME = "greenroom_checksums.yaml"
_COARSEST_CLOCK_NS = 2 * 10**9


class Checksums(BaseModel):
    sha256: dict[str, str]  # by path within the package
    # The files that users may edit, with their mtime as written. An edit moves it; damage does not.
    editable: dict[str, int]

    def damaged(self, folder: Path, *, afresh: bool = False) -> list[str]:
        return [
            name
            for name, digest in self.sha256.items()
            if not self.is_edited(folder, name) and _hash(folder, name, afresh=afresh) != digest
        ]

    def is_edited(self, folder: Path, name: str) -> bool:
        if name not in self.editable:
            return False
        path = folder / name
        return not is_file(path) or path.stat().st_mtime_ns != self.editable[name]


def is_sealed(folder: Path) -> bool:
    return is_file(folder / FILE_NAME)


def measure(folder: Path) -> dict[str, str]:
    """The hash of each file but for hidden ones and documents, on which no answer depends."""
    paths = (path.relative_to(folder) for path in sorted(folder.rglob("*")) if is_file(path))
    return {
        str(path): content_hash(folder / path)
        for path in paths
        if path.suffix != ".md" and path.name != FILE_NAME and "/." not in f"/{path}"
    }


def seal(folder: Path, editable: Collection[str]) -> Checksums:
    checksums = Checksums(sha256=measure(folder), editable={})
    for name in filter(checksums.sha256.__contains__, editable):
        # Backdated, so that even an edit made at once has another time.
        earlier = (folder / name).stat().st_mtime_ns - _COARSEST_CLOCK_NS
        os.utime(folder / name, ns=(earlier, earlier))
        checksums.editable[name] = (folder / name).stat().st_mtime_ns
    (folder / FILE_NAME).write_text(yaml.safe_dump(checksums.model_dump(), sort_keys=False))
    return checksums


def read(folder: Path) -> Checksums:
    try:
        return Checksums.model_validate(read_mapping(file_within(folder, FILE_NAME)))
    except (ValidationError, ModelError) as error:
        raise _refusal(folder, f"{folder / FILE_NAME} is damaged: {one_line(error)}") from None


def check(folder: Path, *, afresh: bool = False) -> None:
    """`afresh` also finds damage that left no trace in a file's times, as a failing disk's."""
    if not is_sealed(folder):
        return
    for name in read(folder).damaged(folder, afresh=afresh):
        state = "has changed since it was written" if is_file(folder / name) else "is missing"
        on_purpose = f"if you meant that, delete its line in {FILE_NAME}"
        raise _refusal(folder, f"{folder} is damaged: {name} {state} ({on_purpose})")


def _hash(folder: Path, name: str, *, afresh: bool) -> str | None:
    try:
        return content_hash(file_within(folder, name), afresh=afresh)
    except (ModelError, OSError):
        return None


def _refusal(folder: Path, problem: str) -> ModelError:
    if folder.is_relative_to(home()):
        return ModelError(problem)
    return ModelError(f"{problem}; `greenroom pull MODEL --output {folder}` mends it")
