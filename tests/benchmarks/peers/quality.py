"""What quantising costs: the KL divergence from float32, for greenroom and for llama.cpp.

Both read Python's own help topics in chunks of 512 tokens, and are judged on each chunk's second
half, as llama-perplexity does it.
"""

import json
import re
import tempfile
from itertools import pairwise
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from benchmarks.measuring import smollm
from benchmarks.peers.programs import Programs
from benchmarks.peers.race import hold_to, peers_parser
from benchmarks.report.results import record
from greenroom.kernels.cpu.library import best_library
from greenroom.kernels.cpu.packing import Packer
from greenroom.kernels.cpu.panels import packed_bytes
from greenroom.kernels.draw import Want
from greenroom.opening import open_package
from greenroom.pipeline.backends.select import open_decoder
from greenroom.pipeline.backends.track import Track
from greenroom.pipeline.options import EngineOptions
from greenroom.pipeline.prompt.text.tokenizer import Tokenizer

CHUNK = 512
TEXT = " ".join(" ".join(topics[name] for name in sorted(topics)).split())[:40_000]
RIVALS = {"int8": "Q8_0", "int4": "Q4_0"}


def log_probabilities(decoder, ids):
    track, half, rows = Track(decoder, 0, CHUNK), CHUNK // 2, []
    decoder.step([track.chunk(ids, 0, half, wants=())])
    for start, end in pairwise([*range(half, len(ids) - 1, decoder.limits.wanted), len(ids) - 1]):
        decoder.step([track.chunk(ids, start, end, wants=[Want()] * (end - start))])
        rows.append(decoder.logits())
    logits = np.concatenate(rows).astype(np.float64)
    logits -= logits.max(axis=1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def ours(count):
    """For each precision: the mean divergence, and the bytes of the weights that a step reads."""
    spec = open_package(smollm("135M"), EngineOptions())
    ids = Tokenizer(spec.tokenizer).encode(TEXT)[: CHUNK * count]
    exact, *others = (
        open_decoder(spec, EngineOptions(device="cpu", precision=precision)).component
        for precision in ("f32", *RIVALS)
    )
    divergences = np.zeros(len(others))
    for chunk in np.reshape(ids, (count, CHUNK)).tolist():
        wanted = log_probabilities(exact, chunk)
        for number, decoder in enumerate(others):
            gaps = np.exp(wanted) * (wanted - log_probabilities(decoder, chunk))
            divergences[number] += gaps.sum(axis=1).mean() / count
    for divergence, decoder in zip(divergences, others, strict=True):
        packer = Packer(best_library(), exact=False, folder=None)
        size = sum(packed_bytes(op, packer.format(op)) for op in decoder.executor.plan.products)
        yield {"divergence": divergence, "bytes": int(size)}


def theirs(programs, count):
    with tempfile.TemporaryDirectory() as scratch:
        text, base = Path(scratch, "text"), Path(scratch, "base")
        text.write_text(TEXT)
        common = "-f", text, "-c", CHUNK, "--chunks", count, "--kl-divergence-base", base
        programs.llama("perplexity", *common, "-m", "135M-f32.gguf")
        for kind in RIVALS.values():
            model = "-m", f"135M-{kind}.gguf"
            report = programs.llama("perplexity", *common, *model, "--kl-divergence")
            divergence = float(re.search(r"Mean\s+KLD:\s+(\S+)", report)[1])
            facts = programs.llama("bench", *model, "-p", 1, "-n", 0, "-r", 1, "-o", "json")
            size = json.loads(facts)[0]["model_size"]
            yield {"kind": kind, "divergence": divergence, "bytes": size}


if __name__ == "__main__":
    parser = peers_parser(__doc__)
    parser.add_argument("--chunks", type=int, default=12)
    given = parser.parse_args()
    hold_to(given.isa)
    rivals = theirs(Programs(given.peers, given.isa), given.chunks)
    for precision, own, rival in zip(RIVALS, ours(given.chunks), rivals, strict=True):
        record(
            "quantising", {"precision": precision}, 1, chunks=given.chunks, ours=own, rival=rival
        )
