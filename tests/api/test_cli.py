import importlib.metadata
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

import greenroom
from greenroom.cli.doctor import clashes
from greenroom.kernels.capture import CaptureError
from greenroom.kernels.cpu import abi
from greenroom.kernels.cpu.target import CpuExecutor
from greenroom.pipe import Pipeline
from support import plain_ort
from support.checkpoints import TOKEN_IDS, write_llama
from support.pipelines import PICTURES, write_document
from support.toy_decoder import Toy
from support.videos import lossless

LOCAL = ["--in-process", "--device", "cpu", "--precision", "f32"]


def test_run_streams_the_answer_and_ends_with_one_line(cli, tiny_vlm):
    code, out, err = cli(
        "run", tiny_vlm, "hi", "--image", PICTURES / "cat.png", "--regex", "xyz", *LOCAL
    )
    assert (code, out) == (0, "xyz\n")
    assert err.startswith("[native on cpu, 2 captured steps, first token in ")
    assert err.endswith(" tokens/s]\n")


def test_a_dash_reads_the_prompt_from_standard_input(cli, tiny_llama):
    def prompt_of(argument):
        out = cli("run", tiny_llama, argument, "--max-tokens", 1, "--json", *LOCAL, typed="é?")[1]
        return json.loads(out)["input_ids"]

    assert prompt_of("-") == prompt_of("é?")


def test_run_takes_ids_and_tensors_and_prints_json(cli, tiny_vlm, tmp_path):
    ids, tensors = (
        [3, *[TOKEN_IDS["<image>"]] * 4],
        {"vision_encoder.pixel_values": np.ones((1, 3, 32, 32), "f4")},
    )
    np.savez(tmp_path / "t.npz", **tensors)
    given = ["--input-ids", ",".join(map(str, ids)), "--tensors", tmp_path / "t.npz"]
    _, out, _ = cli("run", tiny_vlm, *given, "--max-tokens", 4, "--no-capture", "--json", *LOCAL)
    result = json.loads(out)
    assert (result["tokens"], result["eager_steps"]) == (
        plain_ort.greedy(tiny_vlm, ids, 4, tensors),
        3,
    )
    assert list(result) == [
        *("text", "reasoning", "tokens", "input_ids", "finish_reason", "backend", "device"),
        "captured_steps",
        *("eager_steps", "cached_tokens", "drafted_tokens", "accepted_tokens", "first_token_s"),
        *("decode_tok_s", "logprobs", "fingerprint"),
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_flags_win_over_a_config_file(cli, tiny_llama, tmp_path, encoding):
    (config := tmp_path / "c.yaml").write_text("backend: ort\r\nin-process: true\r\n", encoding)
    command = ["run", tiny_llama, "a", "--max-tokens", 1, "--config", config]
    assert "[ort " in cli(*command)[2]
    assert "[native " in cli(*command, "--backend", "native")[2]


def test_each_mistake_is_one_line_and_exit_2(cli, tiny_vlm, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    broken = shutil.copytree(tiny_vlm, tmp_path / "broken")
    (broken / "weights.data").write_bytes(b"short")
    mistakes = {
        "nope.png: No such file": [tiny_vlm, "a", "--image", "nope.png"],
        "unknown model": ["nobody/nothing", "a"],
        "unsupported architecture 'mamba'": [write_llama(tmp_path / "m", model_type="mamba"), "a"],
        "truncated": [broken, "a"],
        "618 tokens, but the context holds 512": [tiny_vlm, "x" * 600],
        "pool holds 32": [tiny_vlm, "x" * 60, "--kv-pages", 1, *LOCAL],
        "nothing to answer": [tiny_vlm],
        "integers": [tiny_vlm, "--input-ids", "a,b"],
        "as an .npz": [tiny_vlm, "a", "--tensors", PICTURES / "cat.png"],
        "threads": [tiny_vlm, "a", "--threads", 0],
        "--max-tokens": [tiny_vlm, "a", "--max-tokens", "many"],
    }
    for cause, arguments in mistakes.items():
        code, out, err = cli("run", *arguments)
        assert (code, out, err.count("\n")) == (2, "", 1), err
        assert cause in err


def test_pull_writes_a_package_that_plain_onnx_runtime_runs(cli, tmp_path, tiny_llama):
    command = ["pull", write_llama(tmp_path / "checkpoint"), "--output", tmp_path / "out"]
    assert cli(*command)[:2] == (0, f"{tmp_path / 'out'}\n")
    assert plain_ort.greedy(tmp_path / "out", [1], 4) == plain_ort.greedy(tiny_llama, [1], 4)
    assert cli(*command)[0] == 2


def test_inspect_shows_back_ends_reasons_and_edges(cli, tiny_vlm):
    code, out, _ = cli("inspect", tiny_vlm, "--device", "cpu")
    _, memory, vision, embedding, decoder, edges = out.split("\n\n")
    assert code == 0
    assert [line.split()[0] for line in memory.splitlines()[2:]] == ["f32", "auto", "int8", "int4"]
    assert "native on cpu" in vision
    assert "native on cpu" in embedding
    assert "captured" in decoder
    assert "embedding.inputs_embeds -> decoder.inputs_embeds" in edges


def test_inspect_places_a_model_from_its_config_alone(cli, tmp_path):
    config = {"model_type": "llama", "num_hidden_layers": 32, "intermediate_size": 11008}
    (tmp_path / "config.json").write_text(json.dumps(config))  # Llama 2's 6.74 billion weights
    code, out, _ = cli("inspect", tmp_path, "--cards", "2 x 8GB")
    rows = {line.split()[0]: " ".join(line.split()[1:]) for line in out.splitlines() if line}
    assert code == 0
    assert rows["auto"].startswith("12.6 GiB 512.0 KiB")
    assert rows["auto"].endswith("2 stages, 1 copy; too tight to be sure that it loads")
    assert rows["int4"].endswith("1 stage, 2 copies")
    assert "layers 1 to 16" in out and "layers 17 to 32" in out
    assert "--precision int4 would fit" in cli("inspect", tmp_path, "--cards", "6")[1]
    assert cli("inspect", tmp_path, "--cards", "0x24")[0] == 2


@pytest.mark.parametrize(
    ("family", "quantization", "precisions"),
    [
        ("gpt_oss", {"quant_method": "mxfp4"}, ["int8"]),
        ("llama", {"quant_method": "AWQ", "w_bit": 4}, ["int4"]),
        ("llama", {"quant_method": "gptq", "bits": 8}, ["int8"]),
        ("llama", {"quant_method": "fp8"}, ["int8", "int4"]),
    ],
)
def test_inspect_offers_only_the_sizes_that_codes_can_take(
    cli, tmp_path, family, quantization, precisions
):
    config = {"model_type": family, "num_hidden_layers": 2, "quantization_config": quantization}
    (tmp_path / "config.json").write_text(json.dumps(config))
    _, out, _ = cli("inspect", tmp_path, "--cards", 24, "--precision", "int4")
    _, table, layout = out.split("\n\n")
    assert [line.split()[0] for line in table.splitlines()[2:]] == precisions
    assert layout.startswith(f"at {precisions[-1]},")


def test_inspect_does_not_load_on_one_gpu_what_needs_two(cli, tiny_llama, monkeypatch):
    monkeypatch.setattr("greenroom.kernels.cuda.probe.card_sizes", lambda: [24 << 30] * 2)
    assert "in 2 stages (not loaded here)" in cli("inspect", tiny_llama, "--stages", 2)[1]


@pytest.mark.parametrize("command", ["serve", "run"])
def test_tensor_parallelism_is_answered_with_stages(cli, tiny_llama, tmp_path, command):
    (config := tmp_path / "config.yaml").write_text("tensor-parallel-size: 2")
    for flags in (["--tensor-parallel-size", 2], ["--config", config]):
        code, _, err = cli(command, tiny_llama, *["hi"] * (command == "run"), *flags)
        assert code == 2 and "--stages N" in err


def test_inspect_says_why_a_graph_is_declined(cli, tmp_path):
    _, out, _ = cli("inspect", Toy(concat_kv=True).write(tmp_path), "--device", "cpu")
    assert "ort on cpu" in out
    assert "declined" in out


def test_bench_puts_each_figure_beside_its_ceiling(cli, tiny_vlm):
    arguments = ["bench", tiny_vlm, *LOCAL, "--rounds", 1, "--max-context", 200]
    code, out, _ = cli(*arguments, "--image", PICTURES / "cat.png", "--json")
    figures = {figure["name"]: figure for figure in json.loads(out)["figures"]}
    assert code == 0
    assert figures.pop("first token about the picture")["value"] > 0
    assert figures.pop("prose, with speculation")["value"] > 0
    assert figures.pop("prose: drafted")["value"] >= figures.pop("prose: accepted")["value"]
    assert list(figures) == [
        "prefill of 199 tokens",
        "decode of 100 tokens after 16",
        "decode of 100 tokens after 100",
        "8 streams of 100 tokens, in all",
        "first token after 32",
        "peak memory, driver",
    ]
    assert all(figure["value"] > 0 < figure["ceiling"] for figure in figures.values())


def test_bench_has_no_ceiling_for_a_graph_that_it_cannot_count(cli, tmp_path):
    code, out, _ = cli("bench", Toy(concat_kv=True).write(tmp_path), *LOCAL, "--rounds", 1)
    assert code == 0
    assert "%" not in next(line for line in out.splitlines() if "prefill" in line)


def test_verify_passes_a_sound_back_end_and_checks_expected_tokens(cli, tiny_vlm, tmp_path):
    tokens = plain_ort.greedy(tiny_vlm, [1, 2], 5)
    (cases := tmp_path / "cases.json").write_text(
        json.dumps({"input_ids": [1, 2], "tokens": tokens})
    )
    code, out, _ = cli("verify", tiny_vlm, "--expected", cases, "--steps", 8, *LOCAL)
    assert code == 0
    assert all(
        line in out for line in ("8 of 8", "captured_steps   7", "changed  no", "1 of 1 cases")
    )

    cases.write_text(
        json.dumps({"cases": [{"name": "x", "input_ids": [1, 2], "tokens": tokens[::-1]}]})
    )
    code, out, _ = cli("verify", tiny_vlm, "--expected", cases, *LOCAL)
    assert (code, "MISMATCH: case 'x'" in out) == (1, True)


def test_verify_fails_wrong_logits_and_a_capture_that_does_not_work(cli, tiny_llama, monkeypatch):
    def refuse(*_):
        raise CaptureError("no")

    assert cli("verify", tiny_llama, "--device", "cpu")[0] == 0
    monkeypatch.setattr(CpuExecutor, "capture", refuse)
    code, out, _ = cli("verify", tiny_llama, *LOCAL)
    assert (code, out.splitlines()[-1]) == (1, "MISMATCH: native captured nothing")

    monkeypatch.setattr(CpuExecutor, "_norm", lambda *_: abi.Norm())
    code, out, _ = cli("verify", tiny_llama, "--no-capture", *LOCAL)
    assert (code, "KL divergence is above" in out) == (1, True)


def test_doctor_names_the_kernels_and_clashing_wheels(cli):
    assert "portable" in cli("doctor")[1]
    assert clashes(["onnxruntime-gpu", "onnxruntime-genai", "cupy-cuda13x"]) == []
    assert "onnxruntime and onnxruntime-gpu" in clashes(["onnxruntime-gpu", "onnxruntime"])[0]


def test_chat_reuses_earlier_turns_and_survives_a_mistake(cli, tiny_vlm):
    typed = f"/image '{PICTURES / 'cat.png'}'\nwhat?\n/image nope.png\nand?\n/reset\nnew\n"
    code, _, err = cli("chat", tiny_vlm, "--max-tokens", 5, *LOCAL, typed=typed)
    first, mistake, second, fresh = err.splitlines()
    assert code == 2
    assert "nope.png" in mistake
    assert ["cached tokens" in line for line in (first, second, fresh)] == [False, True, False]


def test_a_full_chat_drops_its_oldest_turns_but_not_for_a_line_that_cannot_fit(
    cli, tiny_llama, monkeypatch
):
    sent, stream = [], Pipeline.stream

    def noted(pipe, messages, **options):
        sent.append([m["content"][0]["text"][0] for m in messages if m["role"] == "user"])
        assert messages[0] == {"role": "system", "content": "S"}
        return stream(pipe, messages, **options)

    monkeypatch.setattr(Pipeline, "stream", noted)
    typed = "".join(f"{line}\n" for line in ["a" * 60, "b" * 60, "c" * 60, "x" * 300, "d" * 60])
    flags = "--system", "S", "--max-context", 230, "--max-tokens", 4
    errors = cli("chat", tiny_llama, *flags, *LOCAL, typed=typed)[2]
    assert list(map("".join, sent)) == ["a", "ab", "bc", "x", "cd"]
    assert errors.count("the oldest turn was dropped") == 2
    assert errors.count("the context holds 230") == 1


@pytest.mark.parametrize("prompt", ["Good morning \ud83d", "-"], ids=["argument", "piped"])
def test_half_a_character_on_the_command_line_gets_an_answer(cli, tiny_llama, prompt):
    flags = "--regex", "a\udcffb", "--stop", "\udcff", "--json"
    result = json.loads(cli("run", tiny_llama, prompt, *flags, *LOCAL, typed="So \ud83d")[1])
    assert result["text"] == "a"
    assert " \ufffd".encode() in bytes(token for token in result["input_ids"] if token < 256)


def test_run_and_chat_take_videos(cli, tiny_watcher, tmp_path):
    path, flags = lossless(tmp_path / "v.mov", 10), ["--fps", 1.5, "--max-tokens", 4, *LOCAL]
    result = json.loads(cli("run", tiny_watcher, "what?", "--video", path, "--json", *flags)[1])
    assert bytes(token for token in result["input_ids"] if token < 256).count(b"Frame from") == 3
    first = cli("chat", tiny_watcher, "--video", path, *flags, typed="what?\n")[1]
    _, later, err = cli("chat", tiny_watcher, *flags, typed=f"/video {path}\nwhat?\nand?\n")
    assert first == cli("run", tiny_watcher, "what?", "--video", path, *flags)[1]
    assert later.startswith(first)
    assert ["cached tokens" in line for line in err.splitlines()] == [False, True]


def test_run_and_chat_take_a_documents_pages(cli, tiny_vlm, tmp_path):
    path = write_document(tmp_path / "my scan.pdf", ["red", "lime", "blue"])
    flags = ["--detail", "low", "--max-tokens", 4, *LOCAL]
    chosen = ["--image", path, "--pages", "2-", *flags]
    result = json.loads(cli("run", tiny_vlm, "what?", "--json", *chosen)[1])
    assert result["input_ids"].count(TOKEN_IDS["<global-img>"]) == 2
    typed = f"/image {path} 4\n/image '{path}' 2, 3\nwhat?\n"
    _, said, err = cli("chat", tiny_vlm, *flags, typed=typed)
    assert "my scan.pdf has no page 4: it has 3" in err
    assert said == cli("chat", tiny_vlm, *chosen, typed="what?\n")[1]
    assert said == cli("run", tiny_vlm, "what?", *chosen)[1]


def test_chat_refuses_a_picture_at_once_and_goes_on(cli, tiny_llama):
    typed = f"/image {PICTURES / 'cat.png'}\nhi\n"
    refusal, answer = cli("chat", tiny_llama, "--max-tokens", 2, *LOCAL, typed=typed)[
        2
    ].splitlines()
    assert "no vision encoder" in refusal
    assert "1 captured steps" in answer


def test_the_version_and_the_short_help(cli):
    assert cli("--version")[:2] == (0, f"greenroom {importlib.metadata.version('greenroom')}\n")
    for command in ([], ["run"], ["serve"], ["transcribe"]):
        code, out, _ = cli(*command, "-h")
        assert (code, "--help" in out, "bool" in out) == (0, True, False)


def test_help_loads_nothing_heavy_and_in_process_needs_no_ray(tiny_llama, tmp_path):
    program = f"""
import sys, greenroom.cli.main
assert not {{"ray", "numpy", "onnx"}} & sys.modules.keys()
sys.modules["ray"] = None
with greenroom.load({str(tiny_llama)!r}, in_process=True) as pipe:
    print(len(pipe.generate("a", max_tokens=3).tokens))
"""
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path) == b"3\n"
    assert all(getattr(greenroom, name) for name in greenroom.__all__)
