"""docs/figures.jsonl: a line for each case of each table, as last measured on each machine."""

import json
import platform
import re
from pathlib import Path

from greenroom.kernels.cpu.library import best_library, forced_build
from greenroom.pipeline.options import usable_cores

ROOT = Path(__file__).parents[3]
DATA = ROOT / "docs" / "figures.jsonl"
WIDEST_FIRST = {"amx_tile": "AVX-512 and AMX", "avx512f": "AVX-512", "avx2": "AVX2"}


def cpu_fact(name):
    """Empty unless Linux states it."""
    cpuinfo = Path("/proc/cpuinfo")
    stated = cpuinfo.exists() and re.search(rf"^{name}\s*: (.*)", cpuinfo.read_text(), re.MULTILINE)
    return stated[1] if stated else ""


def this_machine():
    processor = re.sub(r"\((R|TM)\)| Processor| CPU", "", cpu_fact("model name"))
    if processor and not re.search(r"\d", processor):  # a cloud's name for many generations
        processor += f" (model {cpu_fact('model')})"
    flags = cpu_fact("flags").split()
    isa = next((name for flag, name in WIDEST_FIRST.items() if flag in flags), platform.machine())
    return {
        "processor": processor or platform.machine(),
        "isa": f"held to {forced_build().upper()}" if forced_build() else isa,
        "threads": usable_cores(),
    }


def read(path=DATA):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def record(table, case, rounds, *, path=DATA, **figures):
    """Saves at once, so that a run which is cut short keeps what it has measured."""

    def key(line):
        return line["table"], line["machine"], line["case"]

    figures = json.loads(json.dumps(figures), parse_float=lambda text: float(f"{float(text):.4g}"))
    new = {"table": table, "machine": this_machine(), "case": case, "rounds": rounds}
    new |= {"kernels": best_library().name, "figures": figures}
    lines = [new if key(line) == key(new) else line for line in read(path)]
    lines += [new] * (new not in lines)
    path.write_text("".join(f"{json.dumps(line)}\n" for line in lines), encoding="utf-8")
    print(table, *case.values(), figures, flush=True)
