"""Converted checkpoints against what transformers computed from them (see `make references`)."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import greenroom
from greenroom.pipeline.convert import convert
from support import conversions, plain_ort
from support.seam import Sequence, open_decoder

REFERENCE = Path(__file__).parents[2] / "reference" / "tiny.json"
EXPECTED = {case["name"]: case for case in json.loads(REFERENCE.read_text())["cases"]}


def converted(name, folder):
    checkpoint = conversions.CHECKPOINTS[name](folder / "checkpoint")
    convert(checkpoint, folder / "package", name)
    input_ids, pixels = conversions.prompt_for(json.loads((checkpoint / "config.json").read_text()))
    tensors = None if pixels is None else {"vision_encoder.pixel_values": pixels}
    return folder / "package", input_ids, tensors


def assert_last_logits(logits, name):
    kept = logits[-1, conversions.KEPT_LOGITS]
    np.testing.assert_allclose(kept, EXPECTED[name]["logits"], rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", conversions.CHECKPOINTS)
def test_plain_onnx_runtime_and_native_give_its_logits(tmp_path, name):
    package, input_ids, tensors = converted(name, tmp_path)
    for graph in package.glob("*.onnx"):
        onnx.checker.check_model(graph)
    assert_last_logits(plain_ort.Model(package).step(input_ids, tensors), name)
    tokens = plain_ort.greedy(package, input_ids, conversions.ANSWER_TOKENS, tensors)
    assert tokens == EXPECTED[name]["tokens"]
    if tensors is None:
        assert_last_logits(Sequence(open_decoder(package, "native")).feed(input_ids, [50, 1]), name)


@pytest.mark.parametrize("name", conversions.SPEECH_CHECKPOINTS)
def test_whisper_gives_its_tokens_and_their_logprobs(tmp_path, name):
    checkpoint = conversions.SPEECH_CHECKPOINTS[name](tmp_path)
    config = json.loads((checkpoint / "config.json").read_text())
    input_ids, features = conversions.speech_prompt_for(config)
    with greenroom.load(checkpoint, in_process=True, precision="f32", prefill_chunk=3) as pipe:
        result = pipe.generate(
            input_ids=input_ids,
            tensors={"encoder.input_features": features},
            max_tokens=conversions.ANSWER_TOKENS,
            logprobs=0,
        )
    assert result.tokens == EXPECTED[name]["tokens"]
    logprobs = [entry["logprob"] for entry in result.logprobs]
    np.testing.assert_allclose(logprobs, EXPECTED[name]["logprobs"], rtol=0, atol=1e-4)
