"""Files by their path, or by any URI that Arrow reads."""

import os
import posixpath
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from urllib.parse import quote, unquote

import pyarrow as pa
from pyarrow.fs import FileInfo, FileSelector, FileSystem, FileType, LocalFileSystem

from greenroom.pipeline.errors import GreenroomError, InputError, one_line

_URI = re.compile(r"(?P<root>[A-Za-z][\w+.-]+://[^/?]*)(?P<path>[^?]*)(?P<query>.*)", re.DOTALL)


def is_uri(text: str) -> bool:
    return bool(_URI.fullmatch(text))


@dataclass(frozen=True)
class Location:
    filesystem: FileSystem = field(compare=False)
    path: str
    root: str = ""  # a URI's scheme and host, without its secrets; empty for a plain path

    @staticmethod
    def of(text: str | os.PathLike[str]) -> "Location":
        text = os.fspath(text)
        if not (uri := _URI.fullmatch(text)):
            path = os.path.abspath(os.path.expanduser(text))  # noqa: PTH100, PTH111
            return Location(LocalFileSystem(), path)
        root = re.sub(r"//[^@]*:[^@]*@", "//", uri["root"])
        try:
            filesystem, top = _mount(uri["root"], uri["query"])
        except (OSError, ValueError, ImportError, pa.ArrowException) as error:
            cause = one_line(error).replace(uri["root"], root).replace(uri["query"], "")
            raise InputError(f"cannot open {root}{uri['path'][:200]}: {cause}") from None
        return Location(filesystem, top.rstrip("/") + unquote(uri["path"]).rstrip("/"), root)

    def __str__(self) -> str:
        if not self.root:
            return self.path
        scheme, host = self.root.split("://")
        return f"{scheme}://{self.path}" if self.path.startswith(host) else self.root + self.path

    def __truediv__(self, name: str) -> "Location":
        return replace(self, path=posixpath.normpath(posixpath.join(self.path, name)))

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def suffix(self) -> str:
        return posixpath.splitext(self.path)[1].lower()

    @property
    def parent(self) -> "Location":
        return replace(self, path=posixpath.dirname(self.path))

    @property
    def is_local(self) -> bool:
        return isinstance(self.filesystem, LocalFileSystem)

    def find(self, reference: str) -> "Location":
        """The file that a table in this folder means by `reference`."""
        reference = reference.strip()
        if is_uri(reference) or reference.startswith(("/", "~/")):
            return Location.of(reference)
        if "\\" in reference and not (self / reference).exists():  # written on Windows
            reference = reference.replace("\\", "/")
        return self / reference

    def info(self) -> FileInfo:
        with self._failing("read"):
            return self.filesystem.get_file_info(self.path)

    def exists(self) -> bool:
        return bool(self.info().type != FileType.NotFound)

    def is_folder(self) -> bool:
        return bool(self.info().type == FileType.Directory)

    def children(self) -> list[FileInfo]:
        with self._failing("list"):
            return list(self.filesystem.get_file_info(FileSelector(self.path)))

    @contextmanager
    def reading(self) -> Iterator[pa.NativeFile]:
        if (kind := self.info().type) != FileType.File:
            cause = "there is no such file" if kind == FileType.NotFound else "it is not a file"
            raise InputError(f"cannot read {str(self)[:300]}: {cause}")
        with self._failing("read"), self.filesystem.open_input_file(self.path) as file:
            yield file

    def read(self, limit: int) -> bytes:
        with self.reading() as file:
            if file.size() > limit:
                raise InputError(f"{self} is larger than the limit of {limit >> 20} MiB")
            return bytes(file.read())

    @contextmanager
    def writing(self) -> Iterator[pa.NativeFile]:
        """On leaving, the content is on the disk or in the store, or else takes no room there."""
        try:
            with self._failing("write", GreenroomError):
                with self.filesystem.open_output_stream(self.path, compression=None) as file:
                    yield file
                self._sync()
        except BaseException:
            with suppress(OSError):
                self.filesystem.delete_file(self.path)
            raise

    def write_atomically(self, content: bytes) -> None:
        partial = self.parent / f".{self.name}.partial"
        with partial.writing() as file:
            file.write(content)
        partial.move_to(self)

    def move_to(self, target: "Location") -> None:
        with target._failing("write", GreenroomError):
            self.filesystem.move(self.path, target.path)
            with suppress(OSError):  # not every file system can sync a folder
                target.parent._sync()

    def make_folder(self) -> None:
        with self._failing("create"):
            self.filesystem.create_dir(self.path)

    def _sync(self) -> None:
        if self.is_local:
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    @contextmanager
    def _failing(self, verb: str, kind: type[GreenroomError] = InputError) -> Iterator[None]:
        try:
            yield
        except (OSError, UnicodeError, OverflowError, pa.ArrowException) as error:
            number = getattr(error, "errno", None)
            cause = os.strerror(number) if number else one_line(error)
            raise kind(f"cannot {verb} {str(self)[:300]}: {cause}") from error


@lru_cache(maxsize=64)
def _mount(root: str, query: str) -> tuple[FileSystem, str]:
    """Remembered, since connecting to a store takes a round trip."""
    filesystem, top = FileSystem.from_uri(f"{quote(root, safe=':/@%+[]')}/{query}")
    return filesystem, top
