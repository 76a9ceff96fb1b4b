"""CSV as spreadsheets and people write it."""

import csv
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice, repeat
from typing import Any

from greenroom.batch.read.lines import MAX_LINE_CHARS, NOT_TEXT, is_text, read_lines
from greenroom.batch.rows import Row, canonical
from greenroom.batch.storage import Location
from greenroom.pipeline.errors import InputError

MAX_TITLE_LINES = 100
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # with one column, a comma is only text


@dataclass(frozen=True)
class _Header:
    line: int  # its last, where a cell is wrapped
    cells: list[str]
    dialect: dict[str, Any]

    @cached_property
    def names(self) -> list[str]:
        named = enumerate(map(canonical, map(_with_newlines, self.cells)), 1)
        return [name.strip() or f"column_{number}" for number, name in named]

    @cached_property
    def width(self) -> int:
        """Without the empty cells that a spreadsheet leaves at the end of a line."""
        return max((n for n, cell in enumerate(self.cells, 1) if cell.strip()), default=0)


def read_csv(location: Location, wanted: Collection[str]) -> Iterator[Row]:
    """The header is the first line that names one of the `wanted` columns."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARS))
    header = _find_header(location, wanted)
    for line, cells, error in _records(location, header):
        if not error and ("".join(cells).strip() in ("", "```") or cells == header.cells):
            continue  # an empty row, the end of a pasted block, or a joined file's header
        if any(cell.strip() for cell in cells[len(header.names) :]):
            counts = f"it has {len(cells)} cells, and the header has {len(header.names)}"
            error = f"{counts}; put quotes round a cell that holds {header.dialect['delimiter']!r}"
        if not all(map(is_text, cells)):
            error = NOT_TEXT
        padded = zip(header.names, chain(map(_with_newlines, cells), repeat("")), strict=False)
        columns = {name: cell for i, (name, cell) in enumerate(padded) if cell or i < header.width}
        yield Row.of(f"line {line}", columns, error)


def _with_newlines(cell: str) -> str:
    return cell.replace("\r\n", "\n").replace("\r", "\n")


def _find_header(location: Location, wanted: Collection[str]) -> _Header:
    with closing(read_lines(location)) as all_lines:
        lines = list(islice(all_lines, MAX_TITLE_LINES))
    filled = [at for at, line in enumerate(lines) if line.strip(f"{_DELIMITERS} \r\n")]
    candidates = (_as_header(lines, at, wanted) for at in filled)
    if not (header := next(filter(None, candidates), None)):
        names, lines_read = " or ".join(wanted), f"none of its first {MAX_TITLE_LINES} lines"
        raise InputError(f"{location} has no header: {lines_read} has a column named {names}")
    if header.width == 1 and (below := next(candidates, None)) and below.width > 1:
        header = below  # that was a title, such as "Images"

    [(name, count)] = Counter(header.names).most_common(1)
    if count > 1 or not all(map(is_text, header.cells)):
        cause = f"the column {name!r} comes {count} times" if count > 1 else NOT_TEXT
        raise InputError(f"{location}, line {header.line}: {cause}")
    return header


def _as_header(lines: list[str], start: int, wanted: Collection[str]) -> _Header | None:
    """With the delimiter that gives the most cells."""
    readings = []
    for delimiter in _NO_DELIMITER + _DELIMITERS:
        is_spaced = f"{delimiter} " in lines[start]
        dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": is_spaced}
        reader = csv.reader(lines[start:], **dialect)
        cells = next(reader, [])
        readings.append(_Header(start + reader.line_num, cells, dialect))
    fitting = (header for header in readings if not set(header.names).isdisjoint(wanted))
    return max(fitting, key=lambda header: len(header.cells), default=None)


def _records(location: Location, header: _Header) -> Iterator[tuple[int, list[str], str | None]]:
    """Each record's first line, its cells, and what is wrong with its quotes."""
    lines = islice(read_lines(location), header.line, None)
    reader = csv.reader(lines, strict=True, **header.dialect)
    while True:
        first = header.line + reader.line_num + 1
        try:
            yield first, next(reader), None
        except StopIteration:
            return
        except csv.Error:
            if header.line + reader.line_num > first:  # it has swallowed the rows below
                raise InputError(f"{location}, line {first}: a quote is never closed") from None
            yield first, [], 'its quotes do not match; within quotes, write " as ""'
