"""Speed on a GPU, through the back ends' seams. `gpu_check.py` runs it.

Steps are timed whole: filling their records, the upload, the kernels, and reading their tokens
back, with each submitted before the last is read, as the decode loop does.
Bandwidth counts what a step must move, against a copy on the same card: the weights once, the
experts that even routing would reach, and each sequence's KV and state.
"""

import argparse
import gc
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from generation import Generator, Request
from gpu_models import CONTEXT, HYBRID, MIXTURE, QWEN3, SEVEN_B, SIGLIP, SMOLVLM
from greenroom.kernels.cuda import probe
from greenroom.kernels.cuda.device import Device
from greenroom.kernels.cuda.target import CudaTarget
from greenroom.kernels.plan import FULL, PAGE_TOKENS, Experts, Linear, pages_for
from greenroom.pipeline.backends.native.run.on_cuda import cuda_decoder, cuda_trunk
from greenroom.pipeline.backends.seams import Limits

MODELS = [
    (QWEN3, "auto"),
    (QWEN3, "int8"),
    (QWEN3, "int4"),
    (SMOLVLM, "auto"),
    (SEVEN_B, "auto"),
    (HYBRID, "auto"),
    (MIXTURE, "auto"),
    (MIXTURE, "int4"),
]
TARGET = ("Qwen3-0.6B auto", 1200)  # captured tokens/s at batch 1
GUESSES = 4


class Workload(NamedTuple):
    batches: tuple[int, ...]
    prompt: int
    long_prompt: int
    steps: int
    copy_bytes: int


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def copy_bandwidth(size):
    """Bytes a second, read and written."""
    device = Device()
    source, destination = (device.zeros((1, size), np.uint8) for _ in range(2))

    def copy():
        device.copy(destination, source)
        device.wait()

    return 2 * size / min(seconds(copy) for _ in range(10))


def decode(generator, prompts, length, steps, *, eagerly):
    """The answers, the median prefill's seconds and the mean step's."""
    requests = [Request(prompt, lane) for lane, prompt in enumerate(prompts)]
    prefill = np.median([seconds(lambda r=r: generator.prefill(r, length)) for r in requests])
    step = seconds(lambda: generator.step(requests, steps, eagerly=eagerly)) / steps
    return [request.answer for request in requests], prefill, step


def bytes_moved(plan, batch, length):
    def size(products):
        return sum(weight.nbytes for op in products for weight in op.weights)

    moved = size(op for op in plan.ops if isinstance(op, Linear))
    for op in plan.ops:
        if isinstance(op, Experts):
            moved += size(op.products) * (1 - (1 - op.choices.width / len(op.products)) ** batch)
    kv = CudaTarget(exact=False).block_bytes(plan, FULL) * length / PAGE_TOKENS
    state = 2 * 4 * sum(op.state_size for op in plan.recurrent)  # read and written
    return moved + batch * (kv + state)


def print_row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_headings(*headings):
    print()
    print_row(*headings)
    print_row(*["---"] * len(headings))


def load(shape, precision, workload):
    pages, most = pages_for(workload.prompt + workload.steps), max(workload.batches)
    pool = max(most * pages, pages_for(workload.long_prompt))
    limits = Limits(CONTEXT, chunk=max(workload.long_prompt, 1 + GUESSES), pages=pool, batch=most)
    with tempfile.TemporaryDirectory() as folder:
        lowered = shape.lowered(Path(folder), precision)
        decoder = cuda_decoder(lowered, limits, exact=False, capture=True)
    if decoder.why_eager:
        raise SystemExit(f"{shape.name} was not captured: {decoder.why_eager}")
    return Generator(decoder), lowered.plan


def check_guesses(generator, prompt, answer, length):
    """Tokens a second if every guess is kept, and the share of draws that equal their guess.

    The guesses are the plain answer. A guess needs the last token, so no step runs ahead.
    """
    request, rows = Request(prompt), 1 + GUESSES
    generator.prefill(request, length)
    request.answer, drawn, times = answer, [], []
    for start in range(len(prompt), len(prompt) + len(answer) - rows, rows):
        chunk = request.chunk(start, start + rows, wanted=rows)
        times.append(
            seconds(lambda c=chunk: drawn.extend(generator.decoder.step([c]).picks()[:, 0]))
        )
    return rows / np.median(times), np.mean(np.equal(drawn, answer[1 : 1 + len(drawn)]))


def measure(shape, precision, workload, bandwidth):
    """Returns the captured tokens/s of each batch."""
    (generator, plan), rates = load(shape, precision, workload), {}
    length, random = workload.prompt + workload.steps, np.random.default_rng(0)
    speeds = "Eager tok/s", "Bandwidth", "Captured tok/s", "Bandwidth", "Prefill tok/s"
    print_headings("Shape", "Precision", "Batch", *speeds)
    for batch in workload.batches:
        prompts = random.integers(0, shape.vocabulary, (batch, workload.prompt)).tolist()
        run = (generator, prompts, length, workload.steps)
        eager_answers, _, eager = decode(*run, eagerly=True)
        answers, prefill, captured = decode(*run, eagerly=False)
        if answers != eager_answers:
            raise SystemExit(f"{shape.name}: capture changed the tokens at batch {batch}")
        moved = bytes_moved(plan, batch, workload.prompt + workload.steps / 2)
        speeds = (f"{batch / s:,.0f} | {moved / s / bandwidth:.0%}" for s in (eager, captured))
        print_row(shape.name, precision, batch, *speeds, f"{workload.prompt / prefill:,.0f}")
        rates[batch] = batch / captured

    long = random.integers(0, shape.vocabulary, workload.long_prompt).tolist()
    prefill = min(seconds(lambda: generator.prefill(Request(long), len(long))) for _ in range(2))
    sampled = Request(prompts[0], temperature=1, top_p=0.9)
    generator.prefill(sampled, length)
    top_p = workload.steps / seconds(lambda: generator.step([sampled], workload.steps))
    guessing, kept = check_guesses(generator, prompts[0], answers[0], length)
    speeds = f"Prefill of {len(long):,}, tok/s", "Top-p tok/s", f"With {GUESSES} guesses, tok/s"
    print_headings("Shape", "Precision", *speeds, "Guesses kept")
    speeds = (f"{rate:,.0f}" for rate in (len(long) / prefill, top_p, guessing))
    print_row(shape.name, precision, *speeds, f"{kept:.0%}")
    return rates


def measure_encoder(tower, batches):
    """With the copies of the frames to the GPU and back."""
    with tempfile.TemporaryDirectory() as folder:
        trunk = tower.trunk(Path(folder))
        session = cuda_trunk(trunk, exact=False, memory=None)
    print_headings("Shape", f"Pictures of {tower.frames:,} frames", "ms", "Frames/s")
    for items in batches:
        frames = np.random.default_rng(0).standard_normal((items, tower.frames, tower.width), "f4")
        feeds = {name: frames for name, _ in trunk.entries}
        best = min(seconds(lambda feeds=feeds: session.run(feeds)) for _ in range(3))
        print_row(tower.name, items, f"{1000 * best:,.1f}", f"{items * tower.frames / best:,.0f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", choices=["real", "stand-in"], default="real")
    parser.add_argument(
        "--only", default=[""], nargs="+", help='parts of names, such as "Mixture int4"'
    )
    arguments = parser.parse_args()
    is_real = arguments.gpu == "real"
    models = {f"{shape.name} {precision}": (shape, precision) for shape, precision in MODELS}
    models = {n: model for n, model in models.items() if any(o in n for o in arguments.only)}
    towers = [SIGLIP] if any(only in SIGLIP.name for only in arguments.only) else []
    workload = Workload((1, 8, 64), prompt=256, long_prompt=2048, steps=256, copy_bytes=1 << 30)
    if not is_real:
        from standin.chip import Chip
        from standin.cupy import StandIn

        standin = StandIn(Chip())
        probe.cupy, probe.has_driver = lambda: standin, lambda: True
        models = {name: (shape.in_miniature(), p) for name, (shape, p) in models.items()}
        towers = [tower.in_miniature() for tower in towers]
        workload = Workload((1, 2), prompt=3, long_prompt=6, steps=5, copy_bytes=1 << 20)
        print("A rehearsal, on miniature models. These figures say nothing about a GPU.")
    if reason := probe.why_unavailable():
        raise SystemExit(reason)

    bandwidth = copy_bandwidth(workload.copy_bytes)
    print(f"{probe.describe_gpus()[0]}: a copy moves {bandwidth / 1e9:,.0f} GB/s")
    print(f"Prompts of {workload.prompt} tokens, {workload.steps} greedy steps; auto is bfloat16")
    speeds = {}
    for name, model in models.items():
        speeds[name] = measure(*model, workload, bandwidth)
        gc.collect()  # an executor is a cycle, and the next model needs its memory
    for tower in towers:
        measure_encoder(tower, workload.batches[:2])
    name, wanted = TARGET
    if is_real and name in speeds:
        print(f"\n{name} at batch 1: {speeds[name][1]:,.0f} tokens/s; the target is {wanted:,}")


if __name__ == "__main__":
    main()
