"""A kernel's source: one file of `csrc/`, under the constants that specialise it."""

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from greenroom.kernels.plan import WEIGHT_DTYPES

_SOURCES = Path(__file__).parent / "csrc"
_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)
_TYPE_NAMES = dict(zip(WEIGHT_DTYPES, ("float", "Float16", "BFloat16"), strict=True))


@dataclass(frozen=True)
class Kernel:
    name: str  # of the file and of the function
    constants: tuple[tuple[str, str], ...]

    @staticmethod
    def of(name: str, /, **constants: int | np.dtype[Any]) -> "Kernel":
        def spell(value: int | np.dtype[Any]) -> str:
            return _TYPE_NAMES[value] if isinstance(value, np.dtype) else str(int(value))

        return Kernel(name, tuple((key, spell(value)) for key, value in constants.items()))

    def source(self) -> str:
        definitions = "".join(f"#define {key} {value}\n" for key, value in self.constants)
        return definitions + _with_headers(f"{self.name}.cu")

    def __str__(self) -> str:
        return f"{self.name}({', '.join(map('='.join, self.constants))})"


@cache
def _with_headers(name: str) -> str:
    """Pasted in, since CuPy's cache would not notice a change in a header. Each has one parent."""
    text = (_SOURCES / name).read_text()

    def paste(include: re.Match[str]) -> str:
        next_line = text.count("\n", 0, include.end()) + 2
        return f'{_with_headers(include[1])}#line {next_line} "{name}"'

    return f'#line 1 "{name}"\n{_INCLUDE.sub(paste, text)}'
