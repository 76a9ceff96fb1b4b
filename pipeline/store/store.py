"""From what the user calls a model to a package on disk, converting it if need be."""

import functools
import os
import re
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

from greenroom.pipeline.errors import GreenroomError, ModelError
from greenroom.pipeline.files import exists, home, is_file, is_folder, typed_path, write_atomically
from greenroom.pipeline.package import adapter
from greenroom.pipeline.package.fingerprint import weights_fingerprint
from greenroom.pipeline.package.holds import Hold
from greenroom.pipeline.package.layouts.variants import refuse_variant, variants
from greenroom.pipeline.package.packed import disown
from greenroom.pipeline.package.reader import has_graphs, is_described, is_export, not_a_package
from greenroom.pipeline.package.spec import PipelineSpec
from greenroom.pipeline.store.contents import Contents, refuse_adapter
from greenroom.pipeline.store.conversions import convert_once, review
from greenroom.pipeline.store.shelves import local_package, read_paths, shelf_of, write_paths

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_HUB_ADAPTER = re.compile(
    rf"(?P<name>{_HUB_NAME.pattern})(?P<folder>(/\w[\w.-]*)*)(@(?P<revision>\w[\w./-]*))?", re.ASCII
)
_Convert = Callable[..., Path]  # `convert_once`, told whether to mend and to show progress


def locate(
    model: str | os.PathLike[str],
    revision: str | None = None,
    *,
    variant: str | None = None,
    refresh: bool = False,
    progress: bool = False,
) -> Path:
    """The package's folder, or an adapter's. One that was pulled before needs no network.

    `refresh` asks anyway, and also converts a damaged package again.
    """
    convert = functools.partial(convert_once, mend=refresh, progress=progress)
    name, folder = os.fspath(model), typed_path(model)
    if name and is_folder(folder):
        return _from_folder(folder, variant, convert)
    if exists(folder):
        raise ModelError(f"{name!r} is not a model: give its folder or its Hugging Face name")
    if not isinstance(model, str) or not _HUB_NAME.fullmatch(name):
        raise ModelError(f"there is no folder {name!r}, and that is not a Hugging Face name")

    shelf = (ref := _ref(name, revision, variant)).parents[1]
    if (known := _follow(ref)) and not refresh:
        if known.parent == shelf:
            review(known, lambda: _cached_checkpoint(name, known.name), name, progress=progress)
        return known
    with _pulling(shelf):
        package = _from_hub(name, revision, variant, shelf, convert, progress=progress)
        write_atomically(ref, os.fsencode(package.name if package.parent == shelf else package))
    if known and known not in map(_follow, ref.parent.iterdir()):
        disown(known.resolve())
    return package


def unconverted(model: str, revision: str | None) -> Path | None:
    """The folder with the config of a checkpoint that has no package yet. It fetches no weights."""
    if model and is_folder(folder := typed_path(model)):
        is_other = is_described(folder) or (has_graphs(folder) and not holds_weights(folder))
        if is_other or is_adapter(folder) or is_described(local_package(folder)):
            return None
    elif _HUB_NAME.fullmatch(model) and not exists(Path(model)):
        from greenroom.pipeline.store import hub

        if _follow(_ref(model, revision, None)):
            return None
        contents = Contents(model, hub.listing(model, revision))
        if contents.is_described or not contents.is_checkpoint:
            return None
        folder = hub.fetch_configs(model, revision)
    else:
        return None
    return folder if _converts(folder) else None


def holds_weights(checkpoint: Path) -> bool:
    return any(checkpoint.glob("model*.safetensors"))


def locate_adapter(source: str) -> Path:
    """A folder, or `owner/name[/folder][@revision]`. A model given by mistake is not downloaded."""
    folder = typed_path(source)
    if exists(folder):
        if not is_file(folder / adapter.CONFIG_FILE):
            inner = folder.glob(f"*/{adapter.CONFIG_FILE}")
            raise adapter.not_an_adapter(source, (str(path.relative_to(folder)) for path in inner))
        return folder
    if not (parts := _HUB_ADAPTER.fullmatch(source)):
        raise ModelError(f"there is no folder {source!r}, and that is not a Hugging Face name")
    name, revision, inside = parts["name"], parts["revision"], parts["folder"].strip("/")
    ref = _ref(name, revision, inside)
    if not ((known := _follow(ref)) and is_adapter(known)):
        from greenroom.pipeline.store import hub

        with _pulling(shelf_of(name)):
            known = hub.fetch_adapter(name, revision, inside, progress=False)
        write_atomically(ref, os.fsencode(known))
    return known


def is_adapter(folder: Path) -> bool:
    files = (*folder.glob("*"), *folder.glob("onnx/*"))
    return adapter.holds_adapter([path.name for path in files])


def is_stored(package: Path) -> bool:
    return package.is_relative_to(home() / "packages")


def distrust_packed_weights(spec: PipelineSpec) -> None:
    """Have them checked at their next use, as if they had been written to."""
    for path in (home() / "packed" / weights_fingerprint(spec)).glob("*"):
        with suppress(OSError):
            os.utime(path)


@contextmanager
def _pulling(shelf: Path) -> Iterator[None]:
    with suppress(OSError):  # the first write tells what is wrong
        shelf.mkdir(parents=True, exist_ok=True)
    try:
        with closing(Hold(shelf)):
            yield
    finally:
        with suppress(OSError):
            shelf.rmdir()  # if nothing came, as for a mistyped name


def _ref(name: str, revision: str | None, variant: str | None) -> Path:
    parts = (quote(part, safe="") for part in (revision or "main", variant) if part)
    return shelf_of(name) / "refs" / "@".join(parts)


def _follow(ref: Path) -> Path | None:
    with suppress(OSError):
        package = ref.parents[1] / os.fsdecode(ref.read_bytes())
        if is_described(package) or is_export(package) or is_adapter(package):
            return package
    return None


def _cached_checkpoint(name: str, commit: str) -> Path | None:
    from greenroom.pipeline.store import hub

    return hub.cached_snapshot(name, commit)


def _from_folder(folder: Path, variant: str | None, convert: _Convert) -> Path:
    if is_adapter(folder):
        return folder
    if variant and (inner := Contents.of_folder(folder).chosen_folder(variant)):
        return _from_folder(folder / inner, None, convert)
    refuse_adapter(folder, [path.name for path in folder.glob("adapter_*")])
    if is_described(folder):
        return folder
    has_weights, package = holds_weights(folder), local_package(folder)
    if variant or not (has_weights and (is_described(package) or _converts(folder))):
        if is_export(folder):
            return folder
        if inner := Contents.of_folder(folder).chosen_folder(variant):
            return _from_folder(folder / inner, None, convert)
    if not has_weights and not has_graphs(folder):
        from greenroom.pipeline.store.formats import refuse_other_formats

        refuse_other_formats(folder, [path.name for path in folder.iterdir()])
    if not is_file(folder / "config.json") or (has_graphs(folder) and not has_weights):
        raise not_a_package(folder)
    refuse_variant(folder, variant)
    convert(folder, package, folder.resolve().name)
    _note_source(package, folder.resolve())
    return package


def _note_source(package: Path, checkpoint: Path) -> None:
    """What that folder was converted to before has no more use for packed weights."""
    if read_paths(own := package.with_suffix(".source")) != [checkpoint]:
        for note in package.parent.glob("*.source"):
            if read_paths(note) == [checkpoint]:
                disown(note.with_suffix("").resolve())
        with suppress(GreenroomError):  # a store may be read-only
            write_paths(own, [checkpoint])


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
    from greenroom.pipeline.store.formats import refuse_other_formats

    def fetch_inner(folder: str) -> Path:
        inside = contents.within(folder)
        refuse_adapter(inside.name, inside.files)
        own = variant if variant in variants(inside.files) else None
        files = [f"{folder}/{file}" for file in inside.needed_files(own)]
        return hub.fetch(name, revision, files, progress=progress) / folder

    contents = Contents(name, hub.listing(name, revision))
    if adapter.holds_adapter(contents.files) or (
        not contents.files and hub.has_adapter(name, revision)
    ):
        return hub.fetch_adapter(name, revision, progress=progress)
    if variant and (inner := contents.chosen_folder(variant)):
        return fetch_inner(inner)
    refuse_adapter(name, contents.files)
    if contents.files and (contents.is_described or not contents.is_export):
        refuse_variant(name, variant)
    may_convert = contents.is_checkpoint and not contents.is_described and not variant
    if not (may_convert and _converts(hub.fetch_configs(name, revision))):
        if contents.is_described or contents.is_export:
            return hub.fetch(name, revision, contents.needed_files(variant), progress=progress)
        if inner := contents.chosen_folder(None):
            return fetch_inner(inner)
    refuse_other_formats(name, contents.files)
    checkpoint = hub.fetch_without_weights(name, revision)
    refuse_adapter(name, [path.name for path in checkpoint.iterdir()])  # offline, none is listed
    package = shelf / checkpoint.name
    spare = package.with_suffix(".download")
    whole = functools.partial(hub.with_weights, name, checkpoint, spare, progress=progress)
    return convert(checkpoint, package, name, whole=whole)


def _converts(checkpoint: Path) -> bool:
    """Where there is a choice we convert: exporters' graphs seldom suit the native back end."""
    from greenroom.pipeline.convert import read_recipe

    try:
        read_recipe(checkpoint, checkpoint.name)
    except ModelError:
        return False
    return True
