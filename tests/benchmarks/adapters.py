"""Streams over several adapters, against the same model loaded without any. For docs/adapters.md.

The adapters are random, in float32 as PEFT saves them, and change every product of every layer.
"""

import argparse
import asyncio
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from speed import in_turns, table

import greenroom
from greenroom.pipeline.convert.modules import linear_modules
from greenroom.pipeline.package.graph import Graph
from greenroom.pipeline.package.reader import read_package
from greenroom.pipeline.store.store import locate

sys.path.insert(0, str(Path(__file__).parents[1]))

from support.adapters import write_adapter
from support.pipelines import token_ids

WANTED_SHARE = 0.85


def write_adapters(model, folder, count, rank):
    sites = linear_modules(Graph(read_package(locate(model)).decoder.path))
    modules = {f"model.{name}": (own[0].outputs, own[0].inputs) for name, own in sites.items()}
    settings = {"r": rank, "lora_alpha": 1}
    return {
        f"a{n}": write_adapter(folder / f"a{n}", modules, settings, r".*\.layers\..*", seed=n)
        for n in range(count)
    }


def speed(pipe, adapters, prompt_tokens, answer_tokens):
    """Tokens a second, of prompts and answers alike, with a stream for each of `adapters`."""
    asked = {"max_tokens": answer_tokens, "temperature": 0, "ignore_eos": True}

    async def ask():
        prompts = (token_ids(number, prompt_tokens) for number in range(len(adapters)))
        pairs = zip(prompts, adapters, strict=True)
        await asyncio.gather(*(pipe.agenerate(input_ids=p, adapter=a, **asked) for p, a in pairs))

    began = time.perf_counter()
    asyncio.run(ask())
    return len(adapters) * (prompt_tokens + answer_tokens) / (time.perf_counter() - began)


def main(arguments, folder):
    adapters = write_adapters(arguments.model, folder, arguments.adapters, arguments.rank)
    by_turns = [f"a{number % len(adapters)}" for number in range(arguments.streams)]
    loads = {
        f"{len(by_turns)} streams over {len(adapters)} adapters": (by_turns, 1, arguments.tokens),
        f"{len(by_turns)} streams without one": ([None] * len(by_turns), 1, arguments.tokens),
        "One stream with one": (by_turns[:1], 1, arguments.tokens),
        "Prefill with one": (by_turns[:1], 4 * arguments.tokens, 1),
    }
    engine = {"in_process": True, "cache": False, "speculate": "off"}
    load = partial(greenroom.load, arguments.model, precision=arguments.precision, **engine)
    rows, shares = {}, []
    with load() as base, load(adapters=adapters) as adapted:
        for name, (own, *sizes) in loads.items():
            measures = {
                "base": partial(speed, base, [None] * len(own), *sizes),
                "adapted": partial(speed, adapted, own, *sizes),
            }
            plain, found = in_turns(measures, arguments.rounds).values()
            shares.append(found / plain)
            rows[name] = f"{found:.0f} / {plain:.0f} = {found / plain:.2f}"
    table(f"{arguments.model} at `{arguments.precision}`, rank {arguments.rank}, tokens/s", rows)
    return shares[0] >= WANTED_SHARE


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--adapters", type=int, default=4)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--streams", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=128, help="in an answer")
    parser.add_argument("--rounds", type=int, default=5)
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(0 if main(parser.parse_args(), Path(scratch)) else 1)
