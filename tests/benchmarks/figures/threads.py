"""How a step is cut up for more threads than this machine may have.

Each kernel is told that there are that many, and its tasks are timed one after another. Dealing
them out on paper then bounds the speed-up. Memory's bandwidth and the cost of a barrier are left
out, so this finds serial stretches and uneven tasks, and predicts no speed.
"""

import heapq
from ctypes import CFUNCTYPE, Structure, byref, c_bool, c_int, c_int64, c_void_p
from time import perf_counter

import numpy as np

from benchmarks.measuring import smollm
from benchmarks.report.results import record
from greenroom.opening import open_package
from greenroom.pipeline.backends.select import open_decoder
from greenroom.pipeline.backends.track import Track
from greenroom.pipeline.options import EngineOptions

THREADS, TRIES = 16, 3
# Sequences, the tokens before each one's step, and the tokens in it.
STEPS = {
    "Decode": (1, 64, 1),
    "Eight streams": (8, 64, 1),
    "Prefill of 256": (1, 0, 256),
}


class Step(Structure):
    _fields_ = (
        ("records", c_void_p),
        ("record_bytes", c_int64),
        *((name, c_int) for name in ("rows", "segments", "threads")),
        *((name, c_bool) for name in ("in_streams", "is_in_head")),
    )


class Kernel(Structure):
    _fields_ = (
        ("count_tasks", CFUNCTYPE(c_int, c_void_p, c_void_p)),
        ("run_task", CFUNCTYPE(None, c_void_p, c_void_p, c_int)),
    )


def task_seconds(executor, sequences, rows, threads):
    """For each kernel of the step that has just run."""
    records = executor.records.ctypes.data, executor.records.itemsize
    for op in executor.plan.step:
        for instruction in executor._instructions(op):
            own_rows, is_in_head = (
                sequences if instruction.is_in_head else rows,
                op in executor.head,
            )
            step = byref(Step(*records, own_rows, sequences, threads, False, is_in_head))
            kernel, args = Kernel.from_address(instruction.kernel), instruction.args
            run, times = kernel.run_task, [perf_counter()]
            for task in range(kernel.count_tasks(args, step)):
                run(args, step, task)
                times.append(perf_counter())
            yield np.diff(times)


def dealt_out(seconds, threads):
    """When the last task ends, if each goes to the first thread that is free."""
    ends = [0.0] * threads
    for task in seconds:
        heapq.heapreplace(ends, ends[0] + task)
    return max(ends)


def counts(decoder, sequences, depth, count, threads):
    tokens = np.random.default_rng(0).integers(100, 1000, depth + count).tolist()
    tracks = [Track(decoder, lane, len(tokens)) for lane in range(sequences)]
    for track in tracks:
        for start in range(0, depth, 256):
            decoder.step([track.chunk(tokens, start, min(start + 256, depth), wants=())])
    decoder.step([track.chunk(tokens, depth, depth + count) for track in tracks])
    tries = [
        list(task_seconds(decoder.executor, sequences, sequences * count, threads))
        for _ in range(TRIES)
    ]
    kernels = [np.min(own, axis=0) for own in zip(*tries, strict=True)]
    shared, serial = [k for k in kernels if len(k) > 1], [k for k in kernels if len(k) == 1]
    whole = sum(map(sum, kernels))
    return {
        "barriers": len(shared),
        "tasks": sum(map(len, shared)),
        "serial": len(serial),
        "serial_share": sum(map(sum, serial)) / whole,
        "speed_up": whole / sum(dealt_out(k, threads) for k in kernels),
    }


if __name__ == "__main__":
    options = EngineOptions(device="cpu", precision="int8", speculate="off")
    decoder = open_decoder(open_package(smollm("135M"), options), options).component
    for name, sizes in STEPS.items():
        record("threads", {"step": name}, TRIES, **counts(decoder, *sizes, THREADS))
