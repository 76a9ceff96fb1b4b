"""What HTTP and `greenroom batch` cost: their tokens a second, against the engine's in process."""

import asyncio
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks.batch_run import Batch
from benchmarks.http_load import session, stream
from benchmarks.measuring import (
    TO_THE_END,
    in_turns,
    load,
    parser_for,
    random_ids,
    random_request,
    smollm,
    together,
)
from benchmarks.report.results import record
from support.batches import prompts
from support.services import served

MODEL, PROMPT, ANSWER, ROWS = smollm("135M"), 32, 200, 64


def in_process(pipe, streams, answer=ANSWER):
    return together(pipe, [random_request(PROMPT, answer) for _ in range(streams)])[1]


def over_http(service, streams, answer=ANSWER):
    async def ask():
        async with session(service) as client:
            answers = (stream(client, random_ids(PROMPT), answer) for _ in range(streams))
            return await asyncio.gather(*answers)

    start = time.perf_counter()
    assert set(asyncio.run(ask())) == {200}
    return streams * answer / (time.perf_counter() - start)


def serving(pipe, rounds):
    with served(MODEL, "--device", "cpu", "--speculate", "off") as service:
        ways = {"engine": partial(in_process, pipe), "whole": partial(over_http, service)}
        for streams, work in {1: "One stream over HTTP", 8: "Eight streams over HTTP"}.items():
            for way in ways.values():
                way(streams, answer=2)
            speeds = in_turns({name: partial(way, streams) for name, way in ways.items()}, rounds)
            record("serving", {"work": work}, rounds, **speeds)


def batch(pipe):
    """Once, for it is long, and so steady."""
    requests = [
        {"prompt": row["prompt"], "max_tokens": ANSWER} | TO_THE_END for row in prompts(ROWS)
    ]
    _, engine = together(pipe, requests)
    with tempfile.TemporaryDirectory() as folder:
        whole = Batch(MODEL, ROWS, ANSWER, Path(folder)).speed()
    record("serving", {"work": f"A batch of {ROWS} rows"}, 1, engine=engine, whole=whole)


if __name__ == "__main__":
    given = parser_for(__doc__, rounds=3).parse_args()
    with load(MODEL, in_process=True, cache=True) as pipe:  # as the commands have it
        serving(pipe, given.rounds)
        batch(pipe)
