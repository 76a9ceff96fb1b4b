"""SmolVLM, SmolVLM2 and SmolLM2 against transformers' answers. Downloads 1.8 GB once."""

import json
from itertools import product
from pathlib import Path

import pytest

import greenroom
from support.pipelines import PICTURES
from support.real_models import package_or_skip

REFERENCES = Path(__file__).parents[1] / "reference"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def load(model, **options):
    return greenroom.load(package_or_skip(model), in_process=True, device="cpu", **options)


@pytest.mark.parametrize(
    ("name", "backend"),
    [*product(["smollm2", "smolvlm"], ["native", "ort"]), ("smolvlm2", "native")],
)
def test_f32_gives_transformers_tokens(name, backend):
    reference = json.loads((REFERENCES / f"{name}.json").read_text(encoding="utf-8"))
    with load(reference["model"], backend=backend, precision="f32") as pipe:
        for case in reference["cases"]:
            if backend == "ort" and len(case["input_ids"]) > 512:  # a photo in 13 tiles is slow
                continue
            media = {k: [PICTURES / file for file in case.get(k, [])] for k in ("images", "videos")}
            options = {"detail": case.get("detail"), "max_tokens": case["max_tokens"]}
            result = pipe.generate(case["prompt"], **media, **options)
            assert (result.input_ids, result.tokens) == (case["input_ids"], case["tokens"])


def test_capture_and_routing_change_no_token():
    question = {"images": [PICTURES / "cat.png"], "detail": "low", "max_tokens": 24}
    results = []
    for options in ({}, {"route_steps": True}, {"capture": False}):
        with load(SMOLVLM, backend="native", **options) as pipe:
            results.append(pipe.generate("Describe the animal.", **question))
    steps = len(results[0].tokens) - 1
    assert [result.tokens for result in results] == [results[0].tokens] * 3
    assert [result.captured_steps for result in results] == [steps, steps, 0]
