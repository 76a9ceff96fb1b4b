"""`greenroom list` and `greenroom rm`."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from greenroom.cli.display import printable
from greenroom.cli.flags import option

if TYPE_CHECKING:
    from greenroom.pipeline.store.inventory import Entry

_HEADINGS = ("MODEL", "REVISION", "PACKAGE", "PACKED", "HUB CACHE", "TOTAL")
_TEXT_COLUMNS = 2


def list_models() -> None:
    """Show the models in the store, and the disk that each takes."""
    from greenroom.pipeline.files import home
    from greenroom.pipeline.store.inventory import inventory, stale_packed

    entries, stale = inventory(), stale_packed()
    rows = [(entry.name, entry.state, *_sizes([entry])) for entry in entries]
    rows += [("(stale)", "", *_sizes([], stale))] if stale else []
    if not rows:
        print(printable(f"There is no model in {home()}."))
        return
    rows = [_HEADINGS, *rows, ("In all", "", *_sizes(entries, stale))]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (
            cell.ljust(width) if i < _TEXT_COLUMNS else cell.rjust(width)
            for i, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        print(printable("  ".join(cells)))


def rm(
    models: Annotated[list[str], typer.Argument(metavar="MODEL", help="As `list` shows them.")],
    revision: Annotated[str | None, option("Only this branch, tag or commit.")] = None,
) -> None:
    """Remove what greenroom has stored of a model. A folder of your own stays."""
    from greenroom.pipeline.store.inventory import bytes_in
    from greenroom.pipeline.store.removal import find, remove

    found = {model: find(model, revision) for model in models}  # so a slip removes nothing
    for model, entries in found.items():
        paths = [path for part in _parts(entries) for path in part]
        before = bytes_in(paths)
        remove(entries)
        print(printable(f"Removed {model}: {_size(before - bytes_in(paths))}"))
        if theirs := bytes_in(entry.snapshot for entry in entries if entry.snapshot):
            remedy = f"`hf cache rm model/{entries[0].name}` removes that"
            print(f"Hugging Face's cache keeps {_size(theirs)} that may be in use; {remedy}")


def _parts(entries: Iterable["Entry"], stale: Sequence[Path] = ()) -> list[list[Path]]:
    packages, packed, snapshots = list[Path](), list(stale), list[Path]()
    for entry in entries:
        packages += entry.paths
        packed += entry.packed
        snapshots += filter(None, [entry.snapshot])
    return [packages, packed, snapshots]


def _sizes(entries: Iterable["Entry"], stale: Sequence[Path] = ()) -> list[str]:
    from greenroom.pipeline.store.inventory import bytes_in

    counts = [bytes_in(part) for part in _parts(entries, stale)]
    return [_size(count) if count else "-" for count in (*counts, sum(counts))]


def _size(count: int) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} B"
