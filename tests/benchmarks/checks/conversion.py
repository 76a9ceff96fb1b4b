"""The memory that converting and loading take, at the shapes of large models.

The checkpoints are sparse files of zeros, and are deleted afterwards. It needs Linux.
"""

import argparse
import json
import math
import multiprocessing
import os
import shutil
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil

import greenroom
from benchmarks.measuring import watching_private_bytes
from greenroom.bench.memory import status_bytes
from greenroom.pipeline.store.store import locate

MOST_PRIVATE_BYTES, DISK_BYTES = 2e9, 20e9
VOCABULARY, WIDTH, INNER, EXPERTS = 248_320, 2048, 512, 256
ITEM_BYTES = {"BF16": 2, "F16": 2, "I32": 4, "F8_E4M3": 1}
GPTQ = {"quant_method": "gptq", "bits": 4}


def qwen(quantization=None):
    """Two of Qwen3.5-35B-A3B's 40 layers, one of each kind. Its sizes are the config's defaults."""
    config = {
        "model_type": "qwen3_5_moe_text",
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "quantization_config": quantization,
    }
    delta = {"in_proj_qkv": 8192, "in_proj_z": 4096, "in_proj_a": 32, "in_proj_b": 32}
    shapes = {
        **{f"0.linear_attn.{name}.weight": (n, WIDTH) for name, n in delta.items()},
        **{f"0.linear_attn.{name}": (32,) for name in ("A_log", "dt_bias")},
        "0.linear_attn.conv1d.weight": (8192, 1, 4),
        "0.linear_attn.norm.weight": (128,),
        "0.linear_attn.out_proj.weight": (WIDTH, 4096),
        **{f"1.self_attn.{name}_proj.weight": (512, WIDTH) for name in "kv"},
        **{f"1.self_attn.{name}_norm.weight": (256,) for name in "qk"},
        "1.self_attn.q_proj.weight": (8192, WIDTH),
        "1.self_attn.o_proj.weight": (WIDTH, 4096),
    }
    for layer in range(2):
        shapes |= _norms(layer, WIDTH) | _ffn(f"{layer}.mlp.shared_expert", WIDTH, INNER)
        shapes[f"{layer}.mlp.gate.weight"] = EXPERTS, WIDTH
        shapes[f"{layer}.mlp.shared_expert_gate.weight"] = 1, WIDTH
        if quantization:
            for expert in range(EXPERTS):
                shapes |= _ffn(f"{layer}.mlp.experts.{expert}", WIDTH, INNER)
        else:
            shapes[f"{layer}.mlp.experts.gate_up_proj"] = EXPERTS, 2 * INNER, WIDTH
            shapes[f"{layer}.mlp.experts.down_proj"] = EXPERTS, WIDTH, INNER
    return config, _whole(shapes, WIDTH)


def wide_head(*, tied):
    """One thin layer under the head of Qwen3.5-27B. A tied head that is saved is compared."""
    width, sizes = 5120, {"num_attention_heads": 1, "head_dim": 64, "intermediate_size": 64}
    config = {"model_type": "llama", "vocab_size": VOCABULARY, "hidden_size": width, **sizes}
    shapes = {f"0.self_attn.{name}_proj.weight": (64, width) for name in "qkv"}
    shapes |= (
        {"0.self_attn.o_proj.weight": (width, 64)} | _norms(0, width) | _ffn("0.mlp", width, 64)
    )
    return config | {"num_hidden_layers": 1, "tie_word_embeddings": tied}, _whole(shapes, width)


def _norms(layer, width):
    return {f"{layer}.{name}_layernorm.weight": (width,) for name in ("input", "post_attention")}


def _ffn(name, width, inner):
    sizes = {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
    return {f"{name}.{part}_proj.weight": shape for part, shape in sizes.items()}


def _whole(layers, width):
    tables = dict.fromkeys(["model.embed_tokens.weight", "lm_head.weight"], (VOCABULARY, width))
    own = {f"model.layers.{name}": shape for name, shape in layers.items()}
    return tables | own | {"model.norm.weight": (width,)}


def saved_as(name, shape, quantization):
    """Each tensor's name, type and shape. Only experts are quantised."""
    if not quantization or ".experts." not in name:
        return [(name, "BF16", shape)]
    (lines, depth), layer = shape, name.removesuffix(".weight")
    if quantization != GPTQ:
        return [
            (name, "F8_E4M3", shape),
            (f"{name}_scale_inv", "BF16", (lines // 128, depth // 128)),
        ]
    return [
        (f"{layer}.qweight", "I32", (depth // 8, lines)),
        (f"{layer}.qzeros", "I32", (depth // 128, lines // 8)),
        (f"{layer}.scales", "F16", (depth // 128, lines)),
    ]


def write_sparse(folder, config, shapes):
    header, end = {}, 0
    for whole in shapes.items():
        for name, dtype, shape in saved_as(*whole, config.get("quantization_config")):
            start, end = end, end + math.prod(shape) * ITEM_BYTES[dtype]
            header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)
    return end


def load(checkpoint):
    engine = {"in_process": True, "device": "cpu", "backend": "native", "kv_pages": 8}
    with greenroom.load(checkpoint, **engine) as pipe:
        pipe.generate(input_ids=[1, 2], max_tokens=2)


def _watched(work, checkpoint):
    start = time.perf_counter()
    with watching_private_bytes() as private:
        work(checkpoint)
    return time.perf_counter() - start, max(private), status_bytes(psutil.Process(), "VmHWM")


def measure(work, checkpoint):
    """In a new process: seconds, the most private memory, and the most with mapped files."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_watched, work, checkpoint).result()


CASES = {
    "bfloat16": qwen(),
    "fp8": qwen({"quant_method": "fp8"}),
    "gptq": qwen(GPTQ),
    "head": wide_head(tied=False),
    "tied": wide_head(tied=True),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(CASES)}; by default, all")
    parser.add_argument("--load", action="store_true", help="also load each package, twice")
    options, peaks = parser.parse_args(), []
    if shutil.disk_usage(tempfile.gettempdir()).free < DISK_BYTES:
        sys.exit(f"it needs {DISK_BYTES / 1e9:.0f} GB free in {tempfile.gettempdir()}")
    print("| Case | Checkpoint, GB | Step | s | Private, GB | Resident, GB |")
    steps = {"convert": locate} | ({"first load": load, "load": load} if options.load else {})
    for case in options.cases or CASES:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["GREENROOM_HOME"] = folder
            size = write_sparse(checkpoint := Path(folder, "checkpoint"), *CASES[case])
            for step, work in steps.items():
                seconds, private, resident = measure(work, checkpoint)
                peaks += [private] * (work is locate)
                cells = f"{seconds:.0f} | {private / 1e9:.2f} | {resident / 1e9:.2f}"
                print(f"| {case} | {size / 1e9:.1f} | {step} | {cells} |", flush=True)
    sys.exit(max(peaks) > MOST_PRIVATE_BYTES)


if __name__ == "__main__":
    main()
