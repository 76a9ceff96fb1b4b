"""A kernel's source: one file of `csrc/`, under the constants that specialise it."""

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

_SOURCES = Path(__file__).parent / "csrc"
_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)
_TYPE_NAMES = {
    "float32": "float",
    "float16": "Float16",
    "bfloat16": "BFloat16",
    "scaled byte": "ScaledByte",
    "int8": "Code<8>",
    "int4": "Code<4>",
}


@dataclass(frozen=True)
class Kernel:
    name: str  # of the file and of the function
    constants: tuple[tuple[str, str], ...]

    @staticmethod
    def of(name: str, /, **constants: int | str) -> "Kernel":
        """A string is the name of a number format."""

        def spell(value: int | str) -> str:
            return _TYPE_NAMES[value] if isinstance(value, str) else str(int(value))

        return Kernel(name, tuple((key, spell(value)) for key, value in constants.items()))

    @property
    def shared_bytes(self) -> int:
        """What its launch must ask for, beside the shared memory that it declares."""
        return int(dict(self.constants).get("SHARED_BYTES", 0))

    def source(self) -> str:
        definitions = "".join(f"#define {key} {value}\n" for key, value in self.constants)
        return definitions + _with_headers(f"{self.name}.cu")

    def __str__(self) -> str:
        return f"{self.name}({', '.join(map('='.join, self.constants))})"


@cache
def _with_headers(name: str) -> str:
    """Pasted in, since CuPy's cache would not notice a change in a header."""
    return _paste(name, set())


def _paste(name: str, pasted: set[str]) -> str:
    if name in pasted:
        return ""
    pasted.add(name)
    text = (_SOURCES / name).read_text()

    def paste(include: re.Match[str]) -> str:
        next_line = text.count("\n", 0, include.end()) + 2
        return f'{_paste(include[1], pasted)}#line {next_line} "{name}"'

    return f'#line 1 "{name}"\n{_INCLUDE.sub(paste, text)}'
