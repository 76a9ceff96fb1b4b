"""GPU time is scarce, so the benchmark must not be found broken there."""

import os
import subprocess
import sys
from pathlib import Path

TESTS = Path(__file__).parents[2]


def test_the_benchmark_runs_to_its_end_on_the_stand_in(standin):
    folders = [str(TESTS / "benchmarks"), *sys.path]
    command = [sys.executable, "-P", TESTS / "benchmarks" / "gpu.py", "--gpu", "stand-in"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(folders)}
    output = subprocess.run(command, env=environment, text=True, stdout=subprocess.PIPE, check=True)
    rows = [line.split(" | ")[:2] for line in output.stdout.splitlines() if "| Qwen3" in line]
    assert rows == [["| Qwen3-0.6B", batch] for batch in ("1", "8", "64")]
    assert "say nothing about a GPU" in output.stdout
