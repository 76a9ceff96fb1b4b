"""Decode speed on a GPU, eager and captured, through the decoder's seam. `make gpu-check` runs it.

A step is timed whole: filling its records, the upload, the kernels, and reading its tokens back.
Bandwidth counts the weights once and each sequence's KV, against a copy on the same card.
"""

import argparse
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from generation import Generator, Request, spec_of
from gpu_models import CONTEXT, SHAPES
from greenroom.kernels.cuda import probe
from greenroom.kernels.cuda.device import Device
from greenroom.kernels.cuda.target import CudaTarget
from greenroom.kernels.plan import PAGE_TOKENS, Linear
from greenroom.pipeline.backends.native.lowering import lower_decoder
from greenroom.pipeline.backends.native.on_cuda import cuda_decoder
from greenroom.pipeline.backends.seams import Limits

BATCHES = (1, 8, 64)
TARGET = ("Qwen3-0.6B", 1200)  # captured tokens/s at batch 1


class Workload(NamedTuple):
    prompt: int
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


def decode(generator, prompts, pages, steps, *, eagerly):
    """The answers, the median prefill's seconds and the mean step's."""
    requests = [
        Request(prompt, list(range(number * pages, (number + 1) * pages)))
        for number, prompt in enumerate(prompts)
    ]
    prefill = np.median([seconds(lambda r=r: generator.prefill(r)) for r in requests])
    step = (
        seconds(lambda: [generator.step(requests, eagerly=eagerly) for _ in range(steps)]) / steps
    )
    return [request.answer for request in requests], prefill, step


def measure(shape, workload, bandwidth):
    pages = -(-(workload.prompt + workload.steps) // PAGE_TOKENS)
    with tempfile.TemporaryDirectory() as folder:
        lowered = lower_decoder(spec_of(shape.write(Path(folder)), CONTEXT), with_embedding=True)
    limits = Limits(CONTEXT, chunk=256, pages=max(BATCHES) * pages)
    generator = Generator(cuda_decoder(lowered, limits, exact=False, capture=True))
    if reason := generator.decoder.why_eager:
        raise SystemExit(f"{shape.name} was not captured: {reason}")

    linears = [op for op in lowered.plan.ops if isinstance(op, Linear)]
    weight_bytes = sum(weight.array.nbytes for op in linears for weight in op.weights)
    token_bytes = CudaTarget(exact=False).page_bytes(lowered.plan) / PAGE_TOKENS
    for batch in BATCHES:
        random = np.random.default_rng(batch)
        prompts = random.integers(0, shape.vocabulary, (batch, workload.prompt)).tolist()
        run = (generator, prompts, pages, workload.steps)
        eager_answers, _, eager = decode(*run, eagerly=True)
        answers, prefill, captured = decode(*run, eagerly=False)
        if answers != eager_answers:
            raise SystemExit(f"{shape.name}: capture changed the tokens at batch {batch}")
        moved = weight_bytes + batch * token_bytes * (workload.prompt + workload.steps / 2)
        speeds = (f"{batch / s:,.0f} | {moved / s / bandwidth:.0%}" for s in (eager, captured))
        print(
            f"| {shape.name} | {batch} | {' | '.join(speeds)} | {workload.prompt / prefill:,.0f} |"
        )
        yield batch, batch / captured


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", choices=["real", "stand-in"], default="real")
    is_real = parser.parse_args().gpu == "real"
    shapes, workload = SHAPES, Workload(prompt=256, steps=256, copy_bytes=1 << 30)
    if not is_real:
        from standin.chip import Chip
        from standin.cupy import StandIn

        standin = StandIn(Chip())
        probe.cupy, probe.has_driver = lambda: standin, lambda: True
        shapes, workload = [shape.in_miniature() for shape in SHAPES], Workload(3, 2, 1 << 20)
        print("A rehearsal, on miniature models. These figures say nothing about a GPU.")
    if reason := probe.why_unavailable():
        raise SystemExit(reason)

    bandwidth = copy_bandwidth(workload.copy_bytes)
    print(f"{probe.describe_gpus()[0]}: a copy moves {bandwidth / 1e9:,.0f} GB/s")
    print(f"bfloat16 weights, prompts of {workload.prompt} tokens, {workload.steps} greedy steps\n")
    print(
        "| Shape | Batch | Eager tok/s | Bandwidth | Captured tok/s | Bandwidth | Prefill tok/s |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|")
    speeds = {shape.name: dict(measure(shape, workload, bandwidth)) for shape in shapes}
    if is_real:
        name, wanted = TARGET
        print(f"\n{name} at batch 1: {speeds[name][1]:,.0f} tokens/s; the target is {wanted:,}")


if __name__ == "__main__":
    main()
