"""CSV as spreadsheets and people write it."""

import csv
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import islice, zip_longest
from typing import Any

from greenroom.batch.lines import MAX_LINE_CHARS, NOT_TEXT, is_text, read_lines
from greenroom.batch.rows import Row, canonical
from greenroom.batch.storage import Location
from greenroom.pipeline.errors import InputError

MAX_TITLE_LINES = 100
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # with one column, a comma is only text


@dataclass(frozen=True)
class _Header:
    line: int
    names: list[str]
    dialect: dict[str, Any]


def read_csv(location: Location, wanted: Collection[str]) -> Iterator[Row]:
    """The header is the first line that names one of the `wanted` columns."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARS))
    header = _find_header(location, wanted)
    for line, cells, error in _records(location, header):
        if not error and ("".join(cells).strip() in ("", "```") or _names(cells) == header.names):
            continue  # an empty row, the end of a pasted block, or a joined file's header
        if any(cell.strip() for cell in cells[len(header.names) :]):
            counts = f"it has {len(cells)} cells, and the header has {len(header.names)}"
            error = f"{counts}; put quotes round a cell that holds {header.dialect['delimiter']!r}"
        if not all(map(is_text, cells)):
            error = NOT_TEXT
        values = (cell.replace("\r\n", "\n").replace("\r", "\n") for cell in cells)
        columns = dict(islice(zip_longest(header.names, values, fillvalue=""), len(header.names)))
        yield Row.of(f"line {line}", columns, error)


def _find_header(location: Location, wanted: Collection[str]) -> _Header:
    with closing(read_lines(location)) as lines:
        for number, line in enumerate(islice(lines, MAX_TITLE_LINES), 1):
            if header := _as_header(number, line, wanted):
                break
        else:
            names = " or ".join(wanted)
            lines_read = f"none of its first {MAX_TITLE_LINES} lines"
            raise InputError(f"{location} has no header: {lines_read} has a column named {names}")
    [(name, count)] = Counter(header.names).most_common(1)
    if count > 1 or not is_text(line):
        cause = f"the column {name!r} comes {count} times" if count > 1 else NOT_TEXT
        raise InputError(f"{location}, line {number}: {cause}")
    return header


def _as_header(number: int, line: str, wanted: Collection[str]) -> _Header | None:
    delimiters = sorted((each for each in _DELIMITERS if each in line), key=line.count)
    for delimiter in reversed(delimiters or _NO_DELIMITER):
        dialect: dict[str, Any] = {
            "delimiter": delimiter,
            "skipinitialspace": f"{delimiter} " in line,
        }
        names = _names(next(csv.reader([line], **dialect), []))
        if not set(names).isdisjoint(wanted):
            return _Header(number, names, dialect)
    return None


def _names(cells: list[str]) -> list[str]:
    names = [canonical(cell).strip() for cell in cells]
    while names and not names[-1]:
        names.pop()
    return [name or f"column_{number}" for number, name in enumerate(names, 1)]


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
