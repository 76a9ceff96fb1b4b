"""Excel's workbooks. A cell becomes text, so that a sheet gives the rows of the same CSV."""

import logging
import re
import warnings
import zipfile
from collections.abc import Collection, Iterator
from datetime import datetime, time
from itertools import islice
from typing import IO, Any

import openpyxl
from openpyxl.utils.escape import unescape

from greenroom.batch.read.header import (
    MAX_TITLE_LINES,
    ROWS_BELOW,
    Header,
    Record,
    choose_header,
    no_header,
)
from greenroom.batch.rows import Row, is_asked
from greenroom.batch.storage import Location
from greenroom.pipeline.errors import InputError, one_line

logger = logging.getLogger(__name__)
warnings.filterwarnings("ignore", module="openpyxl")  # of styles and the like, which nobody reads

MAX_UNPACKED_BYTES = 512 << 20
MAX_GROWTH = 250  # of a workbook that unpacks to more than _SMALL_BYTES
MAX_SHEET_ROWS = 1 << 20  # Excel's own limit
_SMALL_BYTES = 16 << 20


def read_xlsx(location: Location, wanted: Collection[str]) -> Iterator[Row]:
    """Every visible sheet that has one of the `wanted` columns. A warning names the others."""
    with location.reading() as file:
        try:
            _check_archive(location, file)
            yield from _read_tables(location, _sheets(location, file), wanted)
        except InputError:
            raise
        except Exception as error:  # openpyxl lets through whatever a damaged part raises
            kind = "an .xlsx workbook, or is damaged or has a password"
            raise InputError(f"{location} is not {kind}: {one_line(error)}") from error


def _check_archive(location: Location, file: IO[bytes]) -> None:
    """zipfile unpacks no more than a part declares."""
    parts = zipfile.ZipFile(file).infolist()
    size, packed = sum(part.file_size for part in parts), file.seek(0, 2)
    if size > (limit := min(MAX_UNPACKED_BYTES, max(_SMALL_BYTES, MAX_GROWTH * packed))):
        sizes = f"{size >> 20:,} MiB, and the limit for its size is {limit >> 20} MiB"
        raise InputError(f"{location} unpacks to {sizes}; save it as CSV")
    if any(part.filename.startswith("xl/media/") for part in parts):
        logger.warning("%s: pictures in a workbook are left out; give paths in a column", location)


class _Sheet:
    """openpyxl gives results or formulas. Only both tell an empty cell from an unsaved result."""

    def __init__(self, location: Location, results: Any, formulas: Any) -> None:
        self.title: str = results.title
        self.name = f"{location}, sheet {self.title}"
        self.is_hidden: bool = results.sheet_state != "visible"
        self._views = results, formulas
        for view in self._views:
            view.reset_dimensions()  # some programs declare too few rows

    def find_header(self, wanted: Collection[str]) -> Header | None:
        lines = [cells for cells, _ in islice(self._lines(), MAX_TITLE_LINES + ROWS_BELOW)]
        candidates = (
            Header(f"row {at + 1}", cells, lines[:at], lines[at + 1 :][:ROWS_BELOW])
            for at, cells in enumerate(lines[:MAX_TITLE_LINES])
            if any(is_asked(cell, wanted) for cell in cells)
        )
        return choose_header(self.name, candidates)

    def is_empty(self) -> bool:
        return not any(any(cells) for cells, _ in self._lines())

    def records(self, header: Header) -> Iterator[Record]:
        asked = [(i, name) for i, name in enumerate(header.names) if is_asked(name)]
        for number, (cells, faults) in islice(
            enumerate(self._lines(), 1), len(header.above) + 1, None
        ):
            errors = (f"its {name} {faults[i]}" for i, name in asked if i in faults)
            yield Record(f"row {number}", cells, next(errors, None))

    def _lines(self) -> Iterator[tuple[list[str], dict[int, str]]]:
        """Each row's cells, and what is wrong with some of them."""
        results, formulas = self._views
        for number, row in enumerate(zip(results.rows, formulas.rows, strict=True), 1):
            if number > MAX_SHEET_ROWS:
                raise InputError(f"{self.name} has more than the limit of {MAX_SHEET_ROWS:,} rows")
            cells, faults = list(map(_as_text, row[0])), {}
            for i, (result, formula) in enumerate(zip(*row, strict=True)):
                if result.data_type == "e":
                    faults[i] = f"is the spreadsheet's error {result.value}"
                elif formula.data_type == "f" and (result.value, result.data_type) == (None, "n"):
                    cells[i] = str(getattr(formula.value, "text", formula.value))
                    faults[i] = "is a formula with no saved result; open the workbook and save it"
            while cells and not cells[-1]:
                cells.pop()
            yield cells, faults


def _sheets(location: Location, file: IO[bytes]) -> list[_Sheet]:
    books = (
        openpyxl.load_workbook(file, read_only=True, data_only=data_only, keep_links=False)
        for data_only in (True, False)
    )
    views = zip(*(book.worksheets for book in books), strict=True)
    return [_Sheet(location, results, formulas) for results, formulas in views]


def _read_tables(
    location: Location, sheets: list[_Sheet], wanted: Collection[str]
) -> Iterator[Row]:
    shown = (sheet for sheet in sheets if not sheet.is_hidden)
    tables = {sheet: header for sheet in shown if (header := sheet.find_header(wanted))}
    if not tables:
        raise no_header(str(location), wanted)
    for sheet in sheets:
        if sheet not in tables and not sheet.is_empty():
            cause = "is hidden" if sheet.is_hidden else f"has no column named {' or '.join(wanted)}"
            logger.warning("%s is left out: it %s", sheet.name, cause)
    for sheet, header in tables.items():
        margin = [name for name, cell in zip(header.names, header.cells, strict=True) if not cell]
        for row in header.rows(sheet.name, sheet.records(header)):
            columns = {n: cell for n, cell in row.columns.items() if cell or n not in margin}
            if len(tables) == 1:
                yield Row.of(row.place, columns, row.error)
            else:
                place = f"sheet {sheet.title}, {row.place}"
                yield Row.of(place, {"sheet": sheet.title} | columns, row.error)


def _as_text(cell: Any) -> str:
    match value := cell.value:
        case None:
            return ""
        case str():
            return unescape(value)  # _x000D_ stands for a carriage return
        case bool():
            return str(value).upper()
        case int() if re.fullmatch("0+", cell.number_format):  # as postcodes keep their zeros
            return str(value).zfill(len(cell.number_format))
        case float():
            return f"{value:.15g}"  # the digits that Excel shows
        case datetime() if value.time() == time.min:
            return value.date().isoformat()
    return str(value)
