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
    for row in ("Qwen3-0.6B | int8 | 1", "Qwen3.5-0.8B | auto | 2", "Mixture | int4 | 2"):
        assert f"| {row} |" in output.stdout
    assert "say nothing about a GPU" in output.stdout
