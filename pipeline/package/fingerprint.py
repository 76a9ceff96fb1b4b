"""Content hashes of a package's files."""

import hashlib
from contextlib import suppress
from pathlib import Path

from greenroom.pipeline.errors import ModelError, one_line
from greenroom.pipeline.files import home
from greenroom.pipeline.package.adapter import adapter_files
from greenroom.pipeline.package.spec import PipelineSpec

_REMEMBER_FROM_BYTES = 1 << 20


def short_hash(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def file_identity(path: Path) -> str:
    """Changes whenever the file is written to: a program can restore mtime, but not ctime."""
    stat = path.stat()
    return short_hash(str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


def weights_fingerprint(spec: PipelineSpec) -> str:
    return short_hash(*map(content_hash, spec.files))


def adapter_digest(folder: Path) -> str:
    try:
        return short_hash(*((path.name, content_hash(path)) for path in adapter_files(folder)))
    except OSError as error:
        raise ModelError(f"cannot read {error.filename}: {one_line(error)}") from None


def content_hash(path: Path, *, afresh: bool = False) -> str:
    """A large file is read once, and then only when it has changed or `afresh` says so."""
    note = _note_of(path)
    with suppress(OSError):
        written = note.read_text("latin-1")
        if not afresh and written == _note_text(note, written[:64]):
            return written[:64]
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    _remember(path, note, digest)
    return digest


def remember_hash(path: Path, digest: str) -> None:
    """For a file that was hashed and has only been moved since."""
    _remember(path, _note_of(path), digest)


def _remember(path: Path, note: Path, digest: str) -> None:
    with suppress(OSError):
        if path.stat().st_size >= _REMEMBER_FROM_BYTES:
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_text(_note_text(note, digest))


def _note_of(path: Path) -> Path:
    return home() / "hashes" / f"{file_identity(path)}.sha256"


def _note_text(note: Path, digest: str) -> str:
    """It vouches for itself, since a damaged note would make a sound file look damaged."""
    return f"{digest} {short_hash(note.name, digest)}"
