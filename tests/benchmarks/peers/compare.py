"""greenroom, through its actors, against its peers: the table and the chart of docs/speed.md.

In every round all contenders take a turn, and each figure is a median. The first round tries each
peer's settings, and later ones keep its fastest for each piece of work.
"""

import argparse
import json
import math
import os
import platform
import re
import sys
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

from works import SMOLVLM, TEXT_MODELS, TITLES, smollm

from contenders import CAT, PHOTO_TOKENS, QUESTION, Peers
from greenroom.bench import workloads
from greenroom.bench.ceilings import Ceilings
from greenroom.bench.workloads import Stopwatch, Workload
from greenroom.cluster.connection import connected
from greenroom.kernels.cpu.library import best_library
from greenroom.pipe import Pipeline, open_package
from greenroom.pipeline.options import EngineOptions

DOCS = Path(__file__).parents[3] / "docs"
CONTENDERS = ("greenroom", "llama.cpp", "GenAI", "OpenVINO", "transformers")
PRECISIONS = ("auto", "int8", "int4")
# 13 tiles of 1,024 patches through 12 layers of width 768, then about 880 tokens of prompt.
PHOTO_OPERATIONS = 13 * 1024 * 12 * (24 * 768**2 + 4 * 1024 * 768) + 880 * 0.21e9


def race(contenders, works, rounds):
    """For each work: every contender's median speed, at its fastest setting."""
    speeds = defaultdict(list)  # by work, contender and setting

    def fastest(work, name):
        return max(contenders[name], key=lambda setting: speeds[work, name, setting][0])

    for turn in range(rounds):
        for name, ways in contenders.items():
            for setting, run in ways.items():
                if own := [work for work in works if not turn or fastest(work, name) == setting]:
                    found = dict(zip(own, run(own), strict=True))
                    print(time.strftime("%X"), name, setting, found, file=sys.stderr, flush=True)
                    for work, speed in found.items():
                        speeds[work, name, setting].append(speed)
    return {
        work: {name: median(speeds[work, name, fastest(work, name)]) for name in contenders}
        for work in works
    }


def open_model(model, precision, threads):
    options = EngineOptions(
        device="cpu", precision=precision, threads=threads, cache=False, speculate="off"
    )
    spec = open_package(model, options)
    return Pipeline(spec, options), spec, Ceilings.measure(spec, options)


def text_rows(peers, model, precision, works, rounds):
    def ours(name):
        work = model.work(name)
        stopwatch.tokens_per_second(Workload(min(work.prompt, model.warm_up), 2, work.streams))
        return stopwatch.tokens_per_second(work)

    pipe, spec, ceilings = open_model(smollm(model.size), precision, peers.threads)
    with pipe:
        stopwatch = Stopwatch(pipe, spec)
        own = {"greenroom": {precision: lambda names: list(map(ours, names))}}
        results = race(own | peers.text(model, precision), works, rounds)
    for name, speeds in results.items():
        row = {"model": model.size, "work": TITLES[name], "precision": precision, "speeds": speeds}
        yield row | {"unit": "tokens/s", "ceiling": ceilings.tokens_per_second(model.work(name))}


def photo_row(peers, precision, rounds):
    def ask(**options):
        start = time.perf_counter()
        pipe.generate(QUESTION, images=[CAT], ignore_eos=True, temperature=0, **options)
        return 1 / (time.perf_counter() - start)

    pipe, _, ceilings = open_model(SMOLVLM, precision, peers.threads)
    with pipe:
        ask(max_tokens=2, detail="low")
        own = {"greenroom": {precision: lambda _: [ask(max_tokens=PHOTO_TOKENS)]}}
        [speeds] = race(own | peers.photo(precision), ["photo"], rounds).values()
    decode = PHOTO_TOKENS / ceilings.tokens_per_second(workloads.DEEP_DECODE)
    row = {"model": "256M", "work": TITLES["photo"], "precision": precision, "speeds": speeds}
    return row | {"unit": "s", "ceiling": 1 / (PHOTO_OPERATIONS / ceilings.arithmetic + decode)}


def measured_rows(arguments):
    peers = Peers(arguments.peers, arguments.threads, arguments.isa)
    works = [work for work in arguments.works if work != "photo"]
    for size in arguments.sizes if works else ():
        for precision in arguments.precisions:
            yield from text_rows(peers, TEXT_MODELS[size], precision, works, arguments.rounds)
    for precision in arguments.precisions if "photo" in arguments.works else ():
        if precision != "int4":  # the encoder would be int8's. A photo is long, and so steady.
            yield photo_row(peers, precision, math.ceil(arguments.rounds / 3))


def place_of(row):
    model, work = [*TEXT_MODELS, "256M"].index(row["model"]), [*TITLES.values()].index(row["work"])
    return model, work, PRECISIONS.index(row["precision"])


def table(machine, rows):
    lines = [
        f"{machine}: SmolLM2 in tokens/s, and SmolVLM in seconds.",
        "",
        f"| Model | Work | Precision | {' | '.join(CONTENDERS)} "
        "| Over the fastest peer | Of the ceiling |",
        "|---|---|---|" + "--:|" * (len(CONTENDERS) + 2),
    ]
    for row in sorted(rows, key=place_of):
        ours, *theirs = row["speeds"].values()
        shown = {
            name: f"{1 / speed:.1f} s" if row["unit"] == "s" else f"{speed:.{int(speed < 100)}f}"
            for name, speed in row["speeds"].items()
        }
        cells = [row["model"], row["work"], f"`{row['precision']}`"]
        cells += [shown.get(name, "") for name in CONTENDERS]
        cells += [f"{ours / max(theirs):.2f}×", f"{ours / row['ceiling']:.0%}"]  # noqa: RUF001
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def write_docs(peers, machine, rows):
    page = DOCS / "speed.md"
    between = re.compile(r"(?<=<!-- make bench -->\n).*?(?=\n<!-- end -->)", re.DOTALL)
    page.write_text(between.sub(lambda _: table(machine, rows), page.read_text()))
    results = json.dumps({"machine": machine, "rows": sorted(rows, key=place_of)})
    peers.script("chart.py", results, DOCS.resolve() / "pictures" / "speed.svg")


def describe_machine(threads):
    cpuinfo = Path("/proc/cpuinfo")
    named = cpuinfo.exists() and re.search(r"model name\s*: (.*)", cpuinfo.read_text())
    return (
        f"{named[1] if named else platform.processor()}, {best_library().name}, {threads} threads"
    )


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=Path, help="the folder that `make peers` filled")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3, help="the photo gets a third as many")
    parser.add_argument("--isa", choices=["native", "avx2"], default="native", help="for everyone")
    parser.add_argument("--sizes", nargs="+", choices=TEXT_MODELS, default=TEXT_MODELS)
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=PRECISIONS)
    usual = [work for work in TITLES if work != "deep"]
    parser.add_argument("--works", nargs="*", choices=TITLES, default=usual)
    parser.add_argument("--machine", help="its name, for the table")
    parser.add_argument(
        "--write", action="store_true", help="put this machine's latest of each row in the docs"
    )
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    if arguments.isa != "native":
        os.environ["GREENROOM_CPU_KERNELS"] = arguments.isa  # the actors inherit it
    machine, log, rows = describe_machine(arguments.threads), arguments.peers / "rows.jsonl", []
    with connected(), log.open("a", buffering=1) as file:
        for row in measured_rows(arguments):
            rows.append(row)
            print(json.dumps(row | {"machine": machine}), file=file)
    print(table(arguments.machine or machine, rows))
    if arguments.write:
        logged = map(json.loads, log.read_text().splitlines())
        latest = {place_of(row): row for row in logged if row["machine"] == machine}
        peers = Peers(arguments.peers, arguments.threads)
        write_docs(peers, arguments.machine or machine, latest.values())


if __name__ == "__main__":
    main()
