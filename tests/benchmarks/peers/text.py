"""SmolLM2's speed, through the actors, against llama.cpp, ONNX Runtime GenAI and OpenVINO GenAI."""

import json
import re
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from functools import partial

from benchmarks.measuring import smollm
from benchmarks.peers.programs import Programs
from benchmarks.peers.race import hold_to, open_model, peers_parser, race
from benchmarks.report.results import cpu_fact, record
from benchmarks.report.standings import PRECISIONS
from greenroom.bench.workloads import Stopwatch, Workload
from greenroom.cluster.connection import connected
from greenroom.kernels.cpu.library import forced_build

WORKS = ("decode", "prefill of 512", "eight streams")
GGUF_TYPES = {"auto": ["f16", "bf16"], "int8": ["Q8_0"], "int4": ["Q4_0"]}
GENAI_TYPES = {"auto": "fp32", "int8": "int8", "int4": "int4"}  # it has no 16 bits on a CPU


@dataclass(frozen=True)
class Model:
    """The larger gets less work, so that a run stays short."""

    size: str
    rounds: int
    answer: int  # tokens
    warm_up: int  # the most tokens of the prompt that goes before each piece of work
    flash_attention: tuple[str, ...]  # the settings that llama.cpp tries
    stays_loaded: bool  # in the peers that run in Python, between their turns

    def work(self, name):
        streams = Workload(self.answer // 8, self.answer, streams=8)
        return [Workload(16, self.answer), Workload(512), streams][WORKS.index(name)]


MODELS = {
    "135M": Model("135M", 3, 64, warm_up=512, flash_attention=("on", "off"), stays_loaded=True),
    # Attention is 2% of its prefill's arithmetic, and the peers' copies would fill 14 GB.
    "1.7B": Model("1.7B", 1, 24, warm_up=16, flash_attention=("auto",), stays_loaded=False),
}


def ours(stopwatch, model, names):
    for work in map(model.work, names):
        stopwatch.tokens_per_second(Workload(min(work.prompt, model.warm_up), 2, work.streams))
        yield stopwatch.tokens_per_second(work)


def llama(programs, model, kind, flash, names):
    flags = "-m", f"{model.size}-{kind}.gguf", "-fa", flash
    for work in map(model.work, names):
        if work.streams > 1:
            sizes = "-npp", work.prompt, "-ntg", work.answer, "-npl", work.streams, "-c", 2048
            lines = programs.llama("batched-bench", *flags, *sizes, "--output-format", "jsonl")
            yield work.streams * work.answer / float(re.search(r'"t": ([\d.]+)', lines)[1])
            continue
        sizes = "-p", f"{model.warm_up},{work.prompt}", "-n", 0, "--no-warmup"
        if work.answer > 1:
            sizes = "-p", 0, "-n", work.answer, "-d", work.prompt
        yield json.loads(programs.llama("bench", *flags, *sizes, "-r", 1, "-o", "json"))[-1][
            "avg_ts"
        ]


def in_python(stack, programs, model, script, file):
    start = partial(programs.resident, script, f"{model.size}-{file}")
    kept = model.stays_loaded and stack.enter_context(start())

    def speeds(names):
        works = [asdict(model.work(name)) | {"warm_up": model.warm_up} for name in names]
        if kept:
            return kept(works)
        with start() as ask:
            return ask(works)

    return {file: speeds}


def peers_of(stack, programs, model, precision):
    kinds, script = GGUF_TYPES[precision], partial(in_python, stack, programs, model)
    peers = {
        "llama.cpp": {
            f"{kind}, flash attention {flash}": partial(llama, programs, model, kind, flash)
            for kind in kinds
            for flash in model.flash_attention
        }
    }
    is_held = forced_build() and "avx512f" in cpu_fact("flags")
    if not is_held:  # ONNX Runtime has no setting that limits its instructions
        peers["GenAI"] = script("time_genai.py", f"genai-{GENAI_TYPES[precision]}")
    if not is_held or precision == "auto":  # held, it finds no kernel for quantised weights
        peers["OpenVINO"] = script("time_openvino.py", f"{kinds[0]}.gguf")
    return peers


def measure(programs, model, precision, rounds):
    pipe, spec, ceilings = open_model(smollm(model.size), precision)
    with pipe, ExitStack() as stack:
        own = {"greenroom": {precision: partial(ours, Stopwatch(pipe, spec), model)}}
        results = race(own | peers_of(stack, programs, model, precision), WORKS, rounds)
    for work, speeds in results.items():
        case = {"model": model.size, "work": work, "precision": precision}
        share = speeds["greenroom"] / ceilings.tokens_per_second(model.work(work))
        record("peers", case, rounds, results=speeds, unit="tokens/s", of_ceiling=share)


if __name__ == "__main__":
    parser = peers_parser(__doc__)
    parser.add_argument("--rounds", type=int, help="by default, each model's own number")
    parser.add_argument("--sizes", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=PRECISIONS)
    given = parser.parse_args()
    hold_to(given.isa)
    programs = Programs(given.peers, given.isa)
    with connected():
        for model in map(MODELS.get, given.sizes):
            for precision in given.precisions:
                measure(programs, model, precision, given.rounds or model.rounds)
