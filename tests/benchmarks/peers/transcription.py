"""Whisper at int8, through the actors, against faster-whisper: seconds and word errors."""

import json
import re
import tempfile
import time
import wave
from pathlib import Path
from statistics import median

from benchmarks.measuring import load
from benchmarks.peers.programs import Programs
from benchmarks.peers.race import hold_to, peers_parser
from benchmarks.report.results import record
from greenroom.cluster.connection import connected


def word_error_rate(spoken, heard):
    """The fewest words to change, add or remove, whatever the case and punctuation."""
    spoken, heard = (re.findall(r"[\w']+", text.lower()) for text in (spoken, heard))
    edits = list(range(len(heard) + 1))
    for count, word in enumerate(spoken, 1):
        above, edits = edits, [count]
        for at, other in enumerate(heard):
            edits.append(min(above[at] + (word != other), above[at + 1] + 1, edits[at] + 1))
    return edits[-1] / len(spoken)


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


def measure(programs, model, minutes, rounds, scratch):
    def theirs():
        arguments = f"speech/{model}", recording
        return programs.script("time_faster_whisper.py", *arguments, venv="speech/venv")

    talk = programs.folder / "speech" / "talk.wav"
    recording, opening = scratch / "talk.wav", scratch / "opening.wav"
    spoken = excerpt(talk, 60 * minutes, recording)
    excerpt(talk, 5, opening)
    with load(f"openai/{model}", precision="int8") as pipe:
        ours(pipe, opening)  # the peer warms up too
        found = [{"greenroom": ours(pipe, recording)} | theirs() for _ in range(rounds)]
    seconds = {name: median(each[name]["seconds"] for each in found) for name in found[0]}
    errors = {name: word_error_rate(spoken, heard["text"]) for name, heard in found[0].items()}
    record("speech", {"model": model}, rounds, minutes=minutes, seconds=seconds, errors=errors)


if __name__ == "__main__":
    parser = peers_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--models", nargs="+", required=True, help="such as whisper-base")
    parser.add_argument("--minutes", type=float, default=10, help="of speech; at most 10")
    given = parser.parse_args()
    hold_to(given.isa)
    programs = Programs(given.peers, given.isa)
    with connected(), tempfile.TemporaryDirectory() as scratch:
        for model in given.models:
            measure(programs, model, given.minutes, given.rounds, Path(scratch))
