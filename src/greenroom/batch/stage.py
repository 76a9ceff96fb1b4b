"""`greenroom.process`: a model as a stage of a Ray Data pipeline."""

import os
import threading
import weakref
from contextlib import ExitStack
from typing import Any, Self

import pyarrow as pa
from ray.data import Dataset
from ray.data.block import BlockAccessor

from greenroom.batch.engines.workers import Worker, through_workers
from greenroom.batch.rows import ADAPTER, adapter_cell, is_asked, question_cells
from greenroom.batch.storage import Location
from greenroom.batch.task import Task
from greenroom.cluster.actors import Actors, started_actors
from greenroom.cluster.connection import connected
from greenroom.opening import open_package
from greenroom.pipe import Pipeline
from greenroom.pipeline.errors import InputError
from greenroom.pipeline.options import EngineOptions
from greenroom.pipeline.prompt.media.preprocessor import Preprocessor

_NEEDS_ACTORS = "Ray Data's workers cannot reach a model that runs in_process"


def process(
    dataset: Dataset,
    model: str | os.PathLike[str] | Pipeline,
    *,
    prompt: str | None = None,
    language: str | None = None,
    preprocessor: Preprocessor | None = None,
    **options: Any,
) -> Dataset:
    """The rows with their `text`, the fields of a `json_schema`, `finish_reason` and `error`.

    A row has `prompt` or `messages`, or else takes the `prompt` given here; and any number of
    pictures in `image`, of videos in `video` and of recordings in `audio`. `options` are those of
    `generate`, `transcribe` and `load`. A model given by name or folder starts now, and stops once
    no Dataset needs it.
    """
    if not isinstance(dataset, Dataset):
        raise InputError(f"dataset is a {type(dataset).__name__}, not a Ray Data Dataset")
    given = {name: value for name, value in options.items() if value is not None}
    engine = {n: given.pop(n) for n in given.keys() & {"config", *EngineOptions.model_fields}}
    task = Task(
        base=Location.of("."),
        prompt=prompt,
        language=language,
        options=given,
        is_typed=True,
        preprocessor=preprocessor or (model._preprocessor if isinstance(model, Pipeline) else None),
    )
    with ExitStack() as stack:
        if isinstance(model, Pipeline):
            actors = _borrow(model, engine)
            task = task.checked(actors.package.spec)
        else:
            actors, task = _start(model, engine, task, stack)
        leased = ExitStack()
        answers = through_workers(dataset, Answer, actors, task, lease=_Lease(leased))
        leased.push(stack.pop_all())  # only now, since a traceback would keep the lease
        return answers


class Answer(Worker):
    def __call__(self, block: pa.Table) -> pa.Table:
        names = [name for name in block.column_names if is_asked(name) or is_asked(name, [ADAPTER])]
        rows: Any = BlockAccessor.for_block(block.select(names)).iter_rows(public_row_format=True)
        cells = (
            question_cells(row) | adapter_cell(row)
            for row in (rows if names else [{}] * len(block))
        )
        return self.task.columns.appended(block, self.answer(cells))


def _borrow(pipe: Pipeline, engine: dict[str, Any]) -> Actors:
    if engine:
        raise InputError(f"{min(engine)} is an option of `load`, and this model is loaded already")
    if pipe._actors is None:
        raise InputError(_NEEDS_ACTORS)
    return pipe._actors


def _start(
    model: str | os.PathLike[str], engine: dict[str, Any], task: Task, stack: ExitStack
) -> tuple[Actors, Task]:
    options = EngineOptions.resolve(engine.pop("config", None), **engine)
    if options.in_process:
        raise InputError(_NEEDS_ACTORS)
    spec = open_package(model, options)
    task = task.checked(spec)
    stack.enter_context(connected(options.address))
    return stack.enter_context(started_actors(spec, options, fill_cluster=True)), task


class _Lease:
    """Stops the actors when it is collected. Ray's copies of a plan share it; workers get None."""

    def __init__(self, resources: ExitStack) -> None:
        # On a thread, since the collector may run while this one holds a lock of Ray's.
        stop = threading.Thread(target=resources.close, daemon=True)
        weakref.finalize(self, stop.start).atexit = False

    def __deepcopy__(self, _: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()
