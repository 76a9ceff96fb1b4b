"""Writing rows with their outcomes: a table, or OpenAI's batch output."""

import codecs
import csv
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from greenroom.batch.read.inputs import FORMATS, Format, Source
from greenroom.batch.resume.ledger import Entry
from greenroom.batch.rows import in_lists
from greenroom.batch.storage import Location
from greenroom.batch.write.cells import as_arrow, as_csv, as_json, as_text
from greenroom.batch.write.columns import AnswerColumns
from greenroom.pipeline.errors import InputError

_ROW_GROUP_BYTES = 16 << 20
_ROWS_AT_ONCE = 64


def format_of(output: Location, source: Source) -> Format:
    if source.kind == "openai" and output.suffix not in (".jsonl", ".ndjson"):
        raise InputError(f"OpenAI's batch output is JSONL, so {output.name} must end in .jsonl")
    if output.suffix not in (".jsonl", ".ndjson", ".csv", ".parquet"):
        raise InputError(f"{output.name} must end in .jsonl, .csv or .parquet")
    return FORMATS[output.suffix]


def write_responses(file: IO[bytes], entries: Iterable[Entry]) -> None:
    for key, columns, outcome in entries:
        response = {"status_code": outcome.status, "request_id": f"req_{key}", "body": outcome.body}
        error = {"code": _error_code(outcome.status), "message": outcome.error}
        line = {
            "id": f"batch_req_{key}",
            "custom_id": columns["custom_id"],
            "response": response if outcome.status else None,
            "error": error if outcome.error else None,
        }
        file.write(f"{as_json(line)}\n".encode())


def _error_code(status: int | None) -> str:
    if status == 200:
        return "invalid_json"
    return "server_error" if status and status >= 429 else "invalid_request"


def _array(cells: list[Any], kind: pa.DataType) -> pa.Array:
    if isinstance(kind, pa.BaseExtensionType) and pa.types.is_nested(kind.storage_type):
        return pa.ExtensionArray.from_storage(kind, pa.array(cells, kind.storage_type))  # a tensor
    return pa.array(cells, kind)


@dataclass(frozen=True)
class TableWriter:
    source: Source
    kept: dict[str, pa.DataType]
    answers: AnswerColumns

    def write(self, file: IO[bytes], form: Format, entries: Iterable[Entry]) -> None:
        rows = (
            [*map(columns.get, self.kept), *self.answers.cells(outcome)]
            for _, columns, outcome in entries
        )
        kept = [(as_text(name), kind) for name, kind in self.kept.items()]
        schema = pa.schema([*kept, *self.answers.schema(self.kept)])
        {"jsonl": self._jsonl, "csv": self._csv, "parquet": self._parquet}[form](file, schema, rows)

    def _jsonl(self, file: IO[bytes], schema: pa.Schema, rows: Iterator[list[Any]]) -> None:
        names = schema.names
        for row in rows:
            file.write(f"{as_json(dict(zip(names, row, strict=True)))}\n".encode())

    def _csv(self, file: IO[bytes], schema: pa.Schema, rows: Iterator[list[Any]]) -> None:
        own = len(self.kept) if self.source.kind == "csv" else 0  # they were CSV cells before
        writer = csv.writer(codecs.getwriter("utf-8")(file), quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(as_csv(name, is_trusted=i < own) for i, name in enumerate(schema.names))
        for row in rows:
            writer.writerow(as_csv(cell, is_trusted=i < own) for i, cell in enumerate(row))

    def _parquet(self, file: IO[bytes], schema: pa.Schema, rows: Iterator[list[Any]]) -> None:
        typed = len(self.kept) if self.source.schema else 0  # they came from Arrow

        def batch(some: list[list[Any]]) -> pa.RecordBatch:
            columns = [
                [row[i] if i < typed else as_arrow(row[i], field.type) for row in some]
                for i, field in enumerate(schema)
            ]
            return pa.record_batch(list(map(_array, columns, schema.types)), schema)

        with pq.ParquetWriter(file, schema) as writer:
            group, size = [], 0
            for some in in_lists(rows, _ROWS_AT_ONCE):
                group.append(batch(some))
                size += group[-1].nbytes
                if size >= _ROW_GROUP_BYTES:
                    writer.write_table(pa.Table.from_batches(group))
                    group, size = [], 0
            if group:
                writer.write_table(pa.Table.from_batches(group))
