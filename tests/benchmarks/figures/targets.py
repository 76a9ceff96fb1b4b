"""Qwen3.5 and Gemma 3n at their real sizes, with random weights, at int8. It needs Linux.

Their packages are made once, and take 13 GB.
"""

import tempfile
from pathlib import Path
from statistics import median

import psutil

from benchmarks.measuring import SPEECH, load, parser_for, unseen_photo
from benchmarks.report.results import record
from benchmarks.shapes import gemma3n, qwen35
from greenroom.bench.memory import status_bytes
from greenroom.pipeline.convert import convert

ANSWER = 32
MEDIA = {"a picture": {"images": [unseen_photo(512)]}, "a sound": {"audio": [SPEECH]}}
MODELS = {"Qwen3.5-0.8B": (qwen35, ["a picture"]), "Gemma 3n E2B": (gemma3n, list(MEDIA))}


def package_of(shape, folder):
    package = folder / shape.__name__.rpartition(".")[2]
    if not package.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            convert(shape.write_checkpoint(Path(scratch)), package, package.name)
    return package


def measure(model, folder, rounds):
    shape, subjects = MODELS[model]
    with load(
        package_of(shape, folder), backend="native", precision="int8", in_process=True
    ) as pipe:
        for subject in subjects:
            question = {"prompt": "What is this?", "ignore_eos": True, **MEDIA[subject]}
            pipe.generate(**question, max_tokens=2)
            results = [pipe.generate(**question, max_tokens=ANSWER) for _ in range(rounds)]
            assert all(result.captured_steps == ANSWER - 1 for result in results)
            figures = {
                "prompt": len(results[0].input_ids),
                "first_token": median(result.first_token_s for result in results),
                "decode": median(result.decode_tok_s for result in results),
                "private": status_bytes(psutil.Process(), "RssAnon"),
            }
            record("targets", {"model": model, "subject": subject}, rounds, **figures)


if __name__ == "__main__":
    parser = parser_for(__doc__, rounds=1)
    parser.add_argument(
        "--folder", type=Path, default=Path("build/shapes"), help="for the packages"
    )
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    given = parser.parse_args()
    for model in given.models:
        measure(model, given.folder, given.rounds)
