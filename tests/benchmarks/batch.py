"""`greenroom batch` on this machine: the tables of docs/batch.md.

speed   64 text rows on SmolLM2, against the same 64 requests sent at once to the engine in-process
scale   time and memory on a tiny model, for some rows and for ten times as many
"""

import argparse
import asyncio
import re
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

import greenroom
from greenroom.pipeline.convert import convert

sys.path.insert(0, str(Path(__file__).parents[1]))
from support.batches import prompts, write_jsonl
from support.checkpoints import write_llama

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def command(model, rows, tokens, folder):
    folder = Path(tempfile.mkdtemp(dir=folder))
    files = write_jsonl(folder / "in.jsonl", prompts(rows)), folder / "out.jsonl"
    flags = [
        f"--max-tokens={tokens}",
        "--ignore-eos",
        "--temperature=0",
        "--device=cpu",
        "--speculate=off",
    ]
    return [sys.executable, "-P", "-m", "greenroom", "batch", model, *files, *flags]


def reported_speed(log):
    """From the start of the first row to the arrival of the last."""
    summary = re.search(r" 0 failed, ([\d.]+) tokens/s\]", log)
    assert summary, log
    return float(summary[1])


async def engine_speed(rows, tokens):
    options = {"max_tokens": tokens, "ignore_eos": True, "temperature": 0}
    with greenroom.load(SMOLLM, device="cpu", in_process=True, speculate="off") as pipe:
        await pipe.agenerate("Warm up.", max_tokens=4)
        start = time.perf_counter()
        await asyncio.gather(*(pipe.agenerate(row["prompt"], **options) for row in prompts(rows)))
        return rows * tokens / (time.perf_counter() - start)


def speed(arguments, folder):
    rows, tokens = arguments.rows or 64, arguments.tokens or 128
    engine, batch = [], []
    for _ in range(arguments.rounds):  # in turns, since machines are noisy
        engine.append(asyncio.run(engine_speed(rows, tokens)))
        run = subprocess.run(command(SMOLLM, rows, tokens, folder), capture_output=True, text=True)
        batch.append(reported_speed(run.stderr))
    engine, batch = statistics.median(engine), statistics.median(batch)
    print(f"| {rows} rows of {tokens} tokens | tokens/s |\n|---|---|")
    print(f"| The engine, in-process | {engine:.0f} |")
    print(f"| `greenroom batch` | {batch:.0f} ({batch / engine:.0%}) |")


def memory(process):
    """MiB of the command, and of it with all of Ray. Shared pages count once."""
    sizes = {}
    with suppress(psutil.Error):
        for each in [process, *process.children(recursive=True)]:
            with suppress(psutil.Error):
                sizes[each] = each.memory_full_info().pss / 2**20
    return sizes.get(process, 0), sum(sizes.values())


def scale(arguments, folder):
    fewer, tokens, model = arguments.rows or 2000, arguments.tokens or 48, folder / "tiny"
    convert(write_llama(folder / "checkpoint"), model, "tiny")
    print("| Rows | First row to last, s | Whole command, s | Its peak MiB | With Ray's, MiB |")
    print("|---|---|---|---|---|")
    for rows in (fewer, 10 * fewer):
        start, samples = time.perf_counter(), []
        with (folder / "log").open("w+") as log:
            process = psutil.Popen(command(model, rows, tokens, folder), stderr=log)
            while process.poll() is None:
                samples.append(memory(process))
                time.sleep(1)
            log.seek(0)
            seconds = rows * tokens / reported_speed(log.read())
        own, whole = map(max, zip(*samples, strict=True))
        times = f"{seconds:.1f} | {time.perf_counter() - start:.0f}"
        print(f"| {rows:,} | {times} | {own:.0f} | {whole:.0f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("measure", choices=["speed", "scale"])
    parser.add_argument("--rows", type=int)
    parser.add_argument("--tokens", type=int, help="in each answer")
    parser.add_argument("--rounds", type=int, default=5, help="of speed; the median is shown")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        {"speed": speed, "scale": scale}[given.measure](given, Path(scratch))
