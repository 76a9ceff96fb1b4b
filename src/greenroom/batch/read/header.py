"""The header of a CSV file or a sheet: telling it from titles and data, and naming cells by it."""

import logging
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import takewhile, zip_longest
from typing import NamedTuple, TypeVar

from greenroom.batch.rows import Row, canonical, is_asked
from greenroom.pipeline.errors import InputError

logger = logging.getLogger(__name__)

MAX_TITLE_LINES = 100
ROWS_BELOW = 20
_TITLES_ON_ONE_COLUMN = 2  # more lines than this, with no gap below them, are that column's data
_NO_TITLE = ("", "```", "```csv", "```tsv", "sep=")  # a pasted block's fences; a hint for Excel


class Record(NamedTuple):
    place: str
    cells: list[str]
    error: str | None


@dataclass(frozen=True)
class Header:
    """A line that may be the header, with those around it."""

    place: str
    cells: list[str]
    above: list[list[str]]
    below: list[list[str]]  # the next few
    is_like_a_sentence: bool = field(default=False, kw_only=True)  # "Rank calls, messages, emails"

    @cached_property
    def names(self) -> list[str]:
        named = enumerate(map(canonical, map(_with_newlines, self.cells)), 1)
        return [name.strip() or f"column_{number}" for number, name in named]

    @cached_property
    def width(self) -> int:
        """Without the empty cells that a spreadsheet leaves at the end of a line."""
        return max((n for n, cell in enumerate(self.cells, 1) if cell.strip()), default=0)

    @property
    def is_data(self) -> bool:
        """Whether it is a row, in which a column's name only happens to stand."""
        if self.is_like_a_sentence and not is_asked(self.names[0]):
            if not self.fits_its_rows:
                return True
        own, above = _filled(self.cells), list(map(_filled, self.above))
        first, second = (cells[0] if cells else "" for cells in (self.cells, *self.below, [])[:2])
        if first.isdecimal() and (any(above) or (first, second) == ("1", "2")):  # numbered rows
            return True
        touching = list(takewhile(bool, reversed(above)))
        if own == 1 and len(touching) > _TITLES_ON_ONE_COLUMN:
            return True
        # A title is narrower than its table, or is set apart; so are notes like "Author,Ann".
        is_under_a_table = sum(width >= max(own, 3) for width in above) > 1
        return is_under_a_table or max(touching, default=0) >= max(own, 2)

    @property
    def fits_its_rows(self) -> bool:
        """Whether most of the rows below it are as wide as it is."""
        rows = list(filter(_filled, self.below))
        return 2 * sum(len(cells) >= self.width for cells in rows) > len(rows)

    def rows(self, table: str, records: Iterable[Record]) -> Iterator[Row]:
        """`table` names the file or the sheet in a warning."""
        repeats = []
        for place, cells, error in records:
            if not error and cells == self.cells:  # as in files that were joined
                repeats.append(place)
            elif error or "".join(cells).strip() not in ("", "```"):
                yield Row.of(place, self._columns(cells), error)
        if repeats:
            message = "%s: repeats of the header are left out: %d, such as %s"
            logger.warning(message, table, len(repeats), repeats[0])

    def _columns(self, cells: list[str]) -> dict[str, str]:
        named = zip_longest(self.names, map(_with_newlines, cells), fillvalue="")
        return {
            name or f"column_{number}": cell
            for number, (name, cell) in enumerate(named, 1)
            if cell or number <= self.width
        }


H = TypeVar("H", bound=Header)


def choose_header(table: str, candidates: Iterable[H]) -> H | None:
    """The first that is no row of data. Whatever stands above it is named in a warning."""
    headers = (header for header in candidates if not header.is_data)
    if not (header := next(headers, None)):
        return None
    if header.width == 1:  # it may be a title, such as "Images"
        wider = (each for each in headers if each.width > 1 and not each.is_like_a_sentence)
        header = next((each for each in wider if each.fits_its_rows), header)

    [(name, count)] = Counter(header.names).most_common(1)
    if count > 1:
        raise InputError(f"{table}, {header.place}: the column {name!r} comes {count} times")
    if titles := [" ".join(cells).strip() for cells in header.above if _filled(cells)]:
        message = "%s: the header is %s, so what is above it is left out: %.200r"
        logger.warning(message, table, header.place, " / ".join(titles))
    return header


def no_header(table: str, wanted: Collection[str]) -> InputError:
    where = "the header comes first, or below a title and an empty line"
    return InputError(f"{table} has no column named {' or '.join(wanted)}; {where}")


def _filled(cells: list[str]) -> int:
    return sum(cell.strip() not in _NO_TITLE for cell in cells)


def _with_newlines(cell: str) -> str:
    return cell.replace("\r\n", "\n").replace("\r", "\n")
