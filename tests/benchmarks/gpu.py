"""Decode speed on a GPU, eager and captured, through the decoder's seam. `make gpu-check` runs it.

Steps are timed whole: filling their records, the upload, the kernels, and reading their tokens
back, with each submitted before the last is read, as the decode loop does.
Bandwidth counts what a step must move, against a copy on the same card: the weights once, the
experts that even routing would reach, and each sequence's KV and state.
"""

import argparse
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from generation import Generator, Request
from gpu_models import CONTEXT, HYBRID, MIXTURE, QWEN3, SMOLVLM
from greenroom.kernels.cuda import probe
from greenroom.kernels.cuda.device import Device
from greenroom.kernels.cuda.target import CudaTarget
from greenroom.kernels.plan import FULL, PAGE_TOKENS, Experts, Linear
from greenroom.pipeline.backends.native.run.on_cuda import cuda_decoder
from greenroom.pipeline.backends.seams import Limits

MODELS = [
    (QWEN3, "auto"),
    (QWEN3, "int8"),
    (QWEN3, "int4"),
    (SMOLVLM, "auto"),
    (HYBRID, "auto"),
    (MIXTURE, "auto"),
    (MIXTURE, "int4"),
]
TARGET = ("Qwen3-0.6B auto", 1200)  # captured tokens/s at batch 1


class Workload(NamedTuple):
    batches: tuple[int, ...]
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


def measure(shape, precision, workload, bandwidth):
    pages, most = -(-(workload.prompt + workload.steps) // PAGE_TOKENS), max(workload.batches)
    with tempfile.TemporaryDirectory() as folder:
        lowered = shape.lowered(Path(folder), precision)
    limits = Limits(CONTEXT, chunk=256, pages=most * pages, batch=most)
    generator = Generator(cuda_decoder(lowered, limits, exact=False, capture=True))
    if reason := generator.decoder.why_eager:
        raise SystemExit(f"{shape.name} was not captured: {reason}")

    for batch in workload.batches:
        random = np.random.default_rng(batch)
        prompts = random.integers(0, shape.vocabulary, (batch, workload.prompt)).tolist()
        run = (generator, prompts, pages * PAGE_TOKENS, workload.steps)
        eager_answers, _, eager = decode(*run, eagerly=True)
        answers, prefill, captured = decode(*run, eagerly=False)
        if answers != eager_answers:
            raise SystemExit(f"{shape.name}: capture changed the tokens at batch {batch}")
        moved = bytes_moved(lowered.plan, batch, workload.prompt + workload.steps / 2)
        speeds = (f"{batch / s:,.0f} | {moved / s / bandwidth:.0%}" for s in (eager, captured))
        cells = (shape.name, precision, str(batch), *speeds, f"{workload.prompt / prefill:,.0f}")
        print(f"| {' | '.join(cells)} |", flush=True)
        yield batch, batch / captured


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", choices=["real", "stand-in"], default="real")
    parser.add_argument("--only", default="", help='part of a name, such as "Mixture int4"')
    arguments = parser.parse_args()
    is_real = arguments.gpu == "real"
    models = {f"{shape.name} {precision}": (shape, precision) for shape, precision in MODELS}
    models = {name: model for name, model in models.items() if arguments.only in name}
    workload = Workload((1, 8, 64), prompt=256, steps=256, copy_bytes=1 << 30)
    if not is_real:
        from standin.chip import Chip
        from standin.cupy import StandIn

        standin = StandIn(Chip())
        probe.cupy, probe.has_driver = lambda: standin, lambda: True
        models = {name: (shape.in_miniature(), p) for name, (shape, p) in models.items()}
        workload = Workload((1, 2), prompt=3, steps=2, copy_bytes=1 << 20)
        print("A rehearsal, on miniature models. These figures say nothing about a GPU.")
    if reason := probe.why_unavailable():
        raise SystemExit(reason)

    bandwidth = copy_bandwidth(workload.copy_bytes)
    print(f"{probe.describe_gpus()[0]}: a copy moves {bandwidth / 1e9:,.0f} GB/s")
    print(f"Prompts of {workload.prompt} tokens, {workload.steps} greedy steps; auto is bfloat16\n")
    headings = "Eager tok/s | Bandwidth | Captured tok/s | Bandwidth | Prefill tok/s"
    print(f"| Shape | Precision | Batch | {headings} |\n|---|---|{'--:|' * 6}")
    speeds = {name: dict(measure(*model, workload, bandwidth)) for name, model in models.items()}
    name, wanted = TARGET
    if is_real and name in speeds:
        print(f"\n{name} at batch 1: {speeds[name][1]:,.0f} tokens/s; the target is {wanted:,}")


if __name__ == "__main__":
    main()
