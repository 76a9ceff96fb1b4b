"""Content hashes of a package's weights."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from greenroom.pipeline.files import home
from greenroom.pipeline.package.spec import PipelineSpec

_REMEMBER_FROM_BYTES = 8 << 20


def short_hash(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def file_identity(path: Path) -> str:
    """Changes whenever the file is rewritten, without reading it."""
    stat = path.stat()
    return short_hash(str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


def weights_fingerprint(spec: PipelineSpec) -> str:
    return short_hash(*map(_content_hash, spec.files))


def _content_hash(path: Path) -> str:
    """A large file is read once; its hash is then remembered until the file changes."""
    note = home() / "hashes" / file_identity(path)
    with suppress(OSError):
        if len(remembered := note.read_text()) == 64:
            return remembered
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
        if os.fstat(file.fileno()).st_size >= _REMEMBER_FROM_BYTES:
            with suppress(OSError):
                note.parent.mkdir(parents=True, exist_ok=True)
                note.write_text(digest)
    return digest
