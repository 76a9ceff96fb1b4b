"""The memory of the processes that run a pipeline."""

import resource
import sys
from contextlib import suppress
from pathlib import Path

import psutil


def peak_bytes() -> dict[str, int]:
    """The resident peak of this process, and on Linux of its actors, mapped weights included."""
    unit = 1 if sys.platform == "darwin" else 1024
    peaks = {"driver": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit}
    for name, process in actors():
        with suppress(OSError):
            peaks[name] = peaks.get(name, 0) + status_bytes(process, "VmHWM")
    return peaks


def actors() -> list[tuple[str, psutil.Process]]:
    """Ray titles a worker by its actor's class."""
    kinds = {
        "ray::Decoder": "decoder",
        "ray::Stage": "other stages",
        "ray::Component": "other components",
    }
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            title = " ".join(process.cmdline())
            found += [(name, process) for start, name in kinds.items() if title.startswith(start)]
    return found


def status_bytes(process: psutil.Process, field: str) -> int:
    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith(f"{field}:"))
