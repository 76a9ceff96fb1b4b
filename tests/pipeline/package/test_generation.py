"""A package's own defaults for choosing tokens. The expected ones are transformers'."""

import pytest

import greenroom
from greenroom.pipeline.errors import ModelError
from greenroom.pipeline.package.reader import read_package
from support import layouts

ENGINE = {"in_process": True, "backend": "ort", "threads": 1, "kv_pages": 8}


def write(folder, **search):
    layouts.save(folder / "model.onnx", layouts.decoder())
    config = {"model": {"decoder": {"filename": "model.onnx"}}, "search": search}
    layouts.save_json(folder / "genai_config.json", config)
    return folder


def answer(folder, **options):
    with greenroom.load(folder, **ENGINE) as pipe:
        return pipe.generate(input_ids=[1, 2], seed=0, **options).tokens


@pytest.mark.parametrize(
    ("search", "defaults"),
    [
        ({"do_sample": True}, {"temperature": 1, "top_k": 50}),
        ({"do_sample": True, "top_k": 0, "top_p": 0.5}, {"temperature": 1, "top_p": 0.5}),
        ({"do_sample": True, "top_k": -1, "top_p": 0}, {"temperature": 1}),
        ({"temperature": 0.7, "top_k": 20}, {"temperature": 0, "top_k": 20}),
        ({}, {"temperature": 0}),
    ],
)
def test_defaults(tmp_path, search, defaults):
    assert read_package(write(tmp_path, **search)).generation == defaults


@pytest.mark.parametrize("samples", [False, True])
def test_a_top_k_of_one_is_greedy_until_a_request_has_a_temperature(tmp_path, samples):
    greedy = layouts.digits([1, 2], 16)
    plain = answer(write(tmp_path / "plain"), max_tokens=16, temperature=1.5)
    folder = write(tmp_path / "one", do_sample=samples, top_k=1, top_p=0.001)
    assert answer(folder, max_tokens=16) == greedy
    assert answer(folder, max_tokens=16, temperature=1.5) == plain != greedy


def test_lengths_and_suppressed_tokens(tmp_path):
    others = [token for token in range(12) if token not in (3, 8)]
    write(tmp_path, max_new_tokens=2, suppress_tokens=others, begin_suppress_tokens=[3])
    assert answer(tmp_path) == [8, 3]  # of the two, 3 is the nearer to 1 + 2 + 8


@pytest.mark.parametrize(
    "search", [{"num_beams": 4}, {"no_repeat_ngram_size": 3}, {"typical_p": 0.2}, {"top_p": 1.5}]
)
def test_what_would_be_ignored_is_refused_by_name(tmp_path, search):
    with pytest.raises(ModelError, match=next(iter(search))):
        read_package(write(tmp_path, **search))


def test_the_key_of_a_batch_is_what_format_1_had(tmp_path):
    spec = read_package(write(tmp_path, do_sample=True, top_p=0, max_new_tokens=9))
    assert repr(sorted(spec.stated_generation.items())) == "[('temperature', 1.0), ('top_p', 0.0)]"
