"""Taking a batch's pending rows through a model in this process, without Ray."""

from collections.abc import Generator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import closing
from itertools import islice

from greenroom.actors.replicas.local import local_driver
from greenroom.batch.engines.answerer import ROWS_IN_FLIGHT, Answerer
from greenroom.batch.outcome import Outcome
from greenroom.batch.resume.ledger import Ledger
from greenroom.batch.task import Task
from greenroom.pipeline.options import EngineOptions
from greenroom.pipeline.package.spec import PipelineSpec


def answer_in_process(
    ledger: Ledger, spec: PipelineSpec, options: EngineOptions, task: Task
) -> Generator[tuple[str, Outcome]]:
    rows = ledger.pending()
    keys: dict[Future[Outcome], str] = {}
    with closing(Answerer(local_driver(spec, options), task)) as answerer:
        while True:
            for key, cells in islice(rows, ROWS_IN_FLIGHT - len(keys)):
                keys[answerer.submit(cells)] = key
            if not keys:
                return
            for future in wait(keys, return_when=FIRST_COMPLETED).done:
                yield keys.pop(future), future.result()
