"""One run's rows and their outcomes, kept on disk so that their number costs no memory."""

import hashlib
import pickle
import sqlite3
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa

from greenroom.batch.outcome import Outcome
from greenroom.batch.read.inputs import Source
from greenroom.batch.rows import (
    VIDEO_COLUMNS,
    Row,
    adapter_cell,
    files_named,
    in_lists,
    without_videos,
)
from greenroom.batch.storage import Location, is_uri
from greenroom.batch.write.cells import common_type, sort_of
from greenroom.pipeline.errors import GreenroomError, InputError

MAX_COLUMNS = 4096
_LOOKUPS_AT_ONCE = 32
_TABLES = """
    PRAGMA journal_mode = OFF;
    CREATE TABLE rows (number INTEGER PRIMARY KEY, key TEXT UNIQUE, place TEXT, row BLOB);
    CREATE TABLE outcomes (number INTEGER PRIMARY KEY, has_failed INTEGER, outcome BLOB);
    CREATE TABLE custom_ids (id TEXT PRIMARY KEY, place TEXT);
"""


class Entry(NamedTuple):
    key: str
    columns: dict[str, Any]
    outcome: Outcome


class Ledger:
    """A row's key is a hash of its position, its cells, and the size and time of its files."""

    def __init__(self, source: Source, database: sqlite3.Connection, sees_video: bool) -> None:
        self.source = source
        self.rows = 0
        self.items = 0  # lines or files: unlike the rows, the same once a broken PDF is mended
        self.has_media = False
        self.has_videos = False  # in a column, or as files
        self.needs_this_machine = False  # a row names a file by a plain path
        self._sorts: dict[str, set[str]] = defaultdict(set)
        self._asked = dict if sees_video else without_videos
        self._database = database
        self._database.executescript(_TABLES)

    def read_source(self) -> Iterator[int]:
        """Yields how many more rows it has read."""
        base = self.source.base
        with ThreadPoolExecutor(_LOOKUPS_AT_ONCE) as pool:
            for rows in in_lists(self.source.rows(), _LOOKUPS_AT_ONCE):
                names = [files_named(self._asked(row.cells)) for row in rows]
                are_uris = {bool(base.root) or is_uri(name) for each in names for name in each}
                self.needs_this_machine |= False in are_uris
                stamps = (pool.map if True in are_uris else map)(partial(_stamps, base), names)
                for row, stamp in zip(rows, stamps, strict=True):
                    self._add(row, stamp)
                yield len(rows)

    @property
    def columns(self) -> dict[str, pa.DataType]:
        if schema := self.source.schema:
            return dict(zip(schema.names, schema.types, strict=True))
        return {name: common_type(sorts) for name, sorts in self._sorts.items()}

    def settle(self, key: str, outcome: Outcome) -> str | None:
        """Gives the row's place, or None if no row has that key."""
        found = self._run("SELECT number, place FROM rows WHERE key = ?", key).fetchone()
        if found:
            values = found[0], outcome.error is not None, pickle.dumps(outcome)
            self._run("INSERT OR REPLACE INTO outcomes VALUES (?, ?, ?)", *values)
        return found[1] if found else None

    def count(self) -> tuple[int, int]:
        """The rows that are done, and those that have failed."""
        settled, failed = self._run("SELECT COUNT(*), TOTAL(has_failed) FROM outcomes").fetchone()
        return settled - int(failed), int(failed)

    def pending(self) -> Iterator[tuple[str, dict[str, Any]]]:
        unsettled = "number NOT IN (SELECT number FROM outcomes)"
        for key, kept in self._run(f"SELECT key, row FROM rows WHERE {unsettled} ORDER BY number"):
            row = pickle.loads(kept)
            yield key, row.cells | adapter_cell(row.columns)

    def failures(self, limit: int) -> list[str]:
        query = "SELECT place, outcome FROM rows JOIN outcomes USING (number) WHERE has_failed"
        found = self._run(f"{query} ORDER BY number LIMIT ?", limit)
        return [_placed(place, pickle.loads(outcome).error) for place, outcome in found]

    def entries(self) -> Iterator[Entry]:
        """In the input's order."""
        query = "SELECT key, row, outcome FROM rows JOIN outcomes USING (number) ORDER BY number"
        for key, row, outcome in self._run(query):
            yield Entry(key, pickle.loads(row).columns, pickle.loads(outcome))

    def _add(self, row: Row, stamps: list[tuple[int, int] | None]) -> None:
        is_file = self.source.kind == "files"
        self.rows += 1
        self.items += not is_file or row.columns.get("page", 1) == 1
        self.has_media |= bool(stamps)
        self.has_videos |= not self._asked(row.cells).keys().isdisjoint(VIDEO_COLUMNS)
        self._note_columns(row)
        if self.source.kind == "openai" and not row.error:
            row = self._with_unique_id(row)

        identity = None if is_file else self.rows, row.columns, self._asked(row.cells), stamps
        key = hashlib.sha256(ascii(identity).encode()).hexdigest()[:32]
        values = self.rows, key, row.place, pickle.dumps(row)
        self._run("INSERT INTO rows VALUES (?, ?, ?, ?)", *values)
        if row.error:
            self.settle(key, Outcome(error=_placed(row.place, row.error)))

    def _note_columns(self, row: Row) -> None:
        for name, value in row.columns.items():
            self._sorts[name].add(sort_of(value))
        if len(self._sorts) > MAX_COLUMNS:
            where = f"{self.source.location}, {row.place}"
            raise InputError(f"{where}: there are more than the limit of {MAX_COLUMNS:,} columns")

    def _with_unique_id(self, row: Row) -> Row:
        name = ascii(row.columns["custom_id"])
        if first := self._run("SELECT place FROM custom_ids WHERE id = ?", name).fetchone():
            return replace(row, error=f"its custom_id is also that of {first[0]}")
        self._run("INSERT INTO custom_ids VALUES (?, ?)", name, row.place)
        return row

    def _run(self, query: str, *values: Any) -> sqlite3.Cursor:
        return self._database.execute(query, values)


@contextmanager
def open_ledger(source: Source, *, sees_video: bool = False) -> Iterator[Ledger]:
    """In a temporary file that even a kill cannot leave. Any query may find its disk full."""
    try:
        with closing(sqlite3.connect("")) as database:
            yield Ledger(source, database, sees_video)
    except sqlite3.OperationalError as error:
        where = "the temporary folder (TMPDIR chooses the place)"
        raise GreenroomError(f"cannot keep the rows in {where}: {error}") from error


def _placed(place: str, error: str) -> str:
    return error if error.startswith(place) else f"{place}: {error}"


def _stamps(base: Location, names: list[str]) -> list[tuple[int, int] | None]:
    def stamp(name: str) -> tuple[int, int] | None:
        try:
            info = base.find(name).info()
        except InputError:
            return None
        return (info.size, info.mtime_ns) if info.is_file else None

    return list(map(stamp, names))
