"""Memory that must not grow with use. It needs Linux.

Five times the requests, or ten times a batch's rows, may take a quarter more. Layers with a window
must give their old pages back.
"""

import argparse
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.batch_run import Batch
from benchmarks.measuring import load, random_request, rng, smollm, together
from greenroom.bench.memory import actors, status_bytes
from greenroom.pipeline.convert import convert
from support.checkpoints import write_llama, write_qwen

MOST_GROWTH = 1.25


def the_decoder():
    [decoder] = [process for name, process in actors() if name == "decoder"]
    return decoder


def requests(count, _):
    def private_megabytes_after(more):
        sampled = {"temperature": 1, "top_p": 0.9}
        for _ in range(more // 20):
            together(pipe, [random_request(34, 3) | sampled for _ in range(20)])
        return [status_bytes(own, "RssAnon") / 1e6 for own in (psutil.Process(), the_decoder())]

    with load(smollm("135M"), kv_pages=64, cache=True) as pipe:
        early, late = private_megabytes_after(count // 5), private_megabytes_after(4 * count // 5)
    for name, before, after in zip(("driver", "decoder"), early, late, strict=True):
        print(f"The {name}, after {count // 5} requests and {count}: {before:.0f} → {after:.0f} MB")
        assert after < MOST_GROWTH * before


def rows(count, folder):
    def peak_megabytes(rows):
        """Of the command and all of Ray. Shared pages count once."""
        batch, peak = Batch(folder / "tiny", rows, 48, folder), 0
        while batch.process.poll() is None:
            with suppress(psutil.Error):
                family = [batch.process, *batch.process.children(recursive=True)]
                peak = max(peak, sum(each.memory_full_info().pss for each in family) / 1e6)
            time.sleep(1)
        print(f"A batch of {rows:,} rows: {batch.speed():.0f} tokens/s, in {peak:.0f} MB")
        return peak

    convert(write_llama(folder / "checkpoint"), folder / "tiny", "tiny")
    assert MOST_GROWTH * peak_megabytes(count) > peak_megabytes(10 * count)


def windows(_, folder):
    """Gemma 3n's pattern of four windowed layers and a full one, at eight times the window."""

    def growth(name, **config):
        sizes = {"num_hidden_layers": 10, "head_dim": 256, "max_position_embeddings": 8192}
        with load(write_qwen(folder / name, version=3, **sizes, **config), cache=True) as pipe:
            pipe.generate(input_ids=[1] * 256, max_tokens=1)  # touches the step's buffers
            before, ids = status_bytes(the_decoder(), "RssAnon"), rng.integers(0, 256, 7 * 512)
            pipe.generate(input_ids=ids.tolist(), max_tokens=512, ignore_eos=True)
            return (status_bytes(the_decoder(), "RssAnon") - before) / 1e6

    kinds = (["sliding_attention"] * 4 + ["full_attention"]) * 2
    windowed = growth("windowed", use_sliding_window=True, sliding_window=512, layer_types=kinds)
    full = growth("full")
    print(
        f"Over 4,096 tokens a decoder grows by {windowed:.0f} MB with windows, {full:.0f} without"
    )
    assert windowed < 0.6 * full


if __name__ == "__main__":
    checks = {check.__name__: check for check in (requests, rows, windows)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=checks, default=checks)
    parser.add_argument(
        "--count", type=int, default=2000, help="of requests, and of the fewer rows"
    )
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name in given.only:
            checks[name](given.count, Path(scratch))
