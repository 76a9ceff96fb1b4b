"""From what the user calls a model to a package on disk, converting it if need be.

packages/<owner>--<name>/<commit>/          a package; it appears by one rename
packages/<owner>--<name>/refs/<revision>    the commit last pulled for that revision
packages/local/<hash of a checkpoint folder's files>/
"""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

from filelock import FileLock

from greenroom.pipeline.errors import GreenroomError, InputError, ModelError, one_line
from greenroom.pipeline.files import home
from greenroom.pipeline.package.fingerprint import file_identity, short_hash
from greenroom.pipeline.package.reader import find_manifest

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


def locate(
    model: str | os.PathLike[str],
    revision: str | None = None,
    *,
    refresh: bool = False,
    progress: bool = False,
) -> Path:
    """The package's folder. A model that was pulled before needs no network, unless `refresh`."""
    # os.path, unlike pathlib, raises nothing for an overlong name or an unknown ~user.
    name, folder = os.fspath(model), Path(os.path.expanduser(model))  # noqa: PTH111
    if name and os.path.isdir(folder):  # noqa: PTH112
        return folder if find_manifest(folder) else _from_folder(folder, progress=progress)
    if os.path.exists(folder):  # noqa: PTH110
        raise ModelError(f"{name!r} is not a model: give its folder or its Hugging Face name")
    if not isinstance(model, str) or not _HUB_NAME.fullmatch(name):
        raise ModelError(f"there is no folder {name!r}, and that is not a Hugging Face name")

    shelf = home() / "packages" / name.replace("/", "--")
    ref = shelf / "refs" / quote(revision or "main", safe="")
    with suppress(OSError):
        if not refresh and find_manifest(known := shelf / ref.read_text()):
            return known

    from greenroom.pipeline.convert.hub import download  # slow to import, and seldom needed

    checkpoint = download(name, revision, progress=progress)
    package = _convert_once(checkpoint, shelf / checkpoint.name, name, progress=progress)
    with _writing_to(shelf), FileLock(shelf / "refs.lock"):
        ref.parent.mkdir(exist_ok=True)
        partial = shelf / "ref.partial"
        partial.write_text(package.name)
        partial.replace(ref)
    return package


def export(package: Path, destination: Path) -> Path:
    """Copy a package to a new folder of the user's."""
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise InputError(f"{destination} already exists")
    partial = destination.absolute().with_name(f".{destination.name}.{os.getpid()}.partial")
    try:
        shutil.copytree(package, partial)
        return partial.replace(destination)
    except OSError as error:
        raise InputError(f"cannot write {destination}: {one_line(error)}") from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _from_folder(checkpoint: Path, *, progress: bool) -> Path:
    if not (checkpoint / "config.json").is_file():
        raise ModelError(f"{checkpoint} has neither inference_metadata.yaml nor config.json")
    state = short_hash(*(file_identity(f) for f in sorted(checkpoint.iterdir()) if f.is_file()))
    package = home() / "packages" / "local" / state
    return _convert_once(checkpoint, package, checkpoint.resolve().name, progress=progress)


def _convert_once(checkpoint: Path, package: Path, source: str, *, progress: bool) -> Path:
    if find_manifest(package):
        return package

    from greenroom.pipeline.convert import convert

    partial = package.with_suffix(".partial")
    with _writing_to(package.parent):
        package.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(package.with_suffix(".lock")):
            if find_manifest(package):  # another pull finished while we waited
                return package
            for leftover in (partial, package):  # of a pull that was killed, or of a half delete
                shutil.rmtree(leftover, ignore_errors=True)
            try:
                convert(checkpoint, partial, source, progress=progress)
                _flush(partial)
                return partial.replace(package)
            finally:
                shutil.rmtree(partial, ignore_errors=True)


@contextmanager
def _writing_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        where = f"{folder} (GREENROOM_HOME chooses the place)"
        raise GreenroomError(f"cannot write to {where}: {one_line(error)}") from error


def _flush(folder: Path) -> None:
    """So that a power cut after the rename cannot leave empty files."""
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())
