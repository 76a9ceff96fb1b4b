"""Adapters at each door, and in what outlives a request. Tokens are those of PEFT."""

import json

import pytest

import greenroom
from greenroom import InputError
from greenroom.serve import in_process
from greenroom.serve.config import ServiceConfig
from greenroom.serve.lineup import Lineup
from support.adapters import ASKED, ENGINE, PROMPT, recorded, write_adapters
from support.batches import read_jsonl, write_jsonl
from support.clusters import free_port
from support.http_server import HELLO, NAME
from support.services import Service

MODULES, ANSWERS = recorded("llama").values()
TOKENS = {name or None: answer["tokens"] for name, answer in ANSWERS.items()}
LOCAL = ["--in-process", "--device=cpu", "--precision=f32", "--threads=1", "--max-tokens=6"]


@pytest.fixture(scope="module")
def adapters(tmp_path_factory):
    return write_adapters(tmp_path_factory.mktemp("adapters"), MODULES)


@pytest.fixture(scope="module")
def flags(adapters):
    return [f"--adapter={name}={folder}" for name, folder in adapters.items()]


@pytest.fixture(scope="module")
def pipe(tiny_llama, adapters):
    with greenroom.load(tiny_llama, adapters=adapters, **ENGINE) as pipe:
        yield pipe


@pytest.fixture(scope="module")
def texts(pipe):
    """The answers to "Hello", which all differ."""
    texts = {name: pipe.generate("Hello", adapter=name, max_tokens=6).text for name in TOKENS}
    assert len(set(texts.values())) == 3
    return texts


def test_a_prefix_is_found_only_under_its_own_adapter(pipe):
    for cached in (0, 32):
        for name, tokens in TOKENS.items():
            result = pipe.generate(adapter=name, **ASKED)
            assert (result.tokens, result.cached_tokens) == (tokens, cached)


@pytest.mark.parametrize("name", ["hole", 1, ["whole"]])
def test_an_unknown_one_is_refused_with_the_known(pipe, name):
    with pytest.raises(InputError, match="there are: mixed, whole"):
        pipe.generate("Hello", adapter=name)


def test_drafts_are_checked_under_the_adapter(tiny_llama, adapters):
    engine = ENGINE | {"speculate": "auto", "draft": tiny_llama}
    asked = {"regex": "(the heir: [0-9]{2}, ){9}", "adapter": "whole", "logprobs": 1}
    results = []
    for options in (engine, ENGINE):
        with greenroom.load(tiny_llama, adapters=adapters, **options) as pipe:
            results.append(pipe.generate("Who?", **asked))
    assert results[0].accepted_tokens and results[0].logprobs == results[1].logprobs


def test_stages_each_hold_their_layers_part(tiny_llama, adapters, pipe):
    with greenroom.load(tiny_llama, adapters=adapters, stages=2, **ENGINE) as staged:
        for name in TOKENS:
            found, whole = (
                p.generate("Who?", adapter=name, max_tokens=6, logprobs=1) for p in (staged, pipe)
            )
            assert found.logprobs == whole.logprobs


def test_run_and_chat(cli, tiny_llama, flags, texts):
    def run(*own):
        ids = ",".join(map(str, PROMPT))
        return cli("run", tiny_llama, f"--input-ids={ids}", "--json", "--ignore-eos", *LOCAL, *own)

    assert json.loads(run(flags[0])[1])["tokens"] == TOKENS["whole"]
    assert json.loads(run(*flags, "--adapter=mixed")[1])["tokens"] == TOKENS["mixed"]
    for own, problem in (
        (flags, "say which adapter"),
        (["--adapter=whole"], "no adapter 'whole'"),
        (["--adapter=a=x", "--adapter=a=y"], "two are named 'a'"),
    ):
        code, _, err = run(*own)
        assert code == 2 and problem in err
    code, out, _ = cli("chat", tiny_llama, flags[1], *LOCAL, typed="Hello\n")
    assert (code, out) == (0, cli("run", tiny_llama, "Hello", flags[1], *LOCAL)[1])
    assert out != cli("run", tiny_llama, "Hello", *LOCAL)[1]


def test_a_batch_names_them_by_flag_column_or_model(cli, tiny_llama, flags, texts, tmp_path):
    def batch(rows, *own):
        source, output = write_jsonl(tmp_path / "in.jsonl", rows), tmp_path / f"{len(rows)}.jsonl"
        cli("batch", tiny_llama, source, output, *LOCAL, *own)
        return read_jsonl(output)

    assert batch([{"prompt": "Hello"}], flags[0])[0]["text"] == texts["whole"]
    rows = batch([{"prompt": "Hello", "Adapter": name} for name in (*texts, "hole")], *flags)
    assert [row["text"] for row in rows[:3]] == list(texts.values())
    assert "no adapter 'hole'" in rows[3]["error"]

    line = {"method": "POST", "url": "/v1/chat/completions"}
    models = ["mixed", tiny_llama.name, "hole"]
    bodies = [{"custom_id": m, "body": {"model": m, "messages": HELLO}, **line} for m in models]
    *answered, refused = batch(bodies, *flags)
    found = [row["response"]["body"]["choices"][0]["message"]["content"] for row in answered]
    assert found == [texts["mixed"], texts[None]]
    assert "no model 'hole'" in json.dumps(refused)


def test_a_batch_does_not_go_on_with_another_adapter(cli, tiny_llama, adapters, tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", [{"prompt": "Hello"}, {"prompt": []}])
    command = "batch", tiny_llama, source, tmp_path / "out.jsonl", *LOCAL
    assert cli(*command, f"--adapter=a={adapters['whole']}")[0] == 3
    assert "1 of them earlier" in cli(*command, f"--adapter=a={adapters['whole']}")[2]
    code, _, err = cli(*command, f"--adapter=a={adapters['mixed']}")
    assert code == 2 and "model" in err


def test_over_http_each_is_a_model(tiny_llama, adapters, texts):
    config = ServiceConfig.resolve(model=tiny_llama, served_name=NAME, adapters=adapters, **ENGINE)
    server = Service(f"http://127.0.0.1:{(port := free_port())}")
    with in_process.running(config, Lineup.of(config.models), port), server.http:
        client = server.openai
        assert {each.id for each in client.models.list()} == {NAME, *adapters}
        for name, text in texts.items():
            asked = {"model": name or NAME, "max_tokens": 6, "temperature": 0}
            chat = client.chat.completions.create(messages=HELLO, **asked)
            assert (chat.model, chat.choices[0].message.content) == (name or NAME, text)
            scores = client.completions.create(prompt=PROMPT, logprobs=0, **asked).choices[0]
            expected = ANSWERS[name or ""]["logprobs"]
            assert scores.logprobs.token_logprobs == pytest.approx(expected, abs=3e-4)
            assert server.metric("generated_tokens_total", model=name or NAME) == 12


def test_a_server_refuses_one_that_has_a_models_name():
    with pytest.raises(InputError, match="two models are called 'm'"):
        ServiceConfig.resolve(model="m", adapters=["m=folder"])
