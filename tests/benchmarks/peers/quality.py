"""What quantising costs: the KL divergence from float32, for greenroom and for llama.cpp.

Both read Python's own help topics in chunks of 512 tokens, and are judged on each chunk's second
half, as llama-perplexity does it.
"""

import argparse
import re
import tempfile
from itertools import pairwise
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from compare import SMOLLM
from contenders import Peers
from greenroom.kernels.cpu.library import best_library
from greenroom.kernels.cpu.packing import Packer
from greenroom.kernels.cpu.panels import packed_bytes
from greenroom.kernels.draw import Want
from greenroom.pipe import open_package
from greenroom.pipeline.backends.select import open_decoder
from greenroom.pipeline.backends.track import Track
from greenroom.pipeline.options import EngineOptions
from greenroom.pipeline.prompt.text.tokenizer import Tokenizer

CHUNK, CHUNKS = 512, 12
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


def ours():
    """By precision: the mean divergence, and the bytes of the weights that a step reads."""
    spec = open_package(SMOLLM, EngineOptions())
    chunks = np.reshape(
        Tokenizer(spec.tokenizer).encode(TEXT)[: CHUNK * CHUNKS], (CHUNKS, CHUNK)
    ).tolist()
    exact, *others = (
        open_decoder(spec, EngineOptions(device="cpu", precision=precision)).component
        for precision in ("f32", *RIVALS)
    )
    divergences = np.zeros(len(others))
    for ids in chunks:
        wanted = log_probabilities(exact, ids)
        for number, decoder in enumerate(others):
            gaps = np.exp(wanted) * (wanted - log_probabilities(decoder, ids))
            divergences[number] += gaps.sum(axis=1).mean() / CHUNKS
    packer = Packer(best_library(), exact=False, folder=None)
    sizes = [
        sum(packed_bytes(op, packer.format(op)) for op in d.executor.plan.products) for d in others
    ]
    return dict(zip(RIVALS, zip(divergences, sizes, strict=True), strict=True))


def theirs(peers):
    with tempfile.TemporaryDirectory() as scratch:
        text, base = Path(scratch, "text"), Path(scratch, "base")
        text.write_text(TEXT)
        common = (
            "perplexity",
            "-f",
            text,
            "-c",
            CHUNK,
            "--chunks",
            CHUNKS,
            "--kl-divergence-base",
            base,
        )
        peers.llama_tool(*common, "-m", "text-f32.gguf")
        for precision, kind in RIVALS.items():
            model = "-m", f"text-{kind}.gguf"
            divergence = re.search(
                r"Mean\s+KLD:\s+(\S+)", peers.llama_tool(*common, *model, "--kl-divergence")
            )
            facts = peers.llama_tool("bench", *model, "-p", 1, "-n", 0, "-r", 1, "-o", "json")
            yield precision, float(divergence[1]), int(re.search(r'"model_size": (\d+)', facts)[1])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=Path, help="the folder that `make peers` filled")
    folder = parser.parse_args().peers
    own = ours()
    print("| Weights | KL divergence | Size |\n|---|--:|--:|")
    for precision, *rival in theirs(Peers(folder, 2)):
        rows = {f"`{precision}`": own[precision], f"llama.cpp's {RIVALS[precision]}": rival}
        for name, (divergence, size) in rows.items():
            print(f"| {name} | {divergence:.4f} | {size / 1e6:.1f} MB |")
