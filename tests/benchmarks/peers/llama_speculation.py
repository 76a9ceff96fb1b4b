"""llama.cpp's own speculation, on the requests of ../speculation.py. Each is asked once.

The folder has 135M.gguf, 360M.gguf and 1.7B.gguf, from convert_hf_to_gguf.py --outtype f16.
"""

import argparse
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx2

sys.path.insert(0, str(Path(__file__).parents[1]))
sys.path.insert(0, str(Path(__file__).parents[2]))
from speculation import REQUESTS
from speed import table

from support.clusters import free_port
from support.pipelines import eventually

LOOKUPS = ("ngram-simple", "ngram-cache")


@contextmanager
def served(arguments, size, *flags):
    port, model = free_port(), arguments.folder / f"{size}.gguf"
    command = [arguments.server, "-m", model, "-t", "2", "-c", "2048", "--port", str(port), *flags]
    client = httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False)

    def is_ready():
        with suppress(httpx2.TransportError):
            return client.get("/health").is_success

    def speed(name):
        messages = [{"role": "user", "content": REQUESTS[name]["prompt"]}]
        body = {"messages": messages, "max_tokens": 160, "temperature": 0}
        return client.post("/v1/chat/completions", json=body).json()["timings"][
            "predicted_per_second"
        ]

    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            eventually(is_ready, 120)
            yield speed
        finally:
            server.terminate()


def compare(arguments, size, names, ways):
    speeds = {}
    for way, flags in {"none": [], **ways}.items():
        with served(arguments, size, "--spec-type", way, *flags) as speed:
            speeds |= {(name, way): speed(name) for name in names}
    rows = {
        f"{name}, {way}": f"{speed:.1f} = {speed / speeds[name, 'none']:.2f}"
        for (name, way), speed in sorted(speeds.items())
    }
    table(f"llama.cpp on SmolLM2-{size}, tokens/s", rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("server", help="llama-server")
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    names = ["editing code", "extracting JSON", "prose"]
    compare(arguments, "360M", names, dict.fromkeys(LOOKUPS, ()))
    compare(arguments, "1.7B", ["prose"], {"draft-simple": ["-md", arguments.folder / "135M.gguf"]})
