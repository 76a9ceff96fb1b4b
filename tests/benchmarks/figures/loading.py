"""A converted model's first load and its second, and the time from a new process to a token."""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from unittest import mock

from benchmarks.measuring import in_turns, parser_for, smollm, watching_private_bytes
from benchmarks.report.results import record
from benchmarks.report.standings import PRECISIONS
from greenroom.opening import open_package
from greenroom.pipeline.backends.select import open_decoder
from greenroom.pipeline.files import home
from greenroom.pipeline.options import EngineOptions
from greenroom.pipeline.package.fingerprint import weights_fingerprint

LARGE, SMALL = smollm("1.7B"), smollm("135M")


def load_seconds(spec, precision):
    start = time.perf_counter()
    open_decoder(spec, EngineOptions(device="cpu", precision=precision))
    return time.perf_counter() - start


def loads(precision):
    """In a store where nothing is packed."""
    spec, store = open_package(LARGE, EngineOptions()), home()
    weights_fingerprint(spec)
    with (
        tempfile.TemporaryDirectory(dir=store) as empty,
        mock.patch.dict(os.environ, GREENROOM_HOME=empty),
        watching_private_bytes() as sizes,
    ):
        (home() / "hashes").symlink_to(store / "hashes")  # a pull leaves these behind
        first, second = (load_seconds(spec, precision) for _ in range(2))
    record("loading", {"precision": precision}, 1, first=first, second=second, peak=max(sizes))


def first_token_seconds(*flags):
    run = "-m", "greenroom", "run", SMALL, "Hello", "--max-tokens", "1", "--device", "cpu", *flags
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, "-P", *run], stdout=subprocess.PIPE) as process:
        process.stdout.read(1)
        seconds = time.perf_counter() - start
        process.communicate()
    assert not process.returncode
    return seconds


def starts(rounds):
    in_process = partial(first_token_seconds, "--in-process")
    in_process()  # packs the weights
    seconds = in_turns({"on_ray": first_token_seconds, "in_process": in_process}, rounds)
    record("starting", {"model": "SmolLM2-135M"}, rounds, **seconds)


if __name__ == "__main__":
    given = parser_for(__doc__, rounds=3).parse_args()
    for precision in PRECISIONS:
        loads(precision)
    starts(given.rounds)
