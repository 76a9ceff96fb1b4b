"""Converting a checkpoint into the store: once, whole or not at all, and again if need be."""

import os
import shutil
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

from filelock import FileLock

from greenroom.pipeline.errors import ModelError
from greenroom.pipeline.files import is_file, read_mapping, writing_to
from greenroom.pipeline.package import checksums
from greenroom.pipeline.package.fingerprint import remember_hash
from greenroom.pipeline.package.layouts.manifest import FILE_NAMES
from greenroom.pipeline.package.reader import find_manifest, read_package

_MANIFEST = FILE_NAMES[0]
_Whole = Callable[[], AbstractContextManager[Path]]  # gives a checkpoint with its weights


def convert_once(
    checkpoint: Path,
    package: Path,
    source: str,
    *,
    mend: bool,
    progress: bool,
    whole: _Whole | None = None,
) -> Path:
    """`mend` also replaces a package that is not known to be sound.

    `whole` is for a checkpoint whose weights are fetched only if they must be converted.
    """
    whole = whole or (lambda: nullcontext(checkpoint))
    if mend:
        _convert_unless(lambda: _is_sound(package, checkpoint), whole, package, source, progress)
    elif find_manifest(package):
        review(package, lambda: checkpoint, source, progress=progress)
    else:
        _convert_unless(lambda: find_manifest(package), whole, package, source, progress)
    return package


def review(
    package: Path, find_checkpoint: Callable[[], Path | None], source: str, *, progress: bool
) -> None:
    """Convert a package from before checksums again, if its checkpoint may have been misread.

    Each is looked at once. One whose checkpoint has gone, or whose store is read-only, stays.
    """
    reviewed = package.with_suffix(".reviewed")
    if checksums.is_sealed(package) or is_file(reviewed) or not os.access(package.parent, os.W_OK):
        return
    checkpoint = find_checkpoint()
    if checkpoint and _may_have_been_misread(checkpoint, package, source):
        whole = nullcontext(checkpoint)
        _convert_unless(
            lambda: checksums.is_sealed(package), lambda: whole, package, source, progress
        )
    with suppress(OSError):
        reviewed.touch()


def _may_have_been_misread(checkpoint: Path, package: Path, source: str) -> bool:
    from greenroom.pipeline.convert import read_recipe
    from greenroom.pipeline.convert.checkpoint import Checkpoint
    from greenroom.pipeline.convert.shards import INDEX, SINGLE_FILE

    read_recipe(checkpoint, source)  # if this refuses, the package ignores part of its config
    try:
        tensors = Checkpoint(checkpoint)
    except ModelError:
        return False
    config = read_mapping(checkpoint / "config.json")
    text = config.get("text_config") or config
    is_tied = config.get("tie_word_embeddings", "proj_out.weight" in tensors)
    return bool(
        (is_tied and ("lm_head.weight" in tensors or "proj_out.weight" in tensors))
        or (is_file(checkpoint / SINGLE_FILE) and is_file(checkpoint / INDEX))
        or text.get("rope_scaling")
        or config.get("forced_decoder_ids")  # for these, the package needs that file
        or _lacking(package, checkpoint) - {"config.json"}
    )


def _is_sound(package: Path, checkpoint: Path) -> bool:
    try:
        checksums.check(package, afresh=True)
        read_package(package)
    except ModelError:
        return False
    return checksums.is_sealed(package) and not _lacking(package, checkpoint)


def _lacking(package: Path, checkpoint: Path) -> set[str]:
    from greenroom.pipeline.convert import copied_files

    return {str(name) for name in copied_files(checkpoint) if not is_file(package / name)}


def _convert_unless(
    is_done: Callable[[], object], whole: _Whole, package: Path, source: str, progress: bool
) -> None:
    if is_done():
        return

    from greenroom.pipeline.convert import convert

    partial = package.with_suffix(".partial")
    with writing_to(package.parent):
        package.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(package.with_suffix(".lock")):
            if is_done():  # another pull finished while we waited
                return
            shutil.rmtree(partial, ignore_errors=True)  # of a pull that was killed
            try:
                with whole() as checkpoint:
                    convert(checkpoint, partial, source, progress=progress)
                hashes = checksums.seal(partial, editable=[_MANIFEST]).sha256
                _keep_edits(package, partial)
                _flush(partial)
                shutil.rmtree(package, ignore_errors=True)
                partial.replace(package)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
            for name in hashes.keys() - {_MANIFEST}:
                remember_hash(package / name, hashes[name])


def _keep_edits(old: Path, new: Path) -> None:
    """A manifest that the user may have edited outlives its graphs, as long as it opens them."""
    ours = (new / _MANIFEST).read_bytes()
    with suppress(ModelError, FileNotFoundError):
        theirs = (old / _MANIFEST).read_bytes()
        if theirs == ours or not _may_be_edited(old, new):
            return
        aside = (new / _MANIFEST).rename(new / ".manifest")
        (new / _MANIFEST).write_bytes(theirs)
        try:
            read_package(new)
            aside.unlink()
        except ModelError:
            aside.replace(new / _MANIFEST)


def _may_be_edited(old: Path, new: Path) -> bool:
    if checksums.is_sealed(old):
        return checksums.read(old).is_edited(old, _MANIFEST)
    theirs, ours = (read_mapping(folder / _MANIFEST) for folder in (old, new))
    stated = theirs.get("generation")  # without checksums, it has fewer of the model's defaults
    completed = ours["generation"] | stated if isinstance(stated, dict) else stated
    return theirs | {"generation": completed} != ours


def _flush(folder: Path) -> None:
    """So that a power cut after the rename cannot leave empty files."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())
