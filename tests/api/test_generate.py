"""The Python API on tiny models."""

import asyncio
import json
import re
import shutil

import jsonschema
import numpy as np
import pytest
import yaml

import greenroom
from greenroom import GreenroomError, InputError
from support import plain_ort
from support.checkpoints import TOKEN_IDS
from support.pipelines import eventually, is_idle, noise, stats, token_ids

EXACT = {"device": "cpu", "precision": "f32"}
IMAGE = TOKEN_IDS["<image>"]
PICTURED = {
    "input_ids": [5, *[IMAGE] * 8, *token_ids(0, 30)],
    "tensors": {
        "vision_encoder.pixel_values": noise(0, 64, 32).reshape(2, 3, 32, 32) / np.float32(255)
    },
}


@pytest.fixture(scope="module")
def pipe(tiny_vlm):
    with greenroom.load(tiny_vlm, in_process=True, **EXACT) as pipe:
        yield pipe


@pytest.mark.parametrize(
    ("options", "captured"),
    [
        ({}, 39),
        ({"route_steps": True}, 39),
        ({"capture": False}, 0),
        ({"backend": "ort"}, 0),
        ({"backend": "ort", "route_steps": True}, 0),
        ({"prefill_chunk": 3, "threads": 3}, 39),
    ],
    ids=str,
)
def test_every_way_gives_plain_onnx_runtimes_tokens(tiny_vlm, options, captured):
    with greenroom.load(tiny_vlm, in_process=True, **EXACT, **options) as pipe:
        result = pipe.generate(**PICTURED, max_tokens=40)
        assert stats(pipe, "embedding")["runs"] == (40 if "route_steps" in options else 1)
    assert result.tokens == plain_ort.greedy(
        tiny_vlm, PICTURED["input_ids"], 40, PICTURED["tensors"]
    )
    assert (result.captured_steps, result.eager_steps) == (captured, 39 - captured)
    assert (result.backend, result.finish_reason) == (options.get("backend", "native"), "length")


def test_a_text_prompt_never_touches_the_vision_actor(pipe, tiny_vlm):
    before = stats(pipe, "vision_encoder")
    result = pipe.generate("hello", max_tokens=5)
    assert result.tokens == plain_ort.greedy(tiny_vlm, result.input_ids, 5)
    assert stats(pipe, "vision_encoder") == before


def test_a_stream_shows_progress_and_joins_to_the_result(pipe):
    pieces = list(pipe.stream("hi", images=[noise(1), noise(2, 8)], max_tokens=60))
    result = pieces[-1].result
    assert [p.progress for p in pieces if p.progress] == [(done, 8) for done in range(9)]
    assert [token for piece in pieces for token in piece.tokens] == result.tokens
    assert "".join(piece.text for piece in pieces) == result.text
    assert result.text == pipe._driver.builder.tokenizer.compiled.decode(result.tokens)


def test_messages_may_hold_their_pictures(pipe):
    parts = [{"type": "image", "image": noise(3)}, {"type": "text", "text": "hi"}]
    in_message = pipe.generate([{"role": "user", "content": parts}], max_tokens=8)
    assert in_message.tokens == pipe.generate("hi", images=[noise(3)], max_tokens=8).tokens
    assert "image" in parts[0]


def test_an_answer_ends_at_a_stop_token_a_stop_string_or_the_context(pipe):
    eos = TOKEN_IDS["<end_of_utterance>"]
    ended = pipe.generate("a", logit_bias={eos: 100})
    assert (ended.tokens, ended.text, ended.finish_reason) == ([eos], "", "stop")
    shown = pipe.generate(
        "a", logit_bias={eos: 100}, ignore_eos=True, keep_special_tokens=True, max_tokens=2
    )
    assert shown.text == "<end_of_utterance>" * 2

    cut = pipe.generate("a", regex="x{5}(yz){100}", stop="xyz")
    assert (cut.text, len(cut.tokens), cut.captured_steps, cut.finish_reason) == (
        "xxxx",
        7,
        6,
        "stop",
    )
    assert pipe.generate("a", regex="xy{9}", stop_tokens=[ord("y")]).text == "x"

    full = pipe.generate(input_ids=token_ids(1, 500))
    assert (len(full.tokens), full.finish_reason) == (12, "length")


def test_a_seed_repeats_and_logprobs_change_nothing(pipe):
    options = {"temperature": 1.0, "max_tokens": 12}
    answers = pipe.generate("a", n=3, seed=5, **options)
    assert len({tuple(answer.tokens) for answer in answers}) == 3
    again = pipe.generate("a", seed=6, logprobs=2, **options)
    assert again.tokens == answers[1].tokens == [entry["token"] for entry in again.logprobs]
    assert pipe.generate("a", **options).tokens != pipe.generate("a", **options).tokens


def test_the_models_own_defaults_apply_unless_overridden(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "package")
    manifest = yaml.safe_load((folder / "inference_metadata.yaml").read_text())
    manifest["generation"] = {"do_sample": True, "temperature": 2.0, "top_k": 5}
    (folder / "inference_metadata.yaml").write_text(yaml.safe_dump(manifest))
    with greenroom.load(folder, in_process=True, **EXACT) as pipe:
        default, spelt_out, greedy = (
            pipe.generate(input_ids=[1], max_tokens=20, seed=1, **options).tokens
            for options in ({}, {"temperature": 2, "top_k": 5}, {"temperature": 0})
        )
    assert default == spelt_out != greedy == plain_ort.greedy(tiny_llama, [1], 20)


def test_sampled_answers_obey_a_json_schema(pipe):
    properties = {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 0, "maximum": 130},
        "tags": {"type": "array", "items": {"enum": ["a", "é"]}, "maxItems": 3},
    }
    schema = {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }
    answers = pipe.generate("a", n=100, json_schema=schema, temperature=1.5, seed=0, max_tokens=200)
    assert len({answer.text for answer in answers}) > 90
    for answer in answers:
        assert answer.finish_reason == "stop"
        jsonschema.validate(json.loads(answer.text), schema)


@pytest.mark.parametrize(
    "constraint",
    [{"regex": r"[0-9]{3}-(yes|no)"}, {"grammar": 'start: /[0-9]{3}/ "-" ("yes" | "no")'}],
)
def test_answers_obey_a_regex_or_a_grammar(pipe, constraint):
    for answer in pipe.generate("a", n=5, temperature=1, seed=0, **constraint):
        assert re.fullmatch(r"[0-9]{3}-(yes|no)", answer.text)


def test_a_constraint_may_spell_out_a_special_token(pipe):
    assert pipe.generate("a", json_schema={"const": "<image>"}).text == '"<image>"'
    assert pipe.generate("a", regex="<global-img>x").text == "<global-img>x"


def test_a_fork_is_refused_and_does_not_hang(pipe, monkeypatch):
    monkeypatch.setattr("os.getpid", lambda: -1)
    with pytest.raises(GreenroomError, match="after a fork"):
        pipe.generate("a")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"logit_bias": {99999: 1}}, "99999 is outside the vocabulary"),
        ({"temperature": float("nan")}, "temperature"),
        ({"temperature": -1}, "temperature"),
        ({"top_p": 0}, "top_p"),
        ({"max_tokens": -3}, "max_tokens"),
        ({"n": 0}, "n: "),
        ({"stop": [""]}, "stop"),
        ({"temprature": 1}, "temprature: unknown option"),
        ({"prompt_logprobs": 1}, "use `stream`"),
        ({"regex": "("}, "constraint is not valid"),
        ({"json_schema": {"type": "nonsense"}}, "constraint is not valid"),
        ({"json_schema": json.loads('{"not":' * 70 + "{}" + "}" * 70)}, "nested more than 64"),
        ({"images": "cat.png"}, "must be a list"),
        ({"images": ["missing.png"]}, "missing.png: No such file"),
        ({"prompt": "x" * 600}, "618 tokens, but the context holds 512"),
        ({"prompt": None, "input_ids": [-1]}, "outside the vocabulary"),
        ({"prompt": None, "input_ids": [IMAGE]}, "placeholders, but no image"),
        ({"tensors": {"nobody.x": [1]}}, "no input 'nobody.x'"),
        (
            {"tensors": {"vision_encoder.pixel_values": np.zeros((1, 3))}},
            r"float32\[\?, 3, 32, 32\]",
        ),
        ({**PICTURED, "prompt": None, "input_ids": [IMAGE] * 9}, "9 image placeholders for 8 rows"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_bad_request_is_refused_and_no_other_notices(pipe, tiny_vlm, options, cause):
    good = asyncio.create_task(pipe.agenerate(input_ids=[1, 2], max_tokens=30))
    with pytest.raises(InputError, match=cause):
        await pipe.agenerate(**{"prompt": "a"} | options)
    assert (await good).tokens == plain_ort.greedy(tiny_vlm, [1, 2], 30)


def test_a_tiny_temperature_is_greedy(pipe, tiny_vlm):
    result = pipe.generate(input_ids=[1, 2], max_tokens=9, temperature=1e-9, top_p=0.9)
    assert result.tokens == plain_ort.greedy(tiny_vlm, [1, 2], 9)


def test_a_text_model_refuses_a_picture(tiny_llama):
    with (
        greenroom.load(tiny_llama, in_process=True) as pipe,
        pytest.raises(InputError, match="no vision"),
    ):
        pipe.generate("a", images=[noise(0)])


def test_closing_a_stream_frees_its_work_and_closing_the_pipeline_ends_its_streams(tiny_vlm):
    with greenroom.load(tiny_vlm, in_process=True, route_steps=True, **EXACT) as pipe:
        abandoned = pipe.stream("a", n=100)  # more than a batch, so some are still queued
        next(abandoned)
        abandoned.close()
        eventually(lambda: is_idle(pipe))
        assert stats(pipe, "embedding")["runs"] < 10_000  # of 49,000 for the whole answers
        interrupted = pipe.stream("a", n=100)
        next(interrupted)
    with pytest.raises(GreenroomError, match="closed"):
        list(interrupted)
    with pytest.raises(GreenroomError, match="closed"):
        pipe.generate("a")
