"""Taking a batch's pending rows through Ray Data."""

import logging
import os
import pickle
import zlib
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import ray
from ray.data import Dataset, Datasource, ReadTask
from ray.data.block import BlockMetadata
from ray.exceptions import RayError

from greenroom.actors.ray_private.core import is_in_a_job, stop_executing
from greenroom.batch.engines.workers import ROWS_PER_BLOCK, Worker, through_workers
from greenroom.batch.outcome import Outcome
from greenroom.batch.resume.ledger import Ledger
from greenroom.batch.rows import in_lists
from greenroom.batch.task import Task
from greenroom.cluster.actors import started_actors
from greenroom.cluster.connection import connected
from greenroom.pipeline.errors import UnavailableError, one_line
from greenroom.pipeline.files import writing_to
from greenroom.pipeline.options import EngineOptions
from greenroom.pipeline.package.spec import PipelineSpec

_SPOOL = pa.schema({"row": pa.large_binary()})
_ANSWERS = pa.schema({"key": pa.string(), "outcome": pa.large_binary()})
_BLOCK_BYTES = 4 << 20
_BUFFER_BYTES = 128 << 20  # of rows that wait in Ray's object store


def answer_on_ray(
    ledger: Ledger, spec: PipelineSpec, options: EngineOptions, task: Task, spool: Path
) -> Generator[tuple[str, Outcome]]:
    """Keys and outcomes as they come. `spool` is a scratch file."""
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    with ExitStack() as stack:
        stack.callback(spool.unlink, missing_ok=True)
        count = _write_spool(ledger.pending(), spool)
        stack.enter_context(connected(options.address or _own_cluster()))
        actors = stack.enter_context(started_actors(spec, options, fill_cluster=True))
        here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        # Pictures are slow, and those of a short job should not wait for each other.
        rows = min(ROWS_PER_BLOCK, 1 + count // 1024) if ledger.has_media else ROWS_PER_BLOCK
        answers = through_workers(
            _read_spool(spool, here),
            AnswerSpooled,
            actors,
            task,
            rows_per_block=rows,
            on_nodes=here if ledger.needs_this_machine else None,
        )
        blocks: Iterable[pa.Table] = answers.iter_batches(
            batch_size=None, batch_format="pyarrow", prefetch_batches=0
        )
        # Before the actors and Ray go, or its threads would complain of their loss.
        stack.callback(stop_executing, answers)
        try:
            for block in blocks:
                yield from ((r["key"], pickle.loads(r["outcome"])) for r in block.to_pylist())
        except RayError as error:
            raise UnavailableError(f"Ray could not finish the batch: {one_line(error)}") from error


class AnswerSpooled(Worker):
    def __call__(self, block: pa.Table) -> pa.Table:
        rows: dict[str, dict[str, Any]] = {}
        for packed in block["row"].to_pylist():
            with suppress(zlib.error):  # damaged on the disk: the row stays pending
                rows |= pickle.loads(zlib.decompress(packed))
        outcomes = list(map(pickle.dumps, self.answer(rows.values())))
        return pa.table([list(rows), outcomes], schema=_ANSWERS)


def _own_cluster() -> str | None:
    """In a Ray job, the cluster that runs it."""
    return os.environ.get("RAY_ADDRESS", "auto") if is_in_a_job() else None


def _write_spool(rows: Iterable[tuple[str, dict[str, Any]]], path: Path) -> int:
    count = 0
    with writing_to(path.parent):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with pa.ipc.new_stream(str(path), _SPOOL) as writer:
            for some in in_lists(rows, 8 * ROWS_PER_BLOCK):
                # At level 0, zlib only adds its checksum.
                packed = [zlib.compress(pickle.dumps({key: cells}), 0) for key, cells in some]
                writer.write_batch(pa.record_batch([packed], _SPOOL))
                count += len(some)
    return count


def _read_spool(path: Path, node: dict[str, str]) -> Dataset:
    dataset: Dataset = ray.data.read_datasource(
        _Spool(path), override_num_blocks=1, label_selector=node, num_cpus=0
    )
    context = dataset.context
    context.target_max_block_size = _BLOCK_BYTES
    context.enable_progress_bars = context.print_on_execution_start = False
    limits = context.execution_options.resource_limits
    context.execution_options.resource_limits = limits.copy(object_store_memory=_BUFFER_BYTES)
    return dataset


class _Spool(Datasource):
    """One task streams it, and Ray holds that task back while the workers are full."""

    def __init__(self, path: Path) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._path = path

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, *_: Any, **__: Any) -> list[ReadTask]:
        unknown = BlockMetadata(num_rows=None, size_bytes=None, exec_stats=None, input_files=None)
        return [ReadTask(partial(_tables, self._path), unknown)]


def _tables(path: Path) -> Iterator[pa.Table]:
    with pa.OSFile(str(path)) as file:
        yield from (pa.Table.from_batches([batch]) for batch in pa.ipc.open_stream(file))
