"""From what the user calls a model to a package on disk, converting it if need be.

packages/<owner>--<name>/<commit>/          a package; it appears by one rename
packages/<owner>--<name>/refs/<revision>    the commit last pulled for that revision, or the
                                            snapshot of a repository that needed no converting
packages/local/<hash of a checkpoint folder's files>/
"""

import os
import re
import shutil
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
from greenroom.pipeline.package.reader import (
    DESCRIPTIONS,
    find_manifest,
    has_graphs,
    is_described,
    is_export,
    not_a_package,
)
from greenroom.pipeline.package.variants import refuse_variant

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


def locate(
    model: str | os.PathLike[str],
    revision: str | None = None,
    *,
    variant: str | None = None,
    refresh: bool = False,
    progress: bool = False,
) -> Path:
    """The package's folder. A model that was pulled before needs no network, unless `refresh`."""
    # os.path, unlike pathlib, raises nothing for an overlong name or an unknown ~user.
    name, folder = os.fspath(model), Path(os.path.expanduser(model))  # noqa: PTH111
    if name and os.path.isdir(folder):  # noqa: PTH112
        return _from_folder(folder, variant, progress=progress)
    if os.path.exists(folder):  # noqa: PTH110
        raise ModelError(f"{name!r} is not a model: give its folder or its Hugging Face name")
    if not isinstance(model, str) or not _HUB_NAME.fullmatch(name):
        raise ModelError(f"there is no folder {name!r}, and that is not a Hugging Face name")

    shelf = home() / "packages" / name.replace("/", "--")
    ref = shelf / "refs" / (quote(revision or "main", safe="") + _variant_tag(variant))
    with suppress(OSError):
        if not refresh and (is_described(known := shelf / ref.read_text()) or is_export(known)):
            return known
    package = _from_hub(name, revision, variant, shelf, progress=progress)
    write_atomically(ref, os.fsencode(package.name if package.parent == shelf else package))
    return package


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


def _from_folder(folder: Path, variant: str | None, *, progress: bool) -> Path:
    if is_described(folder):
        return folder
    has_weights = any(folder.glob("model*.safetensors"))
    if is_export(folder) and (variant or not (has_weights and _converts(folder))):
        return folder
    if not is_file(folder / "config.json") or (has_graphs(folder) and not has_weights):
        raise not_a_package(folder)
    refuse_variant(folder, variant)
    files = [path for path in sorted(folder.iterdir()) if path.is_file()]
    package = home() / "packages" / "local" / short_hash(*map(file_identity, files))
    return _convert_once(folder, package, folder.resolve().name, progress=progress)


def _from_hub(
    name: str, revision: str | None, variant: str | None, shelf: Path, *, progress: bool
) -> Path:
    from greenroom.pipeline.package import hub  # slow to import, and seldom needed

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
    return _convert_once(checkpoint, shelf / checkpoint.name, name, progress=progress)


def _converts(checkpoint: Path) -> bool:
    """Where there is a choice we convert: exporters' graphs seldom suit the native back end."""
    from greenroom.pipeline.convert import family_of

    try:
        family_of(read_mapping_if_present(checkpoint / "config.json"), checkpoint.name)
    except ModelError:
        return False
    return True


def _convert_once(checkpoint: Path, package: Path, source: str, *, progress: bool) -> Path:
    if find_manifest(package):
        return package

    from greenroom.pipeline.convert import convert

    partial = package.with_suffix(".partial")
    with writing_to(package.parent):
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


def _flush(folder: Path) -> None:
    """So that a power cut after the rename cannot leave empty files."""
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())
