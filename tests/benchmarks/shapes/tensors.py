"""Names and shapes of tensors, and checkpoints of random numbers in those shapes."""

import json
import math

import ml_dtypes
import numpy as np

TILE = 4_000_037  # a prime, so that no two rows of a matrix are alike


def within(module, shapes):
    return {f"{module}.{name}": shape for name, shape in shapes.items()}


def weights(**shapes):
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def with_biases(**shapes):
    return weights(**shapes) | {f"{name}.bias": shape[:1] for name, shape in shapes.items()}


def gated(width, inner):
    return weights(gate_proj=(inner, width), up_proj=(inner, width), down_proj=(width, inner))


def norms(width, *names):
    return weights(**dict.fromkeys(names, (width,)))


def repeated(name, modules):
    return {f"{name}.{n}.{k}": v for n, module in enumerate(modules) for k, v in module.items()}


def write_tiled(path, shapes):
    """In bfloat16. Every tensor repeats the same few megabytes of random numbers, scaled to fit."""
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text, noise = json.dumps(header).encode(), np.random.default_rng(0).standard_normal(TILE, "f4")
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for shape in shapes.values():
            mean, deviation = (0, math.prod(shape[1:]) ** -0.5) if shape[1:] else (0.5, 0.1)
            count = math.prod(shape)
            tile = (mean + deviation * noise[:count]).astype(ml_dtypes.bfloat16).view(np.uint16)
            file.writelines(tile[: count - done] for done in range(0, count, TILE))
