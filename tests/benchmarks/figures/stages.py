"""Two stages against one, through the actors: memory, speed under load, and the cost of a cut."""

import tempfile
from functools import partial
from pathlib import Path

import psutil

from benchmarks.measuring import in_turns, load, parser_for, random_request, smollm, together
from benchmarks.report.results import record
from greenroom.bench.memory import status_bytes
from greenroom.cluster.connection import connected
from greenroom.pipeline.options import usable_cores
from support.checkpoints import write_llama
from support.clusters import actor_pids

MODEL, ANSWER = smollm("1.7B"), 24


def eight_streams(pipe, answer=ANSWER):
    return together(pipe, [random_request(4, answer) for _ in range(8)])[1]


def peak_bytes(pid):
    return status_bytes(psutil.Process(pid), "VmHWM")


def under_load(rounds):
    with load(MODEL) as whole:
        [alone] = actor_pids("Decoder")
        with load(MODEL, stages=2, threads=max(1, usable_cores() // 2)) as cut:
            ways = {"whole": partial(eight_streams, whole), "cut": partial(eight_streams, cut)}
            for way in ways.values():
                way(answer=2)
            speeds = in_turns(ways, rounds)
            stages = {*actor_pids("Decoder"), *actor_pids("Stage")} - {alone}
            peaks = {"whole": peak_bytes(alone), "cut": max(map(peak_bytes, stages))}
    return {"speeds": speeds, "peaks": peaks}


def step_seconds(pipe):
    return 1 / pipe.generate(input_ids=[1, 2], max_tokens=200, ignore_eos=True).decode_tok_s


def crossing(folder):
    """What a cut adds to a step of a model that takes next to no time itself."""
    tiny = write_llama(folder / "tiny", num_hidden_layers=2, hidden_size=2048, head_dim=16)
    with load(tiny, threads=1) as whole, load(tiny, threads=1, stages=2) as cut:
        seconds = in_turns({pipe: partial(step_seconds, pipe) for pipe in (whole, cut)}, rounds=7)
    return seconds[cut] - seconds[whole]


if __name__ == "__main__":
    rounds = parser_for(__doc__, rounds=3).parse_args().rounds
    with connected(), tempfile.TemporaryDirectory() as scratch:
        figures = under_load(rounds) | {"crossing": crossing(Path(scratch))}
    record("stages", {"model": "SmolLM2-1.7B"}, rounds, **figures)
