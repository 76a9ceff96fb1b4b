"""Streams over four adapters, against the same model loaded without any.

The adapters are random, in float32 as PEFT saves them, and change every product of every layer.
"""

import tempfile
from functools import partial
from pathlib import Path

from benchmarks.measuring import in_turns, load, parser_for, random_request, smollm, together
from benchmarks.report.results import record
from benchmarks.report.standings import PRECISIONS
from greenroom.pipeline.convert.modules import linear_modules
from greenroom.pipeline.package.graph import Graph
from greenroom.pipeline.package.reader import read_package
from greenroom.pipeline.store.store import locate
from support.adapters import write_adapter

MODEL, ADAPTERS, RANK, STREAMS, ANSWER = smollm("135M"), 4, 16, 8, 64


def write_adapters(folder):
    sites = linear_modules(Graph(read_package(locate(MODEL)).decoder.path))
    modules = {f"model.{name}": (own[0].outputs, own[0].inputs) for name, own in sites.items()}
    settings = {"r": RANK, "lora_alpha": 1}
    return {
        f"a{n}": write_adapter(folder / f"a{n}", modules, settings, r".*\.layers\..*", seed=n)
        for n in range(ADAPTERS)
    }


def speed(pipe, names, answer=ANSWER):
    """With a stream for each name."""
    return together(pipe, [random_request(1, answer) | {"adapter": name} for name in names])[1]


def measure(adapters, precision, rounds):
    start = partial(load, MODEL, precision=precision, in_process=True)
    with start() as base, start(adapters=adapters) as adapted:
        ways = {
            "base": partial(speed, base, [None] * STREAMS),
            "adapted": partial(speed, adapted, [*adapters] * (STREAMS // ADAPTERS)),
        }
        for way in ways.values():
            way(answer=2)
        record("adapters", {"precision": precision}, rounds, **in_turns(ways, rounds))


if __name__ == "__main__":
    given = parser_for(__doc__, rounds=7).parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        written = write_adapters(Path(scratch))
        for precision in PRECISIONS:
            measure(written, precision, given.rounds)
