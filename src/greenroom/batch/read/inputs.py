"""Telling what kind of input a path is, and reading its rows."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Literal

import pyarrow as pa
import pyarrow.parquet as pq

from greenroom.batch.read import jsonl as read_jsonl
from greenroom.batch.read.csv import read_csv
from greenroom.batch.read.folder import KINDS, read_file, read_folder
from greenroom.batch.read.lines import TextFile
from greenroom.batch.rows import MEDIA_COLUMNS, TEXT_COLUMNS, Row, canonical
from greenroom.batch.storage import Location
from greenroom.pipeline.errors import InputError

Format = Literal["jsonl", "csv", "parquet"]
FORMATS: dict[str, Format] = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".csv": "csv",
    ".tsv": "csv",
    ".txt": "csv",
    ".parquet": "parquet",
    ".pq": "parquet",
}
_WORKBOOKS = (".xlsx", ".xlsm")


@dataclass(frozen=True)
class Source:
    location: Location
    kind: Format | Literal["xlsx", "openai", "files"]
    base: Location  # what its paths are relative to
    rows: Callable[[], Iterator[Row]]
    schema: pa.Schema | None = None  # where the file has types


def open_source(
    location: Location, output: Location, *, needs_prompts: bool, plays_sound: bool = True
) -> Source:
    """A table `needs_prompts` unless all its rows share one, or its model transcribes."""
    if location.is_folder():
        return Source(
            location, "files", location, partial(read_folder, location, output, plays_sound)
        )
    base = location.parent
    if location.suffix in KINDS:
        return Source(location, "files", base, partial(read_file, base, location.name, plays_sound))

    wanted = wanted_columns(needs_prompts)
    if location.suffix in _WORKBOOKS:
        from greenroom.batch.read.xlsx import read_xlsx  # slow to import

        return Source(location, "xlsx", base, partial(read_xlsx, location, wanted))

    match FORMATS.get(location.suffix):
        case "jsonl":
            if read_jsonl.holds_requests(file := TextFile.of(location)):
                return Source(location, "openai", base, partial(read_jsonl.read_requests, file))
            return Source(location, "jsonl", base, partial(read_jsonl.read_table, file))
        case "csv":
            return Source(location, "csv", base, partial(read_csv, TextFile.of(location), wanted))
        case "parquet":
            schema = _parquet_schema(location)
            return Source(location, "parquet", base, partial(_read_parquet, location), schema)
    kinds = "a folder, nor a .jsonl, .csv, .tsv, .xlsx or .parquet file"
    raise InputError(f"{location} is not {kinds}, nor a picture, video, recording or PDF")


def wanted_columns(needs_prompts: bool) -> Collection[str]:
    """A table must have at least one of these."""
    return TEXT_COLUMNS if needs_prompts else (*TEXT_COLUMNS, *MEDIA_COLUMNS)


def _parquet_schema(location: Location) -> pa.Schema:
    with location.reading() as file:
        schema = pq.read_schema(file)
    names = list(map(canonical, schema.names))
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise InputError(f"{location}: the column {twice!r} comes twice")
    return pa.schema(field.with_name(name) for field, name in zip(schema, names, strict=True))


def _read_parquet(location: Location) -> Iterator[Row]:
    with location.reading() as file:
        # Small batches and no read-ahead, since the cells may be pictures.
        table = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        rows = (row for batch in table.iter_batches(64) for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            yield Row.of(f"row {number}", {canonical(name): cell for name, cell in row.items()})
