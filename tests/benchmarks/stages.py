"""Two stages against one, through Ray actors: memory, speed under load, and the cost of a cut."""

import argparse
import asyncio
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import psutil
from speed import in_turns, prompt, table

import greenroom
from greenroom.bench.memory import status_bytes

sys.path.insert(0, str(Path(__file__).parents[1]))
from support.checkpoints import write_llama
from support.clusters import actor_pids

PLAIN = {"device": "cpu", "speculate": "off", "cache": False}


def eight_streams(pipe, tokens):
    async def together():
        await asyncio.gather(*(pipe.agenerate(**prompt(4, tokens)) for _ in range(8)))

    start = time.perf_counter()
    asyncio.run(together())
    return 8 * tokens / (time.perf_counter() - start)


def under_load(model, precision, tokens, rounds):
    with ExitStack() as stack:
        options = PLAIN | {"precision": precision}
        whole = stack.enter_context(greenroom.load(model, threads=2, **options))
        [alone] = actor_pids("Decoder")
        cut = stack.enter_context(greenroom.load(model, threads=1, stages=2, **options))
        speeds = in_turns(
            {pipe: partial(eight_streams, pipe, tokens) for pipe in (whole, cut)}, rounds
        )
        stages = {*actor_pids("Decoder"), *actor_pids("Stage")} - {alone}
        peaks = [peak_bytes(pid) / peak_bytes(alone) for pid in stages]
        total = f"{peak_bytes(alone) / 1e9:.2f} GB"
    ratio = speeds[cut] / speeds[whole]
    return {
        "Eight streams, tokens/s": f"{speeds[cut]:.1f} / {speeds[whole]:.1f} = {ratio:.2f}",
        "Each stage's peak memory": f"{' and '.join(f'{p:.0%}' for p in peaks)} of {total}",
    }


def step_milliseconds(pipe):
    return 1000 / pipe.generate(input_ids=[1, 2], max_tokens=200, ignore_eos=True).decode_tok_s


def peak_bytes(pid):
    return status_bytes(psutil.Process(pid), "VmHWM")


def crossing():
    """What each cut adds to a step of a model that takes next to no time itself."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        tiny = write_llama(Path(folder, "tiny"), num_hidden_layers=3, hidden_size=2048, head_dim=16)
        load = partial(greenroom.load, tiny, threads=1, **PLAIN)
        pipes = {n: stack.enter_context(load(stages=n)) for n in (1, 2, 3)}
        steps = in_turns({n: partial(step_milliseconds, pipe) for n, pipe in pipes.items()}, 5)
    return {
        f"Each cut of {n} stages, ms": f"({steps[n]:.2f} - {steps[1]:.2f}) / {n - 1} = "
        f"{(steps[n] - steps[1]) / (n - 1):.2f}"
        for n in (2, 3)
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("works", nargs="+", choices=["load", "crossing"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    if "load" in given.works:
        table("Two stages", under_load(given.model, given.precision, given.tokens, given.rounds))
    if "crossing" in given.works:
        table("A cut", crossing())
