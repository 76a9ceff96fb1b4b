"""How long a converted model's first load and its second take, and the private memory they need."""

import argparse
import os
import tempfile
import threading
import time

import psutil

from greenroom.pipe import open_package
from greenroom.pipeline.backends.select import open_decoder
from greenroom.pipeline.files import home
from greenroom.pipeline.options import EngineOptions
from greenroom.pipeline.package.fingerprint import weights_fingerprint


def private_bytes():
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


def measure(spec, options):
    """Seconds, the processor's seconds, and the peak of private bytes."""
    sizes, is_over = [private_bytes()], threading.Event()

    def watch():
        while not is_over.wait(0.1):
            sizes.append(private_bytes())

    threading.Thread(target=watch, daemon=True).start()
    start, spent = time.perf_counter(), time.process_time()
    open_decoder(spec, options)
    is_over.set()
    return time.perf_counter() - start, time.process_time() - spent, max(sizes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--precisions", nargs="+", default=["auto", "int8", "int4"])
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    spec, store = open_package(arguments.model, EngineOptions()), home()
    weights_fingerprint(spec)
    print("| Precision | Load | Time | Processor's time | Private memory |\n|---|---|--:|--:|--:|")
    for precision in arguments.precisions:
        options = EngineOptions(device="cpu", precision=precision, threads=arguments.threads)
        with tempfile.TemporaryDirectory(dir=store) as os.environ["GREENROOM_HOME"]:
            (home() / "hashes").symlink_to(store / "hashes")  # a pull leaves these behind
            for load in ("First", "Second"):
                seconds, spent, peak = measure(spec, options)
                figures = f"{seconds:.1f} s | {spent:.1f} s | {peak / 1e6:.0f} MB"
                print(f"| `{precision}` | {load} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
