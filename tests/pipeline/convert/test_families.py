"""Every family, from raw text and media, against transformers (see `make references`)."""

import numpy as np
import onnx
import pytest

import greenroom
from greenroom.pipeline.backends.select import open_session
from greenroom.pipeline.convert import convert
from greenroom.pipeline.convert.families import FAMILIES
from greenroom.pipeline.options import EngineOptions
from greenroom.pipeline.package.reader import read_package
from support.families import RECIPES
from support.recipes import ANSWER_TOKENS, read_record, with_paths


@pytest.mark.parametrize("name", RECIPES)
def test_both_back_ends_give_its_ids_tokens_and_logprobs(tmp_path, name):
    recipe, record, package = RECIPES[name], read_record(name), tmp_path / "package"
    convert(recipe.write(tmp_path / "checkpoint", record), package, name)
    for graph in package.glob("*.onnx"):
        onnx.checker.check_model(graph)

    engine = {"in_process": True, "device": "cpu", "precision": "f32", "prefill_chunk": 24}
    settings = {"max_tokens": ANSWER_TOKENS, "temperature": 0, "ignore_eos": True, "logprobs": 0}
    for backend in ("native", "ort"):
        with greenroom.load(package, backend=backend, **engine) as pipe:
            for question, expected in zip(recipe.questions, record["answers"], strict=True):
                result = pipe.generate(**with_paths(question), **settings)
                assert result.input_ids == expected["input_ids"]
                assert result.tokens == expected["tokens"], backend
                logprobs = [entry["logprob"] for entry in result.logprobs]
                np.testing.assert_allclose(
                    logprobs, expected["logprobs"], atol=3e-4, err_msg=backend
                )
                assert backend == "ort" or result.captured_steps == ANSWER_TOKENS - 1
    if "vision_config" in recipe.config:
        assert_transformer_encoders_run_on_native(package, name)


def assert_transformer_encoders_run_on_native(package, name):
    spec, options = read_package(package), EngineOptions(device="cpu", backend="native")
    encoders = spec.components.keys() & {"vision_encoder", "audio_encoder"}
    declined = {n for n in encoders if open_session(spec, spec.components[n], options).declined}
    assert "vision_encoder" in encoders
    assert declined == ({"vision_encoder"} if name.startswith("gemma3n") else set())  # a MobileNet


def test_every_family_has_a_recipe():
    tested = {recipe.config["model_type"] for recipe in RECIPES.values()}
    assert FAMILIES.keys() - tested <= {
        "qwen2",
        "idefics3",
        "whisper",
    }  # see support/conversions.py
