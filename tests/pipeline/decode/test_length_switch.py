"""LongRoPE: transformers' answers around the switch, however the requests are scheduled."""

import pytest

import greenroom
from greenroom.kernels.cpu.target import CpuTarget
from greenroom.pipeline.convert import convert
from support.families import RECIPES
from support.families.phi3 import SWITCH
from support.pipelines import stats, together
from support.recipes import ANSWER_TOKENS, read_record

NAME = "phi3-longrope"
ANSWERS = SHORT, CROSSING, LONG = read_record(NAME)["answers"]
GREEDY = {"temperature": 0, "ignore_eos": True, "logprobs": 0}


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    folder = tmp_path_factory.mktemp(NAME)
    convert(RECIPES[NAME].write(folder / "checkpoint", read_record(NAME)), folder / "package", NAME)
    return folder / "package"


def load(package, backend="native", **options):
    engine = {"in_process": True, "device": "cpu", "precision": "f32", "threads": 1}
    return greenroom.load(package, backend=backend, **engine, **options)


def request(answer, given=0):
    """With the answer's first tokens `given`."""
    prompt = answer["input_ids"] + answer["tokens"][:given]
    return {"input_ids": prompt, "max_tokens": ANSWER_TOKENS - given, **GREEDY}


def assert_is(result, answer, given=0):
    assert result.tokens == answer["tokens"][given:]
    logprobs = [entry["logprob"] for entry in result.logprobs]
    assert logprobs == pytest.approx(answer["logprobs"][given:], abs=3e-4)


def test_the_recorded_answers_lie_around_the_switch():
    short, crossing, long = (len(answer["input_ids"]) for answer in ANSWERS)
    assert short + ANSWER_TOKENS <= SWITCH < long
    assert crossing < SWITCH < crossing + ANSWER_TOKENS - 2


@pytest.mark.parametrize("how", ["native", "running ahead", "ort"])
@pytest.mark.parametrize(
    "options", [{"prefill_chunk": 7}, {"kv_pages": 5, "cache": False}], ids=str
)
async def test_requests_on_both_sides_share_steps(package, monkeypatch, how, options):
    monkeypatch.setattr(CpuTarget, "runs_ahead", how == "running ahead")
    answers = [CROSSING, SHORT, LONG, CROSSING, CROSSING, SHORT]
    with load(package, "ort" if how == "ort" else "native", **options) as pipe:
        for result, answer in zip(
            await together(pipe, map(request, answers)), answers, strict=True
        ):
            assert_is(result, answer)
        assert stats(pipe)["pages_held"] == 0


def test_a_prompt_may_end_anywhere_around_the_switch(package):
    with load(package, prefill_chunk=16) as pipe:
        for given in range(ANSWER_TOKENS):
            assert_is(pipe.generate(**request(CROSSING, given)), CROSSING, given)


def test_pages_are_shared_only_on_one_side(package):
    with load(package) as pipe:
        results = [pipe.generate(**request(answer)) for answer in (SHORT, LONG, SHORT, LONG)]
    assert [result.cached_tokens for result in results] == [0, 0, 32, 64]
