"""Hybrid, mixture-of-experts and Whisper decoders on this machine, through the actors.

`hybrid` and `experts` export their packages once, which takes about 8 GB in --packages. They need a
Python that has torch, transformers and onnxruntime-genai.
"""

import argparse
import os
import subprocess
import time
import wave
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from speed import in_turns, load, table

from greenroom.cluster.connection import connected
from greenroom.kernels.cpu.library import best_library
from greenroom.pipeline.options import usable_cores

HERE = Path(__file__).parent
RATE = 16_000
EXPORTS = ["fp32", "int4", "full-fp32"]  # see export_qwen35.py

rng = np.random.default_rng(0)


def exported(arguments, precision, experts=0):
    folder = arguments.packages / f"qwen35-{precision}-{experts}-experts"
    if not (folder / "genai_config.json").exists():
        script = [arguments.python, HERE / "export_qwen35.py", folder, precision, str(experts)]
        subprocess.run(script, check=True, env=os.environ | {"ORT_DISABLE_TELEMETRY": "1"})
    return folder


def generate(pipe, length, answer):
    """Sampled: random weights repeat one greedy token, which would keep to the same experts."""
    ids = rng.integers(1, 4096, length).tolist()
    return pipe.generate(input_ids=ids, max_tokens=answer, ignore_eos=True, temperature=2)


def decode_speeds(pipes, tokens):
    return in_turns(
        {name: lambda p=p: generate(p, 16, tokens).decode_tok_s for name, p in pipes.items()}
    )


def hybrid(arguments):
    for precision in arguments.exports:
        folder = exported(arguments, precision)
        with load(folder, backend="native") as native, load(folder, backend="ort") as ort:
            pipes = {"native": native, "ort": ort}
            decode = decode_speeds(pipes, arguments.tokens)
            length = 4 * arguments.tokens
            prefill = in_turns(
                {
                    n: lambda p=p, t=length: t / generate(p, t, 1).first_token_s
                    for n, p in pipes.items()
                }
            )
        rows = {}
        for stage, speeds in {"decode": decode, f"prefill of {length}": prefill}.items():
            rows |= {f"{stage}, {name}": f"{speed:.1f} tokens/s" for name, speed in speeds.items()}
            rows[f"{stage}, native / ort"] = f"{speeds['native'] / speeds['ort']:.2f}"
        table(f"Qwen3.5-0.8B's shape, {precision}", rows)


def experts(arguments):
    for precision in arguments.exports:
        with ExitStack() as stack:
            folders = {count: exported(arguments, precision, count) for count in (8, 64)}
            pipes = {n: stack.enter_context(load(f, backend="native")) for n, f in folders.items()}
            speeds = decode_speeds(pipes, 8 * arguments.tokens)
        rows = {f"a step, 2 of {n} experts": f"{1e3 / speed:.2f} ms" for n, speed in speeds.items()}
        rows["64 / 8"] = f"{speeds[8] / speeds[64]:.2f}"
        table(f"Four layers of Qwen3.5 with experts, {precision}", rows)


def whisper(arguments):
    with wave.open(str(HERE.parent / "reference" / "english.wav")) as file:
        clip = np.frombuffer(file.readframes(file.getnframes()), "<i2") / np.float32(32768)

    def seconds(pipe):
        speech = np.resize(np.pad(clip, (0, RATE // 2)), round(60 * RATE * arguments.minutes))
        speech += rng.normal(0, 1e-4, len(speech))  # so that no cache has met it
        start = time.perf_counter()
        pipe.transcribe(speech, language="en")
        return time.perf_counter() - start

    with ExitStack() as stack:
        backends = ("native", "ort")
        pipes = {b: stack.enter_context(load("openai/whisper-tiny", backend=b)) for b in backends}
        times = in_turns({name: lambda p=p: seconds(p) for name, p in pipes.items()})
    rows = {name: f"{taken:.1f} s" for name, taken in times.items()}
    rows["ort / native"] = f"{times['ort'] / times['native']:.2f}"
    table(f"whisper-tiny, {arguments.minutes:g} minutes of speech", rows)


if __name__ == "__main__":
    suites = {suite.__name__: suite for suite in (hybrid, experts, whisper)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="|".join(suites))
    parser.add_argument("--python", default=".reference/bin/python", help="the exporter's")
    parser.add_argument("--packages", type=Path, default=Path("build/packages"))
    parser.add_argument("--exports", nargs="+", default=EXPORTS[:2], choices=EXPORTS)
    parser.add_argument("--tokens", type=int, default=48, help="in an answer")
    parser.add_argument("--minutes", type=float, default=10, help="of speech")
    arguments = parser.parse_args()
    print(f"{best_library().name} kernels, {usable_cores()} threads")
    with connected():
        for name in arguments.suites or suites:
            suites[name](arguments)
