"""What vLLM's users send."""

import json

import openai
import pytest

from support.http_server import HELLO, IDS, NAME

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

END = IDS["<|im_end|>"]
SCHEMA = {"const": {"a": [1]}}
GBNF = 'root ::= "a" digit\ndigit ::= [7]'


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("json", SCHEMA, '{"a": [1]}'),
        ("json", '{"const": 5}', "5"),
        ("regex", "a{3}", "aaa"),
        ("choice", ['a|"b.\\ é\x7f'], 'a|"b.\\ é\x7f'),
        ("grammar", 'start: "x" "y"', "xy"),
        ("grammar", GBNF, "a7"),
    ],
)
def test_each_spelling_of_a_constraint_holds(coder, name, value, expected):
    for body in ({"structured_outputs": {name: value}}, {f"guided_{name}": value}):
        assert coder.chat(max_tokens=20, extra_body=body).choices[0].message.content == expected
    assert coder.complete("?", extra_body=body).choices[0].text == expected


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        ({"guided_regex": "a", "structured_outputs": {"choice": ["a"]}}, "only one of it and guid"),
        ({"guided_json": SCHEMA, "response_format": {"type": "json_object"}}, "only one of it"),
        ({"guided_json": "{"}, "guided_json: "),
        ({"guided_choice": []}, "guided_choice: "),
        ({"guided_grammar": "root ::= ("}, "the constraint is not valid"),
        ({"guided_grammar": 'root ::= "a"\n' * 257}, "the limits are 256 rules"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structured_outputs.structural_tag"),
        ({"guided_whitespace_pattern": " "}, "not supported"),
        ({"min_tokens": 9}, "more than the 8 of max_tokens"),
        ({"prompt_logprobs": 1, "stream": True}, "prompt_logprobs: in a stream"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "exclude each other"),
    ],
)
def test_what_cannot_be_done_is_refused(coder, body, problem):
    with pytest.raises(openai.BadRequestError, match=problem):
        coder.chat(extra_body=body)


def test_nothing_stops_an_answer_before_min_tokens(coder):
    least, biases = {"min_tokens": 5}, {str(END): 100, str(ord("a")): 50}
    answer = coder.chat(logit_bias=biases, extra_body=least)
    assert (answer.choices[0].message.content, answer.usage.completion_tokens) == ("aaaaa", 6)
    stopped = coder.complete("?", logit_bias={str(ord("a")): 100}, stop="a", extra_body=least)
    assert (stopped.choices[0].text, stopped.choices[0].finish_reason) == ("aaaaa", "stop")


def test_prompt_logprobs_are_those_of_an_echo(coder):
    chat = coder.chat(extra_body={"prompt_logprobs": 2})
    ids = coder.model.requests[-1].prompt.input_ids
    echo = coder.complete(
        ids, echo=True, logprobs=1, max_tokens=1, extra_body={"prompt_logprobs": 2}
    )
    [choice], (first, *places) = echo.choices, chat.prompt_logprobs
    assert first is None
    assert choice.prompt_logprobs == chat.prompt_logprobs
    own = [place[str(token)]["logprob"] for place, token in zip(places, ids[1:], strict=True)]
    assert own == choice.logprobs.token_logprobs[1:-1]
    for place, likeliest in zip(places, choice.logprobs.top_logprobs[1:], strict=False):
        ranks = {entry["rank"]: entry["logprob"] for entry in place.values()}
        assert max(likeliest.values()) == ranks[1] >= ranks[2]
        assert len(likeliest) <= 2


def test_tokenize_gives_the_ids_that_the_model_gets(coder):
    def post(path, **body):
        return coder.http.post(path, json={"model": NAME, **body}).json()

    text = "é<|im_end|>"
    found = post("/tokenize", prompt=text, return_token_strs=True)
    assert found["tokens"] == [*"é".encode(), END]
    assert (found["count"], found["token_strs"][-1]) == (3, "<|im_end|>")
    assert post("/detokenize", tokens=found["tokens"]) == {"prompt": text}

    chat = [{"role": "user", "content": text}]
    closed = post("/tokenize", messages=chat, add_generation_prompt=False)["tokens"]
    assert post("/detokenize", tokens=closed) == {"prompt": f"<|im_start|>user\n{text}<|im_end|>\n"}
    assert closed.count(END) == 1
    assert post("/tokenize", messages=chat, continue_final_message=True)["tokens"] == closed[:-2]
    coder.chat(chat)
    assert post("/tokenize", messages=chat)["tokens"] == coder.model.requests[-1].prompt.input_ids

    assert (
        "either prompt or messages"
        in post("/tokenize", prompt="", messages=HELLO)["error"]["message"]
    )
    assert "outside the vocabulary" in post("/detokenize", tokens=[10**6])["error"]["message"]


def test_the_tokenizer_and_the_context_are_told(coder):
    config = json.loads((coder.model.package / "tokenizer_config.json").read_text())
    told = coder.http.get("/tokenizer_info").json()
    assert all(told[key] == config[key] for key in ("eos_token", "chat_template"))
    assert coder.http.get("/tokenizer_info?model=other").status_code == 404
    [card] = coder.openai.models.list()
    assert (
        card.max_model_len
        == coder.http.post("/tokenize", json={"prompt": ""}).json()["max_model_len"]
    )
