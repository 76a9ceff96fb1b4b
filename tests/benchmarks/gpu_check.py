"""Everything to do on a GPU, in stages that need neither each other, nor make, nor an install.

A stage's commands run side by side. What they print is saved line by line, so a machine that is
taken away in the middle loses nothing.
"""

import argparse
import os
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FOLDERS = ("src", "tests", "tests/benchmarks", "tests/kernels/cuda")
TESTS = ROOT / "tests" / "kernels" / "cuda"
STAGE_SECONDS = 470
MOST_AT_ONCE = 8  # each takes a CUDA context
NOTHING_COLLECTED = 5  # pytest's status where a file's imports are missing, and it is skipped

PYTEST = [sys.executable, "-P", "-m", "pytest", "-q", "-p", "no:cacheprovider"]
SANITIZER = ["compute-sanitizer", "--error-exitcode", "1", "--report-api-errors", "no", "--tool"]


def stages(gpu):
    """Each one's commands, by name. The most valuable stage is first."""

    def benchmark(*only):
        script = ROOT / "tests" / "benchmarks" / "gpu.py"
        return {"benchmark": [sys.executable, "-P", script, "--gpu", gpu, "--only", *only]}

    def sanitized(tool, *chosen):
        kernels = TESTS / "test_operations.py", TESTS / "test_prefill.py"
        return {tool: [*SANITIZER, tool, *PYTEST, *kernels, *chosen]}

    files = {path.stem: [*PYTEST, path] for path in sorted(TESTS.glob("test_*.py"))}
    nvrtc = files.pop("test_nvrtc")
    return {
        "benchmark": benchmark("Qwen3-0.6B", "SmolVLM"),
        "benchmark-7b": benchmark("7B"),
        "benchmark-hybrids": benchmark("Qwen3.5", "Mixture"),
        "tests": files,
        "memcheck": sanitized("memcheck"),
        "racecheck": sanitized("racecheck", "-k", "tensor_core or every_tile or test_prefill"),
        "spills": {"test_nvrtc": nvrtc},
    }


def run_stage(commands, gpu, log, seconds):
    """The names of the commands that failed."""
    paths = [*(str(ROOT / folder) for folder in FOLDERS), os.environ.get("PYTHONPATH")]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "PYTHONUNBUFFERED": "1",
        "GREENROOM_TEST_GPU": gpu,
        "ORT_DISABLE_TELEMETRY": "1",
    }
    deadline = time.monotonic() + seconds

    def say(name, line):
        for stream in (log, sys.stdout):
            print(f"{name}: {line}" if len(commands) > 1 else line, end="", file=stream, flush=True)

    def passes(name):
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with subprocess.Popen(commands[name], cwd=ROOT, env=environment, **streams) as process:
            timer = threading.Timer(deadline - time.monotonic(), process.kill)
            timer.start()
            for line in process.stdout:
                say(name, line)
            timer.cancel()
        if process.returncode < 0 and time.monotonic() >= deadline:
            say(name, f"\nStopped: the stage has had its {seconds} seconds.\n")
        return process.returncode in (0, NOTHING_COLLECTED)

    with ThreadPoolExecutor(min(MOST_AT_ONCE, os.cpu_count() or 1)) as pool:
        passed = pool.map(passes, commands)
    return [name for name, has_passed in zip(commands, passed, strict=True) if not has_passed]


def main():
    names = list(stages("real"))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", help=f"of {', '.join(names)}; by default, all")
    parser.add_argument("--gpu", choices=["real", "stand-in"], default="real")
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "gpu-check")
    parser.add_argument("--seconds", type=int, help=f"for a stage; on a GPU, {STAGE_SECONDS}")
    arguments = parser.parse_args()
    if unknown := set(arguments.stages) - set(names):
        parser.error(f"there is no stage {min(unknown)!r}")
    is_real, outcomes = arguments.gpu == "real", {}
    seconds = arguments.seconds or STAGE_SECONDS * (1 if is_real else 10)
    arguments.out.mkdir(parents=True, exist_ok=True)

    for name in arguments.stages or names:
        commands = stages(arguments.gpu)[name]
        is_sanitized = any(command[0] == SANITIZER[0] for command in commands.values())
        if is_sanitized and not is_real:
            outcomes[name] = "skipped: it needs a GPU"
        elif is_sanitized and not shutil.which(SANITIZER[0]):
            outcomes[name] = f"failed: {SANITIZER[0]} is not installed"
        else:
            print(f"\n== {name}", flush=True)
            with (arguments.out / f"{name}.txt").open("w") as log:
                failed = run_stage(commands, arguments.gpu, log, seconds)
            outcomes[name] = f"failed: {', '.join(failed)}" if failed else "passed"
    print("", *(f"{name:18} {outcome}" for name, outcome in outcomes.items()), sep="\n")
    sys.exit(any(outcome.startswith("failed") for outcome in outcomes.values()))


if __name__ == "__main__":
    main()
