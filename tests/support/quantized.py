"""A checkpoint with random codes in each quantiser's packing, and its twin in float32.

Written from the formats' descriptions, without any of greenroom's code.
"""

import json
import re
import shutil

import ml_dtypes
import numpy as np
from safetensors.numpy import load_file, save_file

LINEAR = r"layers\..*(proj|proj_qkv|proj_z|w[123])\.weight"


def gptq(bits=4, group_size=32, *, sym=False, desc_act=False, form="gptq"):
    def quantize(random, layer, weight):
        groups = _groups(weight, group_size)
        groups = random.permutation(groups) if desc_act else groups
        codes, zeros, scales, numbers = _integers(random, weight, groups, bits, sym)
        saved_zeros = (zeros - (form == "gptq")) % 2**bits
        tensors = {
            "qweight": _words(codes, bits).T,
            "qzeros": _words(saved_zeros.T, bits),
            "scales": scales.T,
            "g_idx": groups.astype(np.int32),
        }
        return {f"{layer}.{name}": tensor for name, tensor in tensors.items()}, numbers

    config = {"bits": bits, "group_size": group_size, "sym": sym, "desc_act": desc_act}
    return config | {"quant_method": "gptq", "checkpoint_format": form}, quantize


def awq(group_size=32):
    def quantize(random, layer, weight):
        codes, zeros, scales, numbers = _integers(random, weight, _groups(weight, group_size), 4)
        order = np.arange(len(weight)).reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].ravel()
        tensors = {
            "qweight": _words(codes[order].T, 4),
            "qzeros": _words(zeros[order].T, 4),
            "scales": scales.T,
        }
        return {f"{layer}.{name}": tensor for name, tensor in tensors.items()}, numbers

    config = {"bits": 4, "group_size": group_size, "version": "GEMM", "zero_point": True}
    return config | {"quant_method": "awq"}, quantize


def fp8(block, *, compressed=False):
    """`block` is a pair of sizes, "tensor" or "channel"."""

    def quantize(random, layer, weight):
        *stack, lines, depth = weight.shape
        height, width = {"tensor": (lines, depth), "channel": (1, depth)}.get(block, block)
        grid = random.uniform(0.005, 0.02, (*stack, -(-lines // height), -(-depth // width)))
        grid = grid.astype(np.float32)
        scales = grid.repeat(height, -2).repeat(width, -1)[..., :lines, :depth]
        codes = (weight / scales).clip(-448, 448).astype(ml_dtypes.float8_e4m3fn)
        name = layer if stack else f"{layer}.weight"
        saved = grid.reshape(stack) if block == "tensor" else grid
        tensors = {name: codes, name + ("_scale" if compressed else "_scale_inv"): saved}
        return tensors, codes.astype(np.float32) * scales

    sizes = None if isinstance(block, str) else block
    if not compressed:
        return {"quant_method": "fp8", "weight_block_size": sizes}, quantize
    weights = {"type": "float", "num_bits": 8, "strategy": "block" if sizes else block}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights | {"block_structure": sizes}}}
    config = {"quant_method": "compressed-tensors", "format": "float-quantized"}
    return config | {"config_groups": groups, "sparsity_config": {}}, quantize


def write_twins(folder, scheme, layers=LINEAR):
    """Quantises the checkpoint in `folder`. Returns the folder of its dequantised twin."""
    config, quantize = scheme
    twin = shutil.copytree(folder, folder.with_name("twin"))
    random, saved, plain = np.random.default_rng(0), {}, {}
    for name, weight in load_file(folder / "model.safetensors").items():
        tensors, plain[name] = {name: weight}, weight.astype(np.float32)
        if re.search(layers, name):
            tensors, plain[name] = quantize(random, name.removesuffix(".weight"), plain[name])
        saved |= {key: np.array(tensor, order="C") for key, tensor in tensors.items()}
    save_file(saved, folder / "model.safetensors", metadata={"format": "pt"})
    plain = {name: np.array(tensor, order="C") for name, tensor in plain.items()}
    save_file(plain, twin / "model.safetensors", metadata={"format": "pt"})
    settings = json.loads((folder / "config.json").read_text()) | {"quantization_config": config}
    (folder / "config.json").write_text(json.dumps(settings))
    return twin


def _groups(weight, size):
    return np.arange(weight.shape[1]) // (size if size > 0 else weight.shape[1])


def _integers(random, weight, groups, bits, sym=False):
    """Zeros take every value, also 0, which GPTQ's first format saves as the largest."""
    shape, top = (len(weight), groups.max() + 1), 2**bits
    zeros = np.full(shape, top // 2) if sym else random.integers(0, top, shape)
    scales = (random.uniform(4, 8, shape) * weight.std() / top).astype(np.float16)
    steps = scales.astype(np.float32)[:, groups]
    codes = (np.rint(weight / steps) + zeros[:, groups]).clip(0, top - 1).astype(np.int64)
    return codes, zeros, scales, (codes - zeros[:, groups]).astype(np.float32) * steps


def _words(codes, bits):
    fields = codes.reshape(len(codes), -1, 32 // bits) << np.arange(0, 32, bits)
    return fields.sum(-1).astype(np.uint32).view(np.int32)
