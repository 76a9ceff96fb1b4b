"""The memory that a server takes for a large WAV: 48 kHz stereo, silent but for its two ends."""

import argparse
import tempfile
import time
import wave
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

from support.recordings import RATE, clip
from support.services import served


def record(path, minutes):
    speech = np.int16(np.resize(clip(), 5 * RATE) * 32767).repeat(6).tobytes()
    with wave.open(str(path), "wb") as file:
        file.setparams((2, 2, 3 * RATE, 0, "NONE", ""))
        for part in [speech, *[bytes(len(speech))] * (12 * minutes - 2), speech]:
            file.writeframesraw(part)


def memory(root):
    """In MiB, of a process and all that it has started."""
    total = 0
    for process in (root, *root.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            own = process.memory_info()
            total += own.rss - own.shared
    return total >> 20


def measure(server, path):
    def transcribe():
        with path.open("rb") as file:
            return server.http.post("/v1/audio/transcriptions", files={"file": file}, timeout=1800)

    root, start = psutil.Process(server.process.pid), time.perf_counter()
    peak = before = memory(root)
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(transcribe)
        while not answer.done():
            peak = max(peak, memory(root))
            time.sleep(0.1)
    size, seconds = path.stat().st_size >> 20, time.perf_counter() - start
    text = answer.result().raise_for_status().json()["text"]
    print(f"{size} MiB in {seconds:.0f} s, with {peak - before} MiB more memory: {text}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=f"{__doc__} Other flags go to the server.")
    parser.add_argument("--minutes", type=int, default=60)
    arguments, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder, served("openai/whisper-tiny", *flags) as server:
        for minutes in (1, arguments.minutes):  # the first warms it up
            record(path := Path(folder) / "talk.wav", minutes)
            measure(server, path)
