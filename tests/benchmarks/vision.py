"""Qwen3.5-0.8B's vision encoder, with random bfloat16 weights, on `native` and on `ort`.

The whole encoder is timed in this process, from the patches to the features.
"""

import argparse
import sys
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import psutil
from speed import in_turns, table

from greenroom.bench.memory import status_bytes
from greenroom.pipeline.backends.select import open_session
from greenroom.pipeline.convert import convert
from greenroom.pipeline.options import EngineOptions
from greenroom.pipeline.package.reader import read_package

sys.path.insert(0, str(Path(__file__).parents[1]))
from support.families import RECIPES
from support.recipes import read_record

LAYERS, WIDTH, INNER, PATCH, TEXT_WIDTH = 12, 768, 3072, 16, 1024


def write_package(folder):
    """The tests' tiny Qwen3.5, with the real tower and the real width of its language model."""
    record = read_record("qwen3_5")
    config, text = record["config"], record["config"]["text_config"]
    config["vision_config"] |= {
        "depth": LAYERS,
        "hidden_size": WIDTH,
        "intermediate_size": INNER,
        "num_heads": 12,
        "patch_size": PATCH,
        "num_position_embeddings": 2304,
        "out_hidden_size": TEXT_WIDTH,
    }
    tower = {"pos_embed.weight": [2304, WIDTH], "merger.norm.weight": [WIDTH]}
    products = {
        "patch_embed.proj": [WIDTH, 3, 2, PATCH, PATCH],
        "merger.norm": [WIDTH],
        "merger.linear_fc1": [4 * WIDTH, 4 * WIDTH],
        "merger.linear_fc2": [TEXT_WIDTH, 4 * WIDTH],
    }
    block = {"norm1": [WIDTH], "attn.qkv": [3 * WIDTH, WIDTH], "attn.proj": [WIDTH, WIDTH]}
    block |= {"norm2": [WIDTH], "mlp.linear_fc1": [INNER, WIDTH], "mlp.linear_fc2": [WIDTH, INNER]}
    products |= {f"blocks.{n}.{name}": own for n in range(LAYERS) for name, own in block.items()}
    for name, shape in products.items():
        tower |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}

    shapes = {f"model.visual.{name}": shape for name, shape in tower.items()}
    for name, shape in record["shapes"].items():
        if "visual" not in name:
            axis = (
                0 if name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight")) else -1
            )
            shape[axis] = TEXT_WIDTH if shape[axis] == text["hidden_size"] else shape[axis]
            shapes[name] = shape
    text["hidden_size"] = TEXT_WIDTH
    processor = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": PATCH}
    recipe = replace(RECIPES["qwen3_5"], files={"preprocessor_config.json": processor})
    checkpoint = recipe.write(folder / "checkpoint", {"config": config, "shapes": shapes})
    convert(checkpoint, folder / "package", "qwen3.5-vision")
    return folder / "package"


def open_encoder(package, **options):
    spec, engine = read_package(package), EngineOptions(device="cpu", **options)
    encoder = open_session(spec, spec.components["vision_encoder"], engine).component
    assert encoder.engine.backend == options["backend"]
    return encoder


def picture(side):
    """Of side x side patches."""
    pixels = np.random.default_rng(0).standard_normal((side**2, 6 * PATCH**2), np.float32)
    return {"pixel_values": pixels, "image_grid_thw": np.array([[1, side, side]])}


def seconds(encoder, feeds):
    start = time.perf_counter()
    encoder.run(feeds)
    return time.perf_counter() - start


def speed(package, arguments):
    encoders = {
        "native": open_encoder(package, backend="native", precision=arguments.precision),
        "ort": open_encoder(package, backend="ort"),
    }
    for side in arguments.sides:
        measures = {name: partial(seconds, own, picture(side)) for name, own in encoders.items()}
        times = in_turns(measures, arguments.rounds)
        rows = {name: f"{taken:.2f} s" for name, taken in times.items()}
        rows["ort / native"] = f"{times['ort'] / times['native']:.2f}"
        table(f"{side**2:,} patches, {encoders['native'].engine.detail}", rows)


def memory(package, arguments):
    """On `native` alone: for the mask and the scores, `ort` would need more than most have."""
    encoder = open_encoder(package, backend="native", precision=arguments.precision)
    process, feeds = psutil.Process(), picture(128)
    encoder.run(picture(2))
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before = status_bytes(process, "VmRSS")
    rows = {"time": f"{seconds(encoder, feeds):.0f} s"}
    for name, field in {"at its peak": "VmHWM", "afterwards": "VmRSS"}.items():
        rows[f"growth {name}"] = f"{(status_bytes(process, field) - before) / 1e6:.0f} MB"
    table("16,384 patches", rows)


if __name__ == "__main__":
    suites = {suite.__name__: suite for suite in (speed, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="|".join(suites))
    parser.add_argument("--sides", nargs="+", type=int, default=[32, 48, 64], help="in patches")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--package", type=Path, help="one that `write_package` has made")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        package = arguments.package or write_package(Path(folder))
        for name in arguments.suites or suites:
            suites[name](package, arguments)
