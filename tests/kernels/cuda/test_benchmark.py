"""GPU time is scarce, so the benchmark must not be found broken there."""

import subprocess
import sys
from pathlib import Path

CHECK = [sys.executable, "-P", Path(__file__).parents[2] / "benchmarks" / "gpu_check.py"]


def test_the_benchmarks_run_to_their_end_without_ray_or_onnx_runtime(
    standin, tmp_path, monkeypatch
):
    for absent in ("ray", "onnxruntime", "pydantic"):
        (tmp_path / f"{absent}.py").write_text("raise ModuleNotFoundError")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    rows = {
        "benchmark": ["Qwen3-0.6B | int8 | 1", "SmolVLM-256M | auto", "SmolVLM's encoder | 2"],
        "benchmark-7b": ["Qwen2.5-7B | auto | 2"],
        "benchmark-hybrids": ["Qwen3.5-0.8B | auto | 2", "Mixture | int4 | 2"],
    }
    subprocess.run([*CHECK, *rows, "--gpu", "stand-in", "--out", tmp_path], check=True)
    for stage, own in rows.items():
        output = (tmp_path / f"{stage}.txt").read_text()
        assert [row for row in own if f"| {row} |" not in output] == []
        assert "say nothing about a GPU" in output


def test_a_stage_that_runs_out_of_time_fails_and_the_next_still_runs(tmp_path, monkeypatch):
    (tmp_path / "numpy.py").write_text("import signal; signal.pause()")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    stages = ["benchmark", "benchmark-7b"]
    assert subprocess.run([*CHECK, *stages, "--seconds", "1", "--out", tmp_path]).returncode
    assert all("Stopped" in (tmp_path / f"{stage}.txt").read_text() for stage in stages)
