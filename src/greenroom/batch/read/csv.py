"""CSV as spreadsheets and people write it."""

import csv
from collections.abc import Collection, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from typing import Any

from greenroom.batch.read.header import (
    MAX_TITLE_LINES,
    ROWS_BELOW,
    Header,
    Record,
    choose_header,
    no_header,
)
from greenroom.batch.read.lines import MAX_LINE_CHARS, TextFile
from greenroom.batch.rows import Row, is_asked
from greenroom.pipeline.errors import InputError

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # with one column, a comma is only text


@dataclass(frozen=True)
class _Reading(Header):
    """A line, split at one of the delimiters."""

    line: int  # its last, where a cell is wrapped
    dialect: dict[str, Any]


def read_csv(file: TextFile, wanted: Collection[str]) -> Iterator[Row]:
    """The header names one of the `wanted` columns."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARS))
    table = str(file.location)
    if not (header := choose_header(table, _readings(file, wanted))):
        raise no_header(table, wanted)
    if fault := file.fault("".join(header.cells)):
        raise InputError(f"{table}, {header.place}: {fault}")
    yield from header.rows(table, _records(file, header))


def _readings(file: TextFile, wanted: Collection[str]) -> Iterator[_Reading]:
    """Of the lines that name a wanted column, each with the delimiter that gives the most cells."""
    with closing(file.lines()) as all_lines:
        lines = list(islice(all_lines, MAX_TITLE_LINES + ROWS_BELOW))
    for start in range(min(len(lines), MAX_TITLE_LINES)):
        readings = (_reading(lines, start, d, wanted) for d in _NO_DELIMITER + _DELIMITERS)
        if reading := max(filter(None, readings), key=lambda r: len(r.cells), default=None):
            yield reading


def _reading(
    lines: list[str], start: int, delimiter: str, wanted: Collection[str]
) -> _Reading | None:
    is_spaced = f"{delimiter} " in lines[start]
    dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": is_spaced}
    reader = csv.reader(lines[start:], **dialect)
    cells = next(reader, [])
    if not any(is_asked(cell, wanted) for cell in cells):
        return None
    line = start + reader.line_num
    # Above a header without spaces, a comma with one is part of a title: "Questions, May".
    titles = (each if is_spaced else each.replace(f"{delimiter} ", " ") for each in lines[:start])
    above, below = list(csv.reader(titles, **dialect)), list(islice(reader, ROWS_BELOW))
    return _Reading(
        f"line {line}", cells, above, below, line, dialect, is_like_a_sentence=is_spaced
    )


def _records(file: TextFile, header: _Reading) -> Iterator[Record]:
    reader = csv.reader(islice(file.lines(), header.line, None), strict=True, **header.dialect)
    while True:
        first = header.line + reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            if header.line + reader.line_num > first:  # it has swallowed the rows below
                raise InputError(
                    f"{file.location}, line {first}: a quote is never closed"
                ) from None
            yield Record(
                f"line {first}", [], 'its quotes do not match; within quotes, write " as ""'
            )
        else:
            error = file.fault("".join(cells)) or _excess(cells, header)
            yield Record(f"line {first}", cells[: len(header.names)], error)


def _excess(cells: list[str], header: _Reading) -> str | None:
    if not any(cell.strip() for cell in cells[len(header.names) :]):
        return None
    counts = f"it has {len(cells)} cells, and the header has {len(header.names)}"
    return f"{counts}; put quotes round a cell that holds {header.dialect['delimiter']!r}"
