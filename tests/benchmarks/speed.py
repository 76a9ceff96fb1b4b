"""Speed on this machine, through the actors: the tables of docs/speed.md.

Machines are noisy, so whatever is compared runs in turns, and each figure is a median.
"""

import argparse
import asyncio
import statistics
import subprocess
import sys
import time
import timeit
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
from PIL import Image

import greenroom
from greenroom.bench.memory import actors, status_bytes
from greenroom.cluster.connection import connected
from greenroom.kernels.capture import CapturedStep
from greenroom.kernels.cpu.library import best_library
from greenroom.kernels.cpu.target import CpuTarget
from greenroom.kernels.draw import PICK_WIDTH
from greenroom.kernels.plan import Plan, Rows, Sample, Score
from greenroom.kernels.step import Extent, Segment
from greenroom.kernels.storage import Capacity
from greenroom.pipeline.decode.sampling.sampler import Sampler
from greenroom.pipeline.decode.sampling.settings import Sampling
from greenroom.pipeline.options import usable_cores

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
CAT = Path(__file__).parents[2] / "docs" / "pictures" / "cat.png"
ROUNDS = 3

rng = np.random.default_rng(0)


def load(model, **options):
    return greenroom.load(model, device="cpu", speculate="off", **options)


def prompt(length, answer):
    ids = rng.integers(100, 40_000, length).tolist()
    return {"input_ids": ids, "max_tokens": answer, "ignore_eos": True}


def in_turns(measures, rounds=ROUNDS):
    """Each measure's median, after a round that warms them up."""
    found = [{name: measure() for name, measure in measures.items()} for _ in range(rounds + 1)]
    return {name: statistics.median(r[name] for r in found[1:]) for name in measures}


def table(title, rows):
    print(f"\n| {title} | |\n|---|---|")
    for name, value in rows.items():
        print(f"| {name} | {value} |", flush=True)


def decode_speed(pipe):
    return pipe.generate(**prompt(16, 128)).decode_tok_s


def precisions():
    """What the embedding costs SmolVLM, whose decoder has SmolLM2's shape."""
    rows = {}
    for precision in ("auto", "int8", "int4"):
        with load(SMOLLM, precision=precision) as text, load(SMOLVLM, precision=precision) as photo:
            speed = in_turns({p: partial(decode_speed, p) for p in (text, photo)}, rounds=7)
        rows[f"`{precision}`"] = (
            f"{speed[photo]:.0f} / {speed[text]:.0f} = {speed[photo] / speed[text]:.2f}"
        )
    table("Decode, SmolVLM / SmolLM2", rows)


def ways():
    def tile_seconds(pipe):
        request = {"images": [unseen_photo()], "detail": "low", "max_tokens": 1}
        return pipe.generate("What is this?", **request).first_token_s

    options = {"native": {}, "ort": {"backend": "ort"}}
    options |= {"--no-capture": {"capture": False}, "--route-steps": {"route_steps": True}}
    with ExitStack() as stack:
        pipes = {name: stack.enter_context(load(SMOLVLM, **own)) for name, own in options.items()}
        decode = in_turns({name: partial(decode_speed, pipe) for name, pipe in pipes.items()})
        tile = in_turns({name: partial(tile_seconds, pipes[name]) for name in ("native", "ort")})
    table(
        "SmolVLM, each way",
        {f"decode, `{name}`": f"{speed:.0f} tokens/s" for name, speed in decode.items()}
        | {f"first token about one tile, `{name}`": f"{t:.2f} s" for name, t in tile.items()},
    )


def unseen_photo():
    pixels = np.array(Image.open(CAT).convert("RGB"))
    pixels[0, :4] = rng.integers(0, 256, (4, 3))
    return pixels


def together():
    def speed_beside_an_encoder():
        photo = pipe.stream("What is this?", images=[unseen_photo()], max_tokens=1)
        next(piece for piece in photo if piece.progress[0])  # its 13 tiles outlast the answer
        speed = pipe.generate(**prompt(16, 128)).decode_tok_s
        photo.close()
        time.sleep(3)  # for the tile in hand
        return speed

    def first_tokens():
        options = {"images": [unseen_photo()], "detail": "low", "max_tokens": 1}
        return [
            pipe.generate(q, **options).first_token_s for q in ("What is this?", "Is it asleep?")
        ]

    with load(SMOLVLM) as pipe:
        alone = {"alone": lambda: pipe.generate(**prompt(16, 128)).decode_tok_s}
        beside = in_turns(alone | {"beside": speed_beside_an_encoder})
        first, second = np.median([first_tokens() for _ in range(ROUNDS)], axis=0)
    table(
        "SmolVLM, several requests",
        {
            "speed kept while a photo is encoded": f"{beside['beside'] / beside['alone']:.0%}",
            "first token about a photo, detail low": f"{first:.2f} s",
            "first token of a second question": f"{second * 1e3:.0f} ms",
            "which is sooner by": f"{first / second:.0f} times",
        },
    )


def sharing():
    def rate(requests, tokens):
        """All of them at once: tokens a second."""

        async def ask():
            await asyncio.gather(*(pipe.agenerate(**request) for request in requests))

        began = time.perf_counter()
        asyncio.run(ask())
        return tokens / (time.perf_counter() - began)

    def eight(**options):
        return rate([prompt(4, 128) | options for _ in range(8)], 8 * 128)

    with load(SMOLLM) as pipe:
        speed = in_turns(
            {
                "long": lambda: rate([prompt(768, 1)], 768),
                "short": lambda: rate([prompt(24, 1) for _ in range(32)], 768),
                "greedy": lambda: eight(temperature=0),
                "filtered": lambda: eight(temperature=1, top_k=20, top_p=0.9),
            },
            rounds=7,
        )
    pairs = {
        "prefill, 32 prompts of 24 / one of 768": ("short", "long"),
        "eight streams, top-k 20 and top-p 0.9 / greedy": ("filtered", "greedy"),
    }
    table(
        "SmolLM2, tokens/s in shared steps",
        {
            n: f"{speed[a]:.0f} / {speed[b]:.0f} = {speed[a] / speed[b]:.2f}"
            for n, (a, b) in pairs.items()
        },
    )


def host():
    """What the loop spends around its steps, which on a CPU it cannot hide behind them."""

    def timed(self, *arguments, **options):
        began = time.perf_counter()
        was_captured = run(self, *arguments, **options)
        steps.append((began, time.perf_counter()))
        return was_captured

    run, steps = CapturedStep.__call__, []
    with (
        mock.patch.object(CapturedStep, "__call__", timed),
        greenroom.load(SMOLLM, device="cpu", in_process=True) as pipe,
    ):
        pipe.generate("Why is the sea salty?", max_tokens=200, ignore_eos=True)
    began, ended = np.array(steps).T * 1e6
    times = {"a step": ended - began, "between two steps": began[1:] - ended[:-1]}
    table("SmolLM2, with speculation", {n: f"{np.median(t):.0f} µs" for n, t in times.items()})


def sampling():
    logits = rng.normal(0, 3, 49_152).astype(np.float32)
    filters = {
        "top-k 40": {"top_k": 40},
        "top-p 0.9": {"top_p": 0.9},
        "min-p 0.05": {"min_p": 0.05},
    }
    chain = {"repetition_penalty": 1.1, "presence_penalty": 0.5, "frequency_penalty": 0.5}
    chain |= {"logit_bias": {5: 1.0}, "top_k": 40, "top_p": 0.9, "min_p": 0.05}
    cases = {
        "greedy": {"temperature": 0},
        "temperature": {},
        "20 logprobs": {"logprobs": 20},
        **filters,
        "all of them, with penalties and bias": chain,
    }

    x, drawn = Rows.new(len(logits)), Rows.new(1)
    head = Sample(x, (), drawn), Score(x, drawn, Rows.new(PICK_WIDTH))
    plan = Plan({"logits": x}, {"picks": head[-1].out}, (), head=head)
    executor = CpuTarget(best_library(), threads=1, exact=True).load(plan, Capacity(1, 1, 1, 512))

    def microseconds(options):
        """In the step, after 512 tokens, and over many draws."""
        sampler, times = Sampler(Sampling(**{"temperature": 0.8} | options), 256, len(logits)), []
        known = {"inputs": {"logits": logits}, "prefix": prompt(511, 1)["input_ids"]}
        for position in range(512, 612):
            extent = executor.begin([Segment(0, 511, 1, wants=[sampler.want(position)], **known)])
            times.append(min(timeit.repeat(partial(replay, extent), number=1)))
        return statistics.mean(times) * 1e6

    replay = executor.capture(head, Extent(1))
    table(
        "One token from 49,152 logits", {n: f"{microseconds(o):.0f} µs" for n, o in cases.items()}
    )


def memory():
    def private_megabytes():
        [decoder] = [process for name, process in actors() if name == "decoder"]
        return [status_bytes(process, "RssAnon") / 1e6 for process in (psutil.Process(), decoder)]

    async def ask(count):
        for _ in range(count // 20):
            requests = (
                pipe.agenerate(**prompt(34, 3), temperature=1, top_p=0.9) for _ in range(20)
            )
            await asyncio.gather(*requests)

    rows = {}
    with load(SMOLLM, kv_pages=64) as pipe:
        for done in range(400, 2001, 400):
            asyncio.run(ask(400))
            rows[f"after {done} requests"] = "driver {:.0f} MB, decoder {:.0f} MB".format(
                *private_megabytes()
            )
    table("Private memory, SmolLM2, 64 pages", rows)


def start():
    def first_output(*command):
        began = time.perf_counter()
        with subprocess.Popen([sys.executable, *command], stdout=subprocess.PIPE) as process:
            process.stdout.read(1)
            seconds = time.perf_counter() - began
            process.communicate()
        return seconds

    run = "-m", "greenroom", "run", SMOLLM, "Hello", "--max-tokens", "1", "--device", "cpu"
    bare = "from greenroom.cluster.guard import guarded_ray\nwith guarded_ray(): print(flush=True)"
    seconds = in_turns(
        {
            "ray.init() alone": lambda: first_output("-c", bare),
            "greenroom run": lambda: first_output(*run),
            "greenroom run --in-process": lambda: first_output(*run, "--in-process"),
        }
    )
    table("From a new process to its first output", {n: f"{s:.2f} s" for n, s in seconds.items()})


if __name__ == "__main__":
    suites = {
        suite.__name__: suite
        for suite in (precisions, ways, together, sharing, host, sampling, memory, start)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="|".join(suites))
    chosen = parser.parse_args().suites or suites
    print(f"{best_library().name} kernels, {usable_cores()} threads")
    with connected():
        for name in chosen:
            suites[name]()
