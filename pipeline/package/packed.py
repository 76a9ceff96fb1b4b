"""Whose the packed weights are, and evicting those that nobody will read again.

Deleting them is safe at any time: a process keeps what it has mapped, and packs the rest anew.
"""

import shutil
import time
from contextlib import suppress
from pathlib import Path

from filelock import FileLock
from pydantic import BaseModel, ValidationError

from greenroom.kernels.cpu.panels import LAYOUT_VERSION
from greenroom.pipeline.errors import GreenroomError
from greenroom.pipeline.files import home, write_atomically
from greenroom.pipeline.package.fingerprint import file_identity, short_hash, weights_fingerprint
from greenroom.pipeline.package.spec import PipelineSpec

_DAY = 24 * 60 * 60
_UNUSED_SECONDS = 30 * _DAY
_UNCLAIMED_LAYOUT = 1  # the last before there were claims


class _Claim(BaseModel):
    """Several packages may have the same weights, and each leaves one of these among them."""

    package: str
    files: dict[str, str]  # the identity of each
    layout: int

    def stands(self) -> bool:
        with suppress(OSError):
            identities = {name: file_identity(Path(name)) for name in self.files}
            return self.layout >= LAYOUT_VERSION and identities == self.files
        return False


def packed_folder(spec: PipelineSpec) -> Path:
    """Asking for it claims it, and evicts what is stale."""
    folder = home() / "packed" / weights_fingerprint(spec)
    with suppress(OSError, GreenroomError), _lock():  # a store may be read-only
        files = {str(path.absolute()): file_identity(path) for path in spec.files}
        claim = _Claim(package=str(spec.folder.resolve()), files=files, layout=LAYOUT_VERSION)
        layouts = [other.layout for other in _claims(folder).values()]
        if max(layouts, default=_UNCLAIMED_LAYOUT) < LAYOUT_VERSION:
            shutil.rmtree(folder, ignore_errors=True)
        write_atomically(folder / f"{short_hash(*files)}.claim", claim.model_dump_json().encode())
        _evict(unclaimed_after=_DAY)  # an older greenroom claims nothing, and may be running
    return folder


def evict_stale() -> None:
    if _folders():
        with suppress(OSError), _lock():
            _evict(unclaimed_after=0)


def disown(package: Path) -> None:
    """Its packed weights go, unless another package has the same."""
    for folder in (folder for folder, owners in owners_by_folder().items() if package in owners):
        with suppress(OSError), _lock():
            for path, claim in _claims(folder).items():
                if Path(claim.package) == package:
                    path.unlink()
            if not _claims(folder):
                shutil.rmtree(folder, ignore_errors=True)


def owners_by_folder() -> dict[Path, set[Path]]:
    """The packages' real paths. A stale folder has none."""
    return {
        folder: {Path(claim.package) for claim in _claims(folder).values() if claim.stands()}
        for folder in _folders()
    }


def _evict(*, unclaimed_after: float) -> None:
    for folder in _folders():
        with suppress(OSError):
            claims = _claims(folder).values()
            if any(claim.stands() for claim in claims):
                _evict_unused(folder)
            elif claims or _age(folder) >= unclaimed_after:
                shutil.rmtree(folder, ignore_errors=True)


def _evict_unused(folder: Path) -> None:
    """Such as a precision that was tried once. Each use touches a file's stamp."""
    files = [path for path in folder.iterdir() if path.suffix != ".claim"]
    fresh = {path.stem for path in files if _age(path) < _UNUSED_SECONDS}
    for path in files:
        if path.stem not in fresh:
            path.unlink()


def _claims(folder: Path) -> dict[Path, _Claim]:
    claims = {}
    for path in folder.glob("*.claim"):
        with suppress(OSError, ValidationError):
            claims[path] = _Claim.model_validate_json(path.read_bytes())
    return claims


def _folders() -> list[Path]:
    found = (home() / "packed").glob("[0-9a-f]" * len(short_hash()))
    return [path for path in found if path.is_dir()]


def _age(path: Path) -> float:
    return max(0, time.time() - path.stat().st_mtime)


def _lock() -> FileLock:
    return FileLock(home() / "packed" / ".lock")
