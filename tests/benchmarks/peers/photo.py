"""SmolVLM's seconds for an answer about a photo, through the actors, against its peers'."""

import subprocess
import time

from benchmarks.measuring import CAT, SMOLVLM
from benchmarks.peers.programs import Programs, llama_command
from benchmarks.peers.race import hold_to, open_model, peers_parser, race
from benchmarks.report.results import cpu_fact, record
from greenroom.bench.workloads import DEEP_DECODE
from greenroom.cluster.connection import connected
from greenroom.kernels.cpu.library import forced_build

QUESTION, TOKENS = "Describe this picture in detail.", 48
GGUF_TYPES = {"auto": ["f16", "bf16"], "int8": ["q8_0"]}  # at int4 the encoder would be int8's
# 13 tiles of 1,024 patches through 12 layers of width 768, then about 880 tokens of prompt.
OPERATIONS = 13 * 1024 * 12 * (24 * 768**2 + 4 * 1024 * 768) + 880 * 0.21e9


def ours(pipe, **options):
    start = time.perf_counter()
    pipe.generate(QUESTION, images=[CAT], ignore_eos=True, temperature=0, **options)
    return time.perf_counter() - start


def llama(programs, kind):
    """From when it starts on the picture, with the model loaded, to its last output."""
    models = "-m", f"photo-{kind}.gguf", "--mmproj", f"mmproj-{kind}.gguf"
    request = "--image", CAT, "-p", QUESTION, "-n", TOKENS, "--temp", 0, "--ignore-eos"
    command = llama_command("mtmd-cli", *models, *request)
    with programs.start(command, stderr=subprocess.STDOUT) as process:
        lines = [(time.perf_counter(), line) for line in process.stdout]
    if process.returncode:
        raise RuntimeError("".join(line for _, line in lines))
    return lines[-1][0] - next(at for at, line in lines if "encoding" in line)


def transformers(programs):
    dtype = "bfloat16" if "avx512_bf16" in cpu_fact("flags") and not forced_build() else "float32"
    return programs.script("time_transformers.py", dtype, CAT, QUESTION, TOKENS)


def as_speed(seconds, *arguments, **options):
    return lambda _: [1 / seconds(*arguments, **options)]


def measure(programs, precision, rounds):
    pipe, _, ceilings = open_model(SMOLVLM, precision)
    contenders = {
        "greenroom": {precision: as_speed(ours, pipe, max_tokens=TOKENS)},
        "llama.cpp": {kind: as_speed(llama, programs, kind) for kind in GGUF_TYPES[precision]},
        "transformers": {"unquantised": as_speed(transformers, programs)},
    }
    with pipe:
        ours(pipe, max_tokens=2, detail="low")
        [speeds] = race(contenders, ["photo"], rounds).values()
    seconds = {name: 1 / speed for name, speed in speeds.items()}
    least = OPERATIONS / ceilings.arithmetic + TOKENS / ceilings.tokens_per_second(DEEP_DECODE)
    case = {"model": "SmolVLM", "work": "a photo", "precision": precision}
    record("peers", case, rounds, results=seconds, unit="s", of_ceiling=least * speeds["greenroom"])


if __name__ == "__main__":
    parser = peers_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--precisions", nargs="+", choices=GGUF_TYPES, default=GGUF_TYPES)
    given = parser.parse_args()
    hold_to(given.isa)
    programs = Programs(given.peers, given.isa)
    with connected():
        for precision in given.precisions:
            measure(programs, precision, given.rounds)
