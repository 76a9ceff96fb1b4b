"""From what the user calls a model to a package on disk, converting it if need be.

packages/<owner>--<name>/<commit>/          a package; it appears by one rename
packages/<owner>--<name>/refs/<revision>    the commit last pulled for that revision, or the
                                            snapshot of a repository that needed no converting
packages/local/<hash of a checkpoint folder's files>/
"""

import functools
import os
import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from filelock import FileLock

from greenroom.pipeline.errors import InputError, ModelError, one_line
from greenroom.pipeline.files import (
    home,
    is_file,
    read_mapping_if_present,
    write_atomically,
    writing_to,
)
from greenroom.pipeline.package.fingerprint import file_identity, short_hash
from greenroom.pipeline.package.graph import file_within
from greenroom.pipeline.package.layouts.variants import refuse_variant
from greenroom.pipeline.package.reader import (
    DESCRIPTIONS,
    find_manifest,
    has_graphs,
    is_described,
    is_export,
    not_a_package,
    read_package,
)

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_Convert = Callable[[Path, Path, str], Path]  # a checkpoint, its package and its name


def locate(
    model: str | os.PathLike[str],
    revision: str | None = None,
    *,
    variant: str | None = None,
    refresh: bool = False,
    progress: bool = False,
) -> Path:
    """The package's folder. A model that was pulled before needs no network, unless `refresh`.

    `refresh` also converts a damaged package again.
    """
    convert = functools.partial(_convert_once, mend=refresh, progress=progress)
    # os.path, unlike pathlib, raises nothing for an overlong name or an unknown ~user.
    name, folder = os.fspath(model), Path(os.path.expanduser(model))  # noqa: PTH111
    if name and os.path.isdir(folder):  # noqa: PTH112
        return _from_folder(folder, variant, convert)
    if os.path.exists(folder):  # noqa: PTH110
        raise ModelError(f"{name!r} is not a model: give its folder or its Hugging Face name")
    if not isinstance(model, str) or not _HUB_NAME.fullmatch(name):
        raise ModelError(f"there is no folder {name!r}, and that is not a Hugging Face name")

    shelf = home() / "packages" / name.replace("/", "--")
    ref = shelf / "refs" / (quote(revision or "main", safe="") + _variant_tag(variant))
    with suppress(OSError):
        if not refresh and (is_described(known := shelf / ref.read_text()) or is_export(known)):
            return known
    package = _from_hub(name, revision, variant, shelf, convert, progress=progress)
    write_atomically(ref, os.fsencode(package.name if package.parent == shelf else package))
    return package


def is_stored(package: Path) -> bool:
    return package.is_relative_to(home() / "packages")


def export(package: Path, destination: Path) -> Path:
    """Copy a package to a new folder of the user's."""
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise InputError(f"{destination} already exists")
    partial = destination.absolute().with_name(f".{destination.name}.{os.getpid()}.partial")

    def copy(source: str, target: str) -> object:
        return shutil.copyfile(file_within(package, os.path.relpath(source, package)), target)

    try:
        shutil.copytree(package, partial, copy_function=copy)
        return partial.replace(destination)
    except OSError as error:
        raise InputError(f"cannot write {destination}: {one_line(error)}") from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _variant_tag(variant: str | None) -> str:
    return f"@{quote(variant, safe='')}" if variant else ""


def _from_folder(folder: Path, variant: str | None, convert: _Convert) -> Path:
    if is_described(folder):
        return folder
    has_weights = any(folder.glob("model*.safetensors"))
    if is_export(folder) and (variant or not (has_weights and _converts(folder))):
        return folder
    if not is_file(folder / "config.json") or (has_graphs(folder) and not has_weights):
        raise not_a_package(folder)
    refuse_variant(folder, variant)
    files = filter(Path.is_file, sorted([*folder.iterdir(), *folder.glob("*_templates/*")]))
    package = home() / "packages" / "local" / short_hash(*map(file_identity, files))
    return convert(folder, package, folder.resolve().name)


def _from_hub(
    name: str,
    revision: str | None,
    variant: str | None,
    shelf: Path,
    convert: _Convert,
    *,
    progress: bool,
) -> Path:
    from greenroom.pipeline.store import hub  # slow to import, and seldom needed

    files = hub.listing(name, revision)
    if needed := hub.package_files(name, files, variant):
        is_checkpoint_too = hub.has_weights(files) and not set(DESCRIPTIONS).intersection(files)
        if (
            variant
            or not is_checkpoint_too
            or not _converts(hub.fetch(name, revision, ["config.json"], progress=False))
        ):
            return hub.fetch(name, revision, needed, progress=progress)
    if files:
        refuse_variant(name, variant)
    checkpoint = hub.fetch_checkpoint(name, revision, progress=progress)
    return convert(checkpoint, shelf / checkpoint.name, name)


def _converts(checkpoint: Path) -> bool:
    """Where there is a choice we convert: exporters' graphs seldom suit the native back end."""
    from greenroom.pipeline.convert import family_of

    try:
        family_of(read_mapping_if_present(checkpoint / "config.json"), checkpoint.name)
    except ModelError:
        return False
    return True


def _convert_once(
    checkpoint: Path, package: Path, source: str, *, mend: bool, progress: bool
) -> Path:
    is_there = _is_readable if mend else find_manifest
    if is_there(package):
        return package

    from greenroom.pipeline.convert import convert

    partial = package.with_suffix(".partial")
    with writing_to(package.parent):
        package.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(package.with_suffix(".lock")):
            if is_there(package):  # another pull finished while we waited
                return package
            for leftover in (partial, package):  # of a pull that was killed, or of a half delete
                shutil.rmtree(leftover, ignore_errors=True)
            try:
                convert(checkpoint, partial, source, progress=progress)
                _flush(partial)
                return partial.replace(package)
            finally:
                shutil.rmtree(partial, ignore_errors=True)


def _is_readable(package: Path) -> bool:
    try:
        read_package(package)
    except ModelError:
        return False
    return True


def _flush(folder: Path) -> None:
    """So that a power cut after the rename cannot leave empty files."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())
