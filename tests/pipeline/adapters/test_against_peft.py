"""Adapters on every kind of layer, against transformers with PEFT (see `make references`)."""

import numpy as np
import pytest

import greenroom
from support.adapters import (
    ANSWER_TOKENS,
    ASKED,
    BASES,
    ENGINE,
    linear_modules,
    recorded,
    write_adapter,
    write_adapters,
)
from support.checkpoints import write_llama
from support.pipelines import together
from support.quantized import awq, fp8, gptq, write_twins


def logprobs(result):
    return [entry["logprob"] for entry in result.logprobs]


@pytest.mark.parametrize("base", BASES)
async def test_two_adapters_and_the_base_share_steps(tmp_path, base):
    record = recorded(base)
    adapters = write_adapters(tmp_path, record["modules"])
    with greenroom.load(BASES[base](tmp_path / "base"), adapters=adapters, **ENGINE) as pipe:
        results = await together(pipe, [ASKED | {"adapter": n or None} for n in record["answers"]])
    for result, expected in zip(results, record["answers"].values(), strict=True):
        assert result.tokens == expected["tokens"]
        np.testing.assert_allclose(logprobs(result), expected["logprobs"], atol=3e-4)
        assert result.captured_steps == ANSWER_TOKENS - 1


@pytest.mark.parametrize(
    "scheme", [gptq(desc_act=True), awq(), fp8((40, 48))], ids=["gptq", "awq", "fp8"]
)
def test_a_quantised_checkpoint_answers_as_its_dequantised_twin(tmp_path, scheme):
    checkpoint = write_llama(tmp_path / "base", head_dim=24)
    adapters = {"a": write_adapter(tmp_path / "a", linear_modules(checkpoint), {"r": 8})}
    results = []
    for twin in (write_twins(checkpoint, scheme), checkpoint):
        with greenroom.load(twin, adapters=adapters, **ENGINE) as pipe:
            results.append(pipe.generate(adapter="a", **ASKED))
    assert results[0].tokens == results[1].tokens
    np.testing.assert_allclose(*map(logprobs, results), atol=2e-3)


@pytest.mark.parametrize("precision", ["auto", "int8", "int4"])
async def test_a_row_has_the_bits_that_it_would_have_alone(tmp_path, tiny_llama, precision):
    engine, names = ENGINE | {"precision": precision, "cache": False}, ["whole", None, "mixed"]
    adapters = write_adapters(tmp_path, recorded("llama")["modules"])
    stages = 2 if precision == "int8" else 1
    with greenroom.load(tiny_llama, adapters=adapters, stages=stages, **engine) as pipe:
        mixed = await together(pipe, [ASKED | {"adapter": name} for name in names * 3])
    for name, result in zip(names, mixed[3:6], strict=True):
        own = {name: adapters[name]} if name else None
        with greenroom.load(tiny_llama, adapters=own, **engine) as pipe:
            assert pipe.generate(adapter=name, **ASKED).logprobs == result.logprobs
    if precision == "auto":
        expected = recorded("llama")["answers"]["whole"]["logprobs"]
        np.testing.assert_allclose(logprobs(mixed[0]), expected, atol=0.03)
