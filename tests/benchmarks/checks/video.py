"""The memory and the time for a video of ten minutes. Linux only.

The same frames are taken from a video of one minute, for comparison. Each video gets a process of
its own, and an answer of one token. With --no-model, frames are only made ready for the encoder.
"""

import argparse
import math
import multiprocessing
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import av
import numpy as np
import psutil
from PIL import Image

import greenroom
from greenroom.bench.memory import status_bytes
from greenroom.pipeline.package.reader import read_package
from greenroom.pipeline.prompt.builder import PromptBuilder
from greenroom.pipeline.request import build_request
from greenroom.pipeline.store.store import locate
from support.pipelines import PICTURES
from support.videos import write_video

SIZE, RATE, SCENE_SECONDS = (1280, 720), 30, 4


def write_loop(path, seconds):
    """One pan over a photograph is encoded, and then repeated."""
    if not (scene := path.with_name("scene.mp4")).exists():
        photo = np.asarray(Image.open(PICTURES / "coffee.png").convert("RGB").resize(SIZE))
        frames = (np.roll(photo, 4 * n, axis=1) for n in range(RATE * SCENE_SECONDS))
        write_video(scene, frames, RATE, options={"preset": "veryfast", "crf": "20"})
    with av.open(str(scene)) as source, av.open(str(path), "w") as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        for start in range(0, seconds, SCENE_SECONDS):
            source.seek(0)
            for packet in filter(lambda packet: packet.size, source.demux()):
                shift = round(start / packet.time_base)
                packet.pts, packet.dts, packet.stream = (
                    packet.pts + shift,
                    packet.dts + shift,
                    stream,
                )
                target.mux(packet)
    return path


def watch_readers(peaks):
    """The processes that decode are children of a nursery."""
    while not time.sleep(0.1):
        for process in psutil.Process().children(recursive=True):
            with suppress(OSError):
                peaks.append(status_bytes(process, "VmHWM"))


def measure(model, path, fps, runs_model):
    spec, me, readers = read_package(locate(model)), psutil.Process(), []
    with ExitStack() as stack:
        if runs_model:
            pipe = stack.enter_context(greenroom.load(model, in_process=True, device="cpu"))
            pipe.generate("?", videos=[PICTURES / "clip.mp4"], fps=0.1, max_tokens=1)  # the weights
        builder = PromptBuilder(spec)
        threading.Thread(target=watch_readers, args=[readers], daemon=True).start()
        Path("/proc/self/clear_refs").write_text("5")  # the peak starts again
        before, start = status_bytes(me, "VmRSS"), time.perf_counter()
        options = {"videos": [path], "fps": fps, "max_tokens": 1}
        if runs_model:
            pieces = list(pipe.stream("What happens?", **options))
            parts, tokens = pieces[0].progress[1], len(pieces[-1].result.input_ids)
        else:
            prompt = build_request(spec, builder, "What happens?", options).prompt
            parts, tokens = sum(1 for _ in prompt.media[0].feeds()), len(prompt.input_ids)
        seconds = time.perf_counter() - start
        return parts, tokens, seconds, status_bytes(me, "VmHWM") - before, max(readers)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolVLM2-256M-Video-Instruct")
    parser.add_argument("--frames", type=int, default=64)
    parser.add_argument("--no-model", action="store_true")
    given, spawn = parser.parse_args(), multiprocessing.get_context("spawn")
    print(
        "| Video | All its frames, MB | Encoder calls | Tokens | Seconds | Rise, MB | Reader, MB |"
    )
    with tempfile.TemporaryDirectory() as folder:
        for length in (60, 600):
            path = write_loop(Path(folder, "video.mp4"), length)
            with ProcessPoolExecutor(1, spawn) as pool:
                task = given.model, path, given.frames / length, not given.no_model
                parts, tokens, seconds, rise, reader = pool.submit(measure, *task).result()
            raw = length * RATE * math.prod(SIZE) * 3
            video = f"{length // 60} min, {path.stat().st_size / 1e6:.0f} MB | {raw / 1e6:,.0f}"
            memory = f"{rise / 1e6:.0f} | {reader / 1e6:.0f}"
            print(f"| {video} | {parts} | {tokens:,} | {seconds:.1f} | {memory} |", flush=True)


if __name__ == "__main__":
    main()
