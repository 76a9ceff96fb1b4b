"""Quantised checkpoints, against their twins that NumPy dequantised.

test_families.py holds the conversion of such twins to transformers.
"""

import json
from collections import Counter

import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file, save_file

import greenroom
from greenroom.pipeline.convert import convert, read_recipe
from greenroom.pipeline.convert.checkpoint import Checkpoint
from greenroom.pipeline.convert.quantized.layout import Layout
from greenroom.pipeline.errors import ModelError
from support.checkpoints import write_idefics3, write_llama
from support.families import RECIPES
from support.pipelines import noise
from support.quantized import LINEAR, awq, fp8, gptq, write_twins
from support.recipes import read_record


def family(name):
    return lambda folder: RECIPES[name].write(folder, read_record(name))


def padded_heads(folder):
    return write_llama(folder, head_dim=24)


def stacked_experts(folder, axes=(0, 1, 2)):
    tensors = load_file(family("qwen3_5_moe_text")(folder) / "model.safetensors")
    for experts in {
        name.split("experts.")[0] + "experts" for name in tensors if "experts." in name
    }:
        count = sum(name.startswith(experts) for name in tensors) // 3
        for joint, parts in ("gate_up_proj", ["gate", "up"]), ("down_proj", ["down"]):
            each = (
                [tensors.pop(f"{experts}.{n}.{p}_proj.weight") for p in parts] for n in range(count)
            )
            tensors[f"{experts}.{joint}"] = np.stack(list(map(np.concatenate, each)))
    turned = {name: t.transpose(axes).copy() for name, t in tensors.items() if "experts." in name}
    save_file(tensors | turned, folder / "model.safetensors")
    return folder


HYBRID, MIXTURE = family("qwen3_5_moe_text"), family("qwen3_moe")  # only the first renormalises
NBITS, FLOAT8 = "MatMulNBits", "DequantizeLinear"
# The checkpoint, its scheme, the tensors that it applies to, and a node that keeps their codes.
CASES = {
    "awq": (family("mistral"), awq(), f"{LINEAR}|lm_head", NBITS),
    "awq, padded heads": (padded_heads, awq(), LINEAR, NBITS),
    "awq, fused and experts": (HYBRID, awq(), LINEAR, "QMoE"),
    "awq, one expert left out": (HYBRID, awq(), r"experts\.[1-9].*weight|q_proj", NBITS),
    "gptq, groups of 16": (write_llama, gptq(group_size=16), LINEAR, NBITS),
    "gptq v2, 8 bits": (family("lfm2"), gptq(8, -1, form="gptq_v2"), LINEAR, NBITS),
    "gptq, desc_act": (padded_heads, gptq(desc_act=True), LINEAR, NBITS),
    "gptq, symmetric experts": (HYBRID, gptq(4, 128, sym=True), r"experts\..*weight", "QMoE"),
    "gptq, 8-bit experts": (HYBRID, gptq(8), LINEAR, FLOAT8),
    "gptq, experts that are not renormalised": (MIXTURE, gptq(), LINEAR, FLOAT8),
    "gptq, experts with desc_act": (HYBRID, gptq(desc_act=True), LINEAR, NBITS),
    "gptq, a tower": (write_idefics3, gptq(desc_act=True), f"{LINEAR}|fc.\\.weight", NBITS),
    "fp8, ragged blocks": (padded_heads, fp8((40, 48)), f"{LINEAR}|lm_head|embed_tokens", FLOAT8),
    "fp8, by tensor": (MIXTURE, fp8("tensor"), LINEAR, FLOAT8),
    "fp8, stacked experts": (stacked_experts, fp8((16, 32)), r"experts\.", FLOAT8),
    "fp8, stacked, by tensor": (stacked_experts, fp8("tensor"), r"experts\.", FLOAT8),
    "fp8, stacked and transposed": (
        lambda folder: stacked_experts(folder, (0, 2, 1)),
        fp8((16, 16)),
        r"experts\.",
        FLOAT8,
    ),
    "compressed, by channel": (HYBRID, fp8("channel", compressed=True), LINEAR, FLOAT8),
    "compressed, a tower": (write_idefics3, fp8((24, 24), compressed=True), LINEAR, FLOAT8),
}


def answer(package, backend, precision="f32"):
    pictures = [noise(0)] if (package / "vision_encoder.onnx").exists() else []
    engine = {"in_process": True, "device": "cpu", "precision": precision, "threads": 1}
    with greenroom.load(package, backend=backend, **engine) as pipe:
        settings = {"max_tokens": 6, "temperature": 0, "ignore_eos": True, "logprobs": 0}
        result = pipe.generate("Is it there?", images=pictures, detail="low", **settings)
    assert backend == "ort" or result.captured_steps == 5
    return result.tokens, [entry["logprob"] for entry in result.logprobs]


def convert_twins(folder, write, scheme, layers=LINEAR):
    checkpoint = write(folder / "checkpoint")
    convert(write_twins(checkpoint, scheme, layers), folder / "plain", "plain")
    convert(checkpoint, folder / "coded", "coded")
    return folder / "coded", folder / "plain"


def operators(package):
    graphs = (onnx.load(path, load_external_data=False) for path in package.glob("*.onnx"))
    return Counter(node.op_type for model in graphs for node in model.graph.node)


@pytest.mark.parametrize("case", CASES)
def test_both_back_ends_give_the_answer_of_the_dequantised_weights(tmp_path, case):
    *recipe, operator = CASES[case]
    coded, plain = convert_twins(tmp_path, *recipe)
    assert operators(coded)[operator]
    tokens, logprobs = answer(plain, "ort")
    for backend in ("native", "ort"):
        own_tokens, own_logprobs = answer(coded, backend)
        assert own_tokens == tokens, backend
        np.testing.assert_allclose(own_logprobs, logprobs, atol=2e-4, err_msg=backend)


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_float8_is_rounded_as_its_numbers_would_be(tmp_path, precision):
    coded, plain = convert_twins(tmp_path, write_llama, fp8((16, 32)), r"(mlp|[qo]_proj).*weight")
    assert answer(coded, "native", precision) == answer(plain, "native", precision)


@pytest.mark.parametrize("scheme", [awq(), fp8((32, 32))], ids=["awq", "fp8"])
def test_a_package_is_about_the_size_of_its_checkpoint(tmp_path, scheme):
    coded, _ = convert_twins(tmp_path, HYBRID, scheme)
    size = (tmp_path / "checkpoint/model.safetensors").stat().st_size
    assert (coded / "weights.data").stat().st_size < 1.2 * size


def test_an_edit_that_changes_numbers_cannot_keep_the_codes(tmp_path):
    write_twins(folder := write_llama(tmp_path / "checkpoint"), awq())
    checkpoint = Checkpoint(folder, read_recipe(folder, "toy").scheme)
    coded = checkpoint.coded("model.layers.0.self_attn.q_proj.weight", (64, 64))
    assert Layout.edited(coded, lambda w: w[..., ::-1], np.asarray)
    for edit in (lambda w: w / 2, lambda w: w - 1, np.abs):
        assert Layout.edited(coded, edit, np.asarray) is None


_PACKED = {"weights": {"type": "int", "num_bits": 4}}


@pytest.mark.parametrize(
    ("scheme", "changes", "problem"),
    [
        (awq(), {"quant_method": "hqq"}, "by hqq, which does not convert"),
        (awq(), {"quant_method": "mxfp4"}, "by mxfp4"),
        (awq(), {"version": "gemv"}, "version: .*gemv"),
        (awq(), {"zero_point": False}, "zero_point"),
        (awq(), {"backend": "llm-awq"}, "llm-awq"),
        (gptq(), {"checkpoint_format": "marlin"}, "marlin"),
        (gptq(), {"rotation": "hadamard"}, "rotation"),
        (gptq(), {"dynamic": {"+:.*": {"bits": 2}}}, "dynamic: .*4 or 8"),
        (fp8("tensor"), {"expert_dtype": "fp4"}, "fp4"),
        (fp8("tensor", compressed=True), {"format": "pack-quantized"}, "pack-quantized"),
        (fp8("tensor", compressed=True), {"config_groups": {"a": _PACKED}}, "type: .*'int'"),
        (fp8("tensor", compressed=True), {"transform_config": {"a": 1}}, "transform_config"),
    ],
)
def test_other_schemes_are_refused_from_the_config_alone(tmp_path, scheme, changes, problem):
    config = {"model_type": "llama", "quantization_config": scheme[0] | changes}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ModelError, match=problem):
        read_recipe(tmp_path, "toy")


@pytest.mark.parametrize(
    ("scheme", "changes", "problem"),
    [
        (awq(), {"group_size": 64}, r"qzeros has the shape \(2, 8\), but the config says \(1, 8\)"),
        (gptq(), {"bits": 8}, "qweight has the shape"),
        (gptq(), None, "no quantization_config says how"),
        (fp8((24, 24)), {"weight_block_size": [128, 128]}, r"scale_inv has the shape \(3, 3\)"),
    ],
)
def test_tensors_at_odds_with_the_config_are_refused(tmp_path, scheme, changes, problem):
    config, quantize = scheme
    write_twins(
        folder := write_llama(tmp_path / "checkpoint"), (changes and config | changes, quantize)
    )
    with pytest.raises(ModelError, match=problem):
        convert(folder, tmp_path / "package", "toy")
