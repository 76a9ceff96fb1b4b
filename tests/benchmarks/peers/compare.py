"""greenroom, through its actors, against its peers: the table and the chart of docs/speed.md.

The first round tries each peer's settings, and later ones keep its fastest. In every round each
piece of work goes to all contenders in turn, and each figure is a median.
"""

import argparse
import json
import platform
import re
import sys
import time
from functools import partial
from pathlib import Path
from statistics import median

from contenders import CAT, PHOTO_TOKENS, QUESTION, Peers
from greenroom.bench import workloads
from greenroom.bench.ceilings import Ceilings
from greenroom.bench.workloads import Stopwatch, Workload
from greenroom.cluster.connection import connected
from greenroom.kernels.cpu.library import best_library
from greenroom.pipe import Pipeline, open_package
from greenroom.pipeline.options import EngineOptions

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
DOCS = Path(__file__).parents[3] / "docs"
TEXT_WORK = {
    "Decode": workloads.DECODE,
    "Decode after 1,024": workloads.DEEP_DECODE,
    "Prefill of 512": workloads.PREFILL,
    "Eight streams": workloads.STREAMS,
}
PHOTO_WORK = "Photo and 48 tokens"
# 13 tiles of 1,024 patches through 12 layers of width 768, then about 880 tokens of prompt.
PHOTO_OPERATIONS = 13 * 1024 * 12 * (24 * 768**2 + 4 * 1024 * 768) + 880 * 0.21e9


def race(ours, peers, rounds):
    """Median speeds by contender, and each peer's fastest setting."""
    speeds, settings = {"greenroom": [ours()]}, {}
    for peer, ways in peers.items():
        tried = {setting: run() for setting, run in ways.items()}
        settings[peer] = max(tried, key=tried.get)
        speeds[peer] = [tried[settings[peer]]]
    for _ in range(rounds - 1):
        speeds["greenroom"].append(ours())
        for peer, setting in settings.items():
            speeds[peer].append(peers[peer][setting]())
    print(speeds, settings, file=sys.stderr, flush=True)
    return {"speeds": {name: median(found) for name, found in speeds.items()}, "settings": settings}


def open_model(model, precision, threads):
    options = EngineOptions(
        device="cpu", precision=precision, threads=threads, cache=False, speculate="off"
    )
    spec = open_package(model, options)
    return Pipeline(spec, options), spec, Ceilings.measure(spec, options)


def text_rows(peers, precision, rounds):
    pipe, spec, ceilings = open_model(SMOLLM, precision, peers.threads)
    with pipe:
        stopwatch = Stopwatch(pipe, spec)

        def ours(work):
            stopwatch.tokens_per_second(Workload(256, 4))  # the peers warm up before each run too
            return stopwatch.tokens_per_second(work)

        for name, work in TEXT_WORK.items():
            row = {"work": name, "precision": precision, "unit": "tokens/s"}
            row |= race(partial(ours, work), peers.text(precision, work), rounds)
            yield row | {"ceiling": ceilings.tokens_per_second(work)}


def photo_row(peers, precision, rounds):
    def ask(**options):
        start = time.perf_counter()
        pipe.generate(QUESTION, images=[CAT], ignore_eos=True, temperature=0, **options)
        return 1 / (time.perf_counter() - start)

    pipe, _, ceilings = open_model(SMOLVLM, precision, peers.threads)
    with pipe:
        ask(max_tokens=2, detail="low")
        row = race(lambda: ask(max_tokens=PHOTO_TOKENS), peers.photo(precision), rounds)
    decode = PHOTO_TOKENS / ceilings.tokens_per_second(workloads.DEEP_DECODE)
    ceiling = 1 / (PHOTO_OPERATIONS / ceilings.arithmetic + decode)
    return {"work": PHOTO_WORK, "precision": precision, "unit": "s", "ceiling": ceiling} | row


def table(machine, rows):
    lines = [
        f"{machine}: SmolLM2-135M-Instruct in tokens/s, and SmolVLM-256M-Instruct in seconds.",
        "",
        "| Work | Precision | greenroom | llama.cpp | GenAI | transformers "
        "| Over the fastest peer | Of the ceiling |",
        "|---|---|--:|--:|--:|--:|--:|--:|",
    ]
    for row in rows:
        speeds = row["speeds"]
        ours, *theirs = speeds.values()
        shown = {
            n: f"{1 / v:.1f} s" if row["unit"] == "s" else f"{v:.0f}" for n, v in speeds.items()
        }
        cells = [shown.get(n, "") for n in ("greenroom", "llama.cpp", "GenAI", "transformers")]
        ratios = [f"{ours / max(theirs):.2f}×", f"{ours / row['ceiling']:.0%}"]  # noqa: RUF001
        cells = [row["work"], f"`{row['precision']}`", *cells, *ratios]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def describe_machine(threads):
    cpuinfo = Path("/proc/cpuinfo")
    named = cpuinfo.exists() and re.search(r"model name\s*: (.*)", cpuinfo.read_text())
    return (
        f"{named[1] if named else platform.processor()}, {best_library().name}, {threads} threads"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=Path, help="the folder that `make peers` filled")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--machine", help="its name, for the table")
    parser.add_argument(
        "--only", choices=["text", "photo"], help="print that part, and leave the docs"
    )
    arguments = parser.parse_args()
    peers, rounds, rows = Peers(arguments.peers, arguments.threads), arguments.rounds, []
    with connected():
        if arguments.only != "photo":
            rows += [row for p in ("auto", "int8", "int4") for row in text_rows(peers, p, rounds)]
        if arguments.only != "text":
            rows += [photo_row(peers, precision, min(rounds, 2)) for precision in ("auto", "int8")]
    rows.sort(key=lambda row: [*TEXT_WORK, PHOTO_WORK].index(row["work"]))
    machine = arguments.machine or describe_machine(arguments.threads)
    print(text := table(machine, rows))
    if not arguments.only:
        page = DOCS / "speed.md"
        between = re.compile(r"(?<=<!-- make bench -->\n).*?(?=\n<!-- end -->)", re.DOTALL)
        page.write_text(between.sub(lambda _: text, page.read_text()))
        results = json.dumps({"machine": machine, "rows": rows})
        peers.script("chart.py", results, DOCS.resolve() / "pictures" / "speed.svg")


if __name__ == "__main__":
    main()
