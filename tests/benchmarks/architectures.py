"""Hybrid, mixture-of-experts and Whisper decoders on this machine, through the actors.

`hybrid` and `experts` export their packages once, which takes about 8 GB in --packages.
They need a Python that has torch, transformers and onnxruntime-genai.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import wave
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from qwen35 import checkpoint
from speed import in_turns, load, table

from greenroom.bench.memory import actors, status_bytes
from greenroom.cluster.connection import connected
from greenroom.kernels.cpu.library import best_library
from greenroom.pipeline.options import usable_cores

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent))
from support.checkpoints import write_qwen  # noqa: E402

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


def turns(arguments):
    """A conversation of 2,000 tokens goes on: as it was, and with its prompt's end respelt."""

    def ids(count):
        return rng.integers(512, 4096, count).tolist()  # past the placeholders

    def ask(pipe, tokens, answer=8):
        return pipe.generate(
            input_ids=tokens, max_tokens=answer, ignore_eos=True, temperature=2, seed=0
        )

    folder, rows = checkpoint(arguments.packages), {}
    with load(folder) as cached, load(folder, cache=False) as uncached:
        ask(uncached, ids(8))
        prompt = ids(1924)  # its last 7 tokens straddle a page's end, which is the worst case
        answer = ask(cached, prompt, 48).tokens
        openings = {"as it was": prompt, "respelt": prompt[:-7] + ids(3)}
        for name, opening in openings.items():
            turn = [*opening, *answer, *ids(2000 - len(opening) - len(answer))]
            soon, late = ask(cached, turn), ask(uncached, turn)
            assert soon.tokens == late.tokens
            seconds = f"{late.first_token_s:.1f} / {soon.first_token_s:.2f} s"
            ratio = late.first_token_s / soon.first_token_s
            rows[f"{name}: {soon.cached_tokens} cached"] = f"{seconds} = {ratio:.0f}"
    table("Qwen3.5-0.8B's shape, a second turn's first token, uncached / cached", rows)


def windows(arguments):
    """Gemma 3n's pattern of four windowed layers and a full one, at eight times the window."""
    sizes = {"num_hidden_layers": 10, "head_dim": 256, "max_position_embeddings": 8192}
    sliding = {"use_sliding_window": True, "sliding_window": 512}
    sliding["layer_types"] = (["sliding_attention"] * 4 + ["full_attention"]) * 2

    def megabytes(**config):
        with tempfile.TemporaryDirectory() as folder:
            model = write_qwen(Path(folder) / "model", version=3, **sizes, **config)
            with load(model) as pipe:
                [decoder] = [process for name, process in actors() if name == "decoder"]
                pipe.generate(input_ids=[1] * 256, max_tokens=1)  # touches the step's buffers
                before = status_bytes(decoder, "RssAnon")
                ids = rng.integers(0, 256, 7 * 512).tolist()
                pipe.generate(input_ids=ids, max_tokens=512, ignore_eos=True)
                return (status_bytes(decoder, "RssAnon") - before) / 1e6

    windowed, full = megabytes(**sliding), megabytes()
    rows = {"windowed / all full": f"{windowed:.0f} / {full:.0f} MB = {windowed / full:.2f}"}
    table("The decoder's growth over 4,096 tokens, its prefix cache included", rows)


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
    suites = {suite.__name__: suite for suite in (hybrid, turns, windows, experts, whisper)}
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
