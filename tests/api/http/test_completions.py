"""Text completions through the official client, against plain ONNX Runtime."""

import numpy as np
import openai
import pytest
from openai.types import Completion

from support import plain_ort
from support.http_server import IDS

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the endpoint is, in the client

ENDLESS = {"extra_body": {"ignore_eos": True}}
PROMPT = "Zürich"  # the tiny tokenizer spells it byte by byte
PROMPT_IDS = list(PROMPT.encode())


def test_a_text_and_its_ids_get_the_models_own_16_tokens(coder):
    expected = plain_ort.greedy(coder.model.package, PROMPT_IDS, 16)
    text = coder.model.driver.builder.tokenizer.compiled.decode(expected)
    for prompt in (PROMPT, PROMPT_IDS, [PROMPT], [PROMPT_IDS]):
        answer = coder.complete(prompt, **ENDLESS)
        Completion.model_validate(answer.to_dict())
        assert [(c.text, c.finish_reason) for c in answer.choices] == [(text, "length")]


def test_each_prompt_has_n_choices_in_order(coder):
    settings = {"n": 2, "seed": 1, "temperature": 1, "echo": True, "max_tokens": 5, **ENDLESS}
    answer = coder.complete(["a", "bc"], **settings)
    alone = [c.text for prompt in ("a", "bc") for c in coder.complete(prompt, **settings).choices]
    assert [(choice.index, choice.text) for choice in answer.choices] == list(enumerate(alone))
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (3, 20)

    chunks = [chunk.choices[0] for chunk in coder.complete(["a", "bc"], stream=True, **settings)]
    assert ["".join(c.text for c in chunks if c.index == i) for i in range(4)] == alone


@pytest.mark.parametrize("prompt", [PROMPT, PROMPT_IDS])
def test_an_echo_scores_the_prompt(coder, prompt):
    logits = plain_ort.Model(coder.model.package).step(PROMPT_IDS)
    expected = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    answer = coder.complete(prompt, echo=True, logprobs=2, max_tokens=0)
    [choice] = answer.choices
    assert (choice.text, choice.finish_reason) == (PROMPT, "length")
    assert answer.usage.completion_tokens == 0

    found = choice.logprobs
    assert found.tokens == ["Z", "\\xc3", "\\xbc", "r", "i", "c", "h"]
    assert found.text_offset == [0, 1, 1, 2, 3, 4, 5]
    assert (found.token_logprobs[0], found.top_logprobs[0]) == (None, None)
    chosen = expected[range(6), PROMPT_IDS[1:]]
    assert found.token_logprobs[1:] == pytest.approx(chosen, abs=1e-3)
    best = [max(top.values()) for top in found.top_logprobs[1:]]
    assert best == pytest.approx(expected[:-1].max(axis=1), abs=1e-3)


def test_an_answers_logprobs_follow_the_prompts(coder):
    with coder.model.saying("!?"):
        echoed = coder.complete("ab", echo=True, logprobs=0).choices[0]
        alone = coder.complete("ab", logprobs=0).choices[0]
    assert (echoed.text, alone.text) == ("ab!?", "!?")
    assert (echoed.logprobs.tokens, echoed.logprobs.text_offset) == ([*"ab!?"], [0, 1, 2, 3])
    assert alone.logprobs.text_offset == [2, 3]
    assert alone.logprobs.token_logprobs == echoed.logprobs.token_logprobs[2:]


def test_a_suffix_asks_for_the_middle(coder):
    answer = coder.complete("f(", suffix=")", logit_bias={str(IDS["<|endoftext|>"]): 100})
    first, second, third = (IDS[f"<|fim_{part}|>"] for part in ("prefix", "suffix", "middle"))
    assert coder.model.requests[-1].prompt.input_ids == [first, *b"f(", second, *b")", third]
    assert (answer.choices[0].finish_reason, answer.usage.completion_tokens) == ("stop", 1)


def test_a_templated_prompt_has_its_control_tokens_and_its_offsets(coder):
    prompt = "<|im_start|>a<|im_end|>b"
    [choice] = coder.complete(prompt, echo=True, logprobs=0, max_tokens=0).choices
    expected = [IDS["<|im_start|>"], *b"a", IDS["<|im_end|>"], *b"b"]
    assert coder.model.requests[-1].prompt.input_ids == expected
    assert (choice.text, choice.logprobs.text_offset) == (prompt, [0, 12, 13, 23])


def test_a_placeholder_and_a_suffix_stay_text(coder, vlm):
    vlm.complete("<|im_start|><image>", max_tokens=1)
    assert vlm.model.requests[-1].prompt.input_ids == [IDS["<|im_start|>"], *b"<image>"]
    coder.complete("<|im_end|>", suffix="<|fim_middle|>")
    ids = coder.model.requests[-1].prompt.input_ids
    assert (ids.count(IDS["<|im_end|>"]), ids.count(IDS["<|fim_middle|>"])) == (1, 1)


@pytest.mark.parametrize(
    ("prompt", "parameters", "problem"),
    [
        ("a", {"suffix": "b"}, "no fill-in-the-middle tokens"),
        ("a", {"best_of": 3}, "best_of"),
        ("", {}, "no tokens"),
        ([], {}, "at least 1"),
        ([1, 9999], {}, "outside the vocabulary"),
        ([[1], "a"], {}, "prompt"),
        (["a"] * 65, {"n": 2}, "130 answers; the limit is 128"),
        (["a", "b" * 600], {}, "the context holds 512"),
    ],
)
def test_what_cannot_be_completed_is_refused(vlm, prompt, parameters, problem):
    with pytest.raises(openai.BadRequestError, match=problem):
        vlm.complete(prompt, **parameters)
