"""What the races share: their options, their rounds, and holding everyone to AVX2."""

import argparse
import os
import sys
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

from greenroom.bench.ceilings import Ceilings
from greenroom.opening import open_package
from greenroom.pipe import Pipeline
from greenroom.pipeline.options import EngineOptions

HELD_TO_AVX2 = {
    "GREENROOM_CPU_KERNELS": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    **dict.fromkeys(["CT2_FORCE_CPU_ISA", "ONEDNN_MAX_CPU_ISA", "MKL_ENABLE_INSTRUCTIONS"], "AVX2"),
}


def peers_parser(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("peers", type=Path, help="the folder that `make peers` filled")
    parser.add_argument("--isa", choices=["native", "avx2"], default="native", help="for everyone")
    return parser


def hold_to(isa):
    """Call it before the kernels load. The actors and the peers inherit it."""
    if isa == "avx2":
        os.environ.update(HELD_TO_AVX2)


def open_model(model, precision):
    """Its pipeline, through the actors, with its spec and its ceilings."""
    options = EngineOptions(device="cpu", precision=precision, cache=False, speculate="off")
    spec = open_package(model, options)
    ceilings = Ceilings.measure(spec, options)
    return Pipeline(spec, options), spec, ceilings


def race(contenders, works, rounds):
    """For each work: every contender's median speed, at its fastest setting.

    `contenders` has, by name and then by setting, a function from works to their speeds. All take a
    turn in every round. The first round tries every setting, and later ones keep the fastest.
    """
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
