"""Compares the working tree with a commit, in turns. Exits 1 if anything is 30% slower."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

ROUNDS = 5
FLAGS = {1.3: "**30% slower**", 1.15: "15% slower"}


def measure(base=None):
    """Each commit runs its own `micro.py`, since that uses private names."""
    root = base / "source" if base else Path(__file__).parents[2]
    environment = os.environ | ({"PYTHONPATH": str(base / "installed")} if base else {})
    command = [sys.executable, "-P", root / "tests/benchmarks/micro.py"]
    return json.loads(subprocess.check_output(command, env=environment))


def fastest(rounds):
    """Noise only ever adds time."""
    return {name: min(seconds[name] for seconds in rounds) for name in rounds[0]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("base", type=Path, help="holds the commit's source/ and installed/")
    base = parser.parse_args().base.resolve()
    before, after = map(
        fastest, zip(*((measure(base), measure()) for _ in range(ROUNDS)), strict=True)
    )
    ratios = {name: after.get(name, float("inf")) / before[name] for name in before}
    print("| | Base, µs | Now, µs | Now / base | |\n|---|--:|--:|--:|---|")
    for name, ratio in ratios.items():
        flag = next((text for limit, text in FLAGS.items() if ratio >= limit), "")
        times = f"{before[name] * 1e6:,.1f} | {before[name] * ratio * 1e6:,.1f}"
        print(f"| {name} | {times} | {ratio:.2f} | {flag} |")
    sys.exit(max(ratios.values()) >= max(FLAGS))
