"""Thinking at the doors other than HTTP."""

import json
import shutil

import pytest

import greenroom
from support.adapters import linear_modules, write_adapter

FLAGS = ["--in-process", "--threads", 1, "--device", "cpu", "--max-tokens", 6]
OFF = '{"enable_thinking": false}'


@pytest.fixture(scope="module")
def package(thinker_package, tmp_path_factory):
    """Its template opens the thought, which the model is too short of tokens to close."""
    folder = shutil.copytree(thinker_package, tmp_path_factory.mktemp("open") / "package")
    template = folder / "chat_template.jinja"
    template.write_text(template.read_text() + "{{ '<think>' if enable_thinking is not false }}")
    return folder


@pytest.fixture(scope="module")
def expected(package):
    """The thought and, with thinking off, the answer: both as texts that no reader has parted."""
    with greenroom.load(package, in_process=True, threads=1, device="cpu") as pipe:
        thought, answer = (
            pipe.generate(
                "Hi", max_tokens=6, keep_special_tokens=True, template_options=options
            ).text
            for options in ({}, json.loads(OFF))
        )
        *_, last = pieces = list(pipe.stream("Hi", max_tokens=6))
    assert thought
    assert "".join(piece.reasoning for piece in pieces) == last.result.reasoning == thought
    assert last.result.text == ""
    return thought, answer


def test_run_and_chat_keep_thoughts_off_standard_output(cli, package, expected):
    thought, answer = expected
    status, out, err = cli("run", package, "Hi", *FLAGS)
    assert (status, out, err.partition("\n[")[0]) == (0, "", thought)
    status, out, _ = cli("chat", package, "--template-options", OFF, *FLAGS, typed="Hi\n")
    assert (status, out) == (0, f"{answer}\n")
    status, _, err = cli("run", package, "Hi", "--template-options", "[]")
    assert status == 2
    assert "JSON object" in err


def test_a_batch_has_a_column_for_them(cli, package, expected, tmp_path):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text('{"prompt": "Hi"}')
    for _ in ("from the model", "from the saved progress"):
        assert cli("batch", package, source, output, *FLAGS)[0] == 0
        row = json.loads(output.read_text())
        assert (row["reasoning"], row["text"]) == (expected[0], "")


def test_a_job_gets_the_template_options(cli, package, expected, tmp_path, monkeypatch):
    source, output, commands = tmp_path / "in.jsonl", tmp_path / "out.jsonl", []
    source.write_text('{"prompt": "Hi"}')

    def run_job(url, command, files, pip):
        (tmp_path / "config.json").write_text(files["config.json"])
        commands.append(command)
        return 0

    monkeypatch.setattr("greenroom.cluster.jobs.run_job", run_job)
    monkeypatch.chdir(tmp_path)
    cli("batch", package, source, output, "--template-options", OFF, "--submit", "ray", *FLAGS)
    assert cli(*commands[0])[0] == 0
    assert json.loads(output.read_text())["text"] == expected[1]


def test_a_batch_keeps_the_thoughts_of_an_adapter(cli, coder_package, package, tmp_path):
    modules = linear_modules(coder_package.parent / "checkpoint")
    config = {"r": 2, "lora_alpha": 2, "base_model_name_or_path": str(coder_package)}
    adapter = write_adapter(tmp_path / "adapter", modules, config)
    shutil.copy(package / "chat_template.jinja", adapter)
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text('{"prompt": "Hi"}')
    assert cli("batch", adapter, source, output, *FLAGS)[0] == 0
    assert json.loads(output.read_text())["reasoning"]


def test_a_batchs_template_options_reach_openais_bodies(cli, package, expected, tmp_path):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    body = {"messages": [{"role": "user", "content": "Hi"}], "chat_template_kwargs": {"own": 1}}
    source.write_text(json.dumps({"custom_id": "1", "url": "/v1/chat/completions", "body": body}))
    assert cli("batch", package, source, output, "--template-options", OFF, *FLAGS)[0] == 0
    [choice] = json.loads(output.read_text())["response"]["body"]["choices"]
    assert choice["message"]["content"] == expected[1]
