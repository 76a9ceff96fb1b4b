"""Ray Data's actors. Each has a driver of its own, over the same component actors."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any

import pyarrow as pa
from ray.data import ActorPoolStrategy, Dataset

from greenroom.actors.relay import send_warnings
from greenroom.batch.engines.answerer import FLUSH_SECONDS, ROWS_IN_FLIGHT, Answerer
from greenroom.batch.engines.false_alarm import spend_false_alarm
from greenroom.batch.outcome import Outcome
from greenroom.batch.task import Task
from greenroom.cluster.actors import Actors

ROWS_PER_BLOCK = 8  # a block comes back whole, so it waits for its longest answer
_MAX_RETRIES = 16  # of a block whose worker died. Ray's default is for ever


class Worker(ABC):
    """Many threads call one at once, a block each, so that the decoders never run dry."""

    def __init__(self, actors: Actors, task: Task, _lease: object) -> None:
        send_warnings()
        self.task = task
        driver = actors.driver(preprocessor=task.preprocessor, flush_seconds=FLUSH_SECONDS)
        self._answerer = Answerer(driver, task)

    @abstractmethod
    def __call__(self, block: pa.Table) -> pa.Table: ...

    def answer(self, rows: Iterable[Mapping[str, Any]]) -> list[Outcome]:
        return [future.result() for future in list(map(self._answerer.submit, rows))]


def through_workers(
    dataset: Dataset,
    worker: type[Worker],
    actors: Actors,
    task: Task,
    *,
    rows_per_block: int = ROWS_PER_BLOCK,
    on_nodes: dict[str, str] | None = None,
    lease: object = None,
) -> Dataset:
    """A worker for each decoder. A `lease` lives as long as any plan that has this stage."""
    Answerer(actors.driver(), task).close()  # a model's errors belong here, not in a worker's log
    spend_false_alarm()
    blocks = min(ROWS_IN_FLIGHT, 2 * ROWS_IN_FLIGHT // rows_per_block)
    pool = ActorPoolStrategy(
        size=actors.counts[actors.package.spec.decoder_name],
        max_concurrent_calls_per_actor=blocks,
        max_tasks_in_flight_per_actor=blocks,
        enable_true_multi_threading=True,
    )
    with warnings.catch_warnings():  # Ray has no other way yet to limit the retries
        warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")
        result: Dataset = dataset.repartition(target_num_rows_per_block=rows_per_block).map_batches(
            worker,
            batch_size=None,
            batch_format="pyarrow",
            compute=pool,
            fn_constructor_args=(actors, task, lease),
            num_cpus=0,  # as the component actors do
            label_selector=on_nodes,
            max_task_retries=_MAX_RETRIES,
        )
    result.context.execution_no_progress_timeout_s = -1  # a recording may take hours
    return result
