"""Transcription at int8, through the actors, against faster-whisper: seconds and word errors.

The text is model-written, and read by synthetic voices.
In every round each contender hears the recording in turn, and each figure is a median.
"""

import argparse
import json
import os
import re
import subprocess
import tempfile
import time
import wave
from functools import partial
from pathlib import Path
from statistics import median

import greenroom
from greenroom.kernels.cpu.library import best_library
from greenroom.pipeline.options import usable_cores

HERE = Path(__file__).resolve().parent
BATCHES = {"faster-whisper": 0, "faster-whisper, batched": 8}
HELD_TO_AVX2 = {
    "GREENROOM_CPU_KERNELS": "avx2",
    **dict.fromkeys(["CT2_FORCE_CPU_ISA", "ONEDNN_MAX_CPU_ISA", "MKL_ENABLE_INSTRUCTIONS"], "AVX2"),
}


def word_error_rate(spoken, heard):
    """In percent: the fewest words to change, add or remove, whatever the case and punctuation."""
    spoken, heard = (re.findall(r"[\w']+", text.lower()) for text in (spoken, heard))
    edits = list(range(len(heard) + 1))
    for count, word in enumerate(spoken, 1):
        above, edits = edits, [count]
        for at, other in enumerate(heard):
            edits.append(min(above[at] + (word != other), above[at + 1] + 1, edits[at] + 1))
    return 100 * edits[-1] / len(spoken)


def excerpt(talk, seconds, path):
    """Writes the sentences that begin within so many seconds, and returns their text."""
    script = json.loads(talk.with_suffix(".json").read_text())
    script = script[: 1 + sum(sentence["end"] < seconds for sentence in script)]
    with wave.open(str(talk)) as whole, wave.open(str(path), "wb") as part:
        part.setparams(whole.getparams())
        part.writeframes(whole.readframes(round(script[-1]["end"] * whole.getframerate())))
    return " ".join(sentence["text"] for sentence in script)


def ours(pipe, recording):
    start = time.perf_counter()
    text = pipe.transcribe(recording, language="en").text
    return {"seconds": time.perf_counter() - start, "text": text}


def theirs(folder, model, threads, batch, recording):
    script = folder / "venv/bin/python", "-P", HERE / "faster.py"
    command = [*script, folder / model, str(threads), str(batch), recording]
    return json.loads(subprocess.check_output(command))


def race(model, arguments, scratch):
    folder, threads = arguments.peers / "speech", arguments.threads
    recording, opening = scratch / "talk.wav", scratch / "opening.wav"
    spoken = excerpt(folder / "talk.wav", 60 * arguments.minutes, recording)
    excerpt(folder / "talk.wav", 5, opening)
    options = {"device": "cpu", "precision": "int8", "threads": threads, "cache": False}
    with greenroom.load(f"openai/{model}", **options) as pipe:
        ours(pipe, opening)  # the peer warms up too
        contenders = {"greenroom": partial(ours, pipe)}
        contenders |= {
            name: partial(theirs, folder, model, threads, b) for name, b in BATCHES.items()
        }
        rounds = [
            {name: run(recording) for name, run in contenders.items()}
            for _ in range(arguments.rounds)
        ]
    seconds = {name: median(each[name]["seconds"] for each in rounds) for name in contenders}
    for name, taken in seconds.items():
        errors = word_error_rate(spoken, rounds[0][name]["text"])
        ratio = taken / seconds["greenroom"]
        print(f"| {model} | {name} | {taken:.1f} s | {ratio:.2f} | {errors:.2f}% |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=Path, help="the folder in which the Makefile here has run")
    parser.add_argument("--models", nargs="+", default=["whisper-base", "whisper-small"])
    parser.add_argument("--minutes", type=float, default=10, help="of speech; at most 10")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--isa", choices=["native", "avx2"], default="native", help="for everyone")
    arguments = parser.parse_args()
    if arguments.isa == "avx2":
        os.environ.update(HELD_TO_AVX2)
    print(
        f"{arguments.minutes:g} minutes, {best_library().name} kernels, {arguments.threads} threads"
    )
    print("\n| Model | Runtime | Time | Times greenroom's | Word errors |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for model in arguments.models:
            race(model, arguments, Path(scratch))
