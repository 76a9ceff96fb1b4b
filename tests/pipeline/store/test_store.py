"""Pulls: once for each checkpoint, and whole or not at all. The Hub is a stand-in."""

import errno
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from huggingface_hub import errors

import greenroom
from greenroom.pipeline.convert.writer import GraphWriter
from greenroom.pipeline.errors import GreenroomError, InputError, ModelError, UnavailableError
from greenroom.pipeline.package.reader import read_package
from greenroom.pipeline.store.export import export
from greenroom.pipeline.store.store import locate, locate_adapter
from support import layouts
from support.adapters import write_adapter
from support.checkpoints import split_into_shards, write_llama

KILLED_PULL = """
import signal, sys
from greenroom.pipeline.store import conversions, store
conversions._flush = lambda folder: signal.raise_signal(signal.SIGKILL)
store.locate(sys.argv[1])
"""


def assert_whole(package, tiny_llama):
    names = {f.name for f in tiny_llama.iterdir()} | {"greenroom_checksums.yaml"}
    assert {f.name for f in package.iterdir()} == names
    assert (package / "weights.data").read_bytes() == (tiny_llama / "weights.data").read_bytes()


def folders_in_store(home):
    return [path for path in home.glob("packages/local/*") if path.is_dir()]


def test_a_package_is_used_where_it_is(tiny_llama, home):
    assert locate(tiny_llama) == tiny_llama
    assert not home.exists()


def test_a_folder_is_converted_again_only_when_it_changes(checkpoint, conversions):
    first = locate(checkpoint)
    assert (locate(str(checkpoint)), len(conversions)) == (first, 1)
    write_llama(checkpoint, seed=1)
    assert (locate(checkpoint) / "weights.data").read_bytes() != (
        first / "weights.data"
    ).read_bytes()


def test_concurrent_pulls_convert_once(checkpoint, conversions, tiny_llama):
    conversions.clear()
    with ThreadPoolExecutor(4) as pulls:
        [package] = set(pulls.map(locate, [checkpoint] * 4))
    assert conversions == [checkpoint]
    assert_whole(package, tiny_llama)


def test_ctrl_c_leaves_nothing(checkpoint, home, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(GraphWriter, "save", interrupt)
    with pytest.raises(KeyboardInterrupt):
        locate(checkpoint)
    assert folders_in_store(home) == []


def test_the_pull_after_a_killed_one_clears_up(checkpoint, home, tiny_llama):
    killed = subprocess.run([sys.executable, "-c", KILLED_PULL, checkpoint], cwd=checkpoint)
    assert killed.returncode == -signal.SIGKILL
    assert [path.suffix for path in folders_in_store(home)] == [".partial"]
    package = locate(checkpoint)
    assert folders_in_store(home) == [package]
    assert_whole(package, tiny_llama)


@pytest.mark.parametrize("is_local", [True, False])
def test_a_pull_mends_truncated_weights(fake_hub, checkpoint, tiny_llama, is_local):
    model = checkpoint if is_local else "owner/toy"
    os.truncate(locate(model) / "weights.data", 100)
    with pytest.raises(ModelError, match=r"damaged: weights\.data.*`greenroom pull`"):
        greenroom.load(model, in_process=True)
    assert_whole(locate(model, refresh=True), tiny_llama)


def test_a_full_disk_leaves_nothing(checkpoint, home, monkeypatch):
    def fail(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(GraphWriter, "save", fail)
    with pytest.raises(GreenroomError, match=r"cannot write to .*No space left"):
        locate(checkpoint)
    assert folders_in_store(home) == []


def test_a_disk_without_room_is_found_before_converting(checkpoint, home, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(GreenroomError, match=r"GREENROOM_HOME.*needs about 0\.0 GB"):
        locate(checkpoint)
    assert folders_in_store(home) == []


def test_an_unwritable_home(checkpoint, home):
    home.touch()
    with pytest.raises(GreenroomError, match=r"cannot write to .*GREENROOM_HOME"):
        locate(checkpoint)


def test_a_pulled_model_needs_no_network_until_it_is_refreshed(fake_hub, home, tiny_llama):
    shelf = home / "packages" / "owner--toy"
    assert (locate("owner/toy"), locate("owner/toy", "v2")) == (shelf / "aaa", shelf / "bbb")
    assert_whole(shelf / "aaa", tiny_llama)
    fake_hub.error = AssertionError("it went to the Hub")
    assert (locate("owner/toy"), locate("owner/toy", "v2")) == (shelf / "aaa", shelf / "bbb")
    fake_hub.error, fake_hub.commits[None] = None, "ccc"
    assert locate("owner/toy", refresh=True) == locate("owner/toy") == shelf / "ccc"


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"model_type": "mamba"}, "owner/toy has the unsupported architecture 'mamba'"),
        ({"rope_scaling": {"rope_type": "ntk"}}, "rope_scaling.rope_type: .* 'ntk'"),
        ({"hidden_act": "relu"}, "hidden_act: .* 'relu'"),
        ({"model_type": "qwen2_moe"}, "nearest relative that converts is qwen3_moe. .*Optimum"),
        ({"model_type": "mixtral"}, "nearest relative that converts is mistral"),
        ({"model_type": "llava", "text_config": {"model_type": "qwen2"}}, "converts is qwen2"),
        ({"quantization": {"bits": 4, "group_size": 64}}, "for MLX.*`--precision int4`"),
        ({"quantization_config": {"load_in_4bit": True}}, "by bitsandbytes.*AWQ or GPTQ"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 3}}, "bits: .*it is 3"),
    ],
)
def test_an_unsupported_model_is_refused_before_its_weights_come(
    fake_hub, checkpoint, changes, problem
):
    write_llama(checkpoint, **changes)
    with pytest.raises(ModelError, match=problem):
        locate("owner/toy")
    assert fake_hub.fetched == {"config.json", "generation_config.json"}


@pytest.mark.parametrize("is_local", [True, False])
@pytest.mark.parametrize(
    ("file", "has_config", "advice"),
    [
        ("toy-Q4_K_M.gguf", False, "GGUF does not convert; use the checkpoint that it was made"),
        ("toy-Q4_K_M.gguf", True, "GGUF does not convert"),
        ("pytorch_model-00001-of-00002.bin", True, "`save_pretrained`"),
        ("consolidated.safetensors", False, "in transformers' format"),
    ],
)
def test_other_formats_are_refused_by_name(
    fake_hub, checkpoint, is_local, file, has_config, advice
):
    (checkpoint / "model.safetensors").rename(checkpoint / file)
    if not has_config:
        (checkpoint / "config.json").unlink()
    with pytest.raises(ModelError, match=f"has {file} and no model.safetensors: .*{advice}"):
        locate(checkpoint if is_local else "owner/toy")
    assert not fake_hub.fetched


def test_mistrals_own_copy_of_the_weights_is_not_downloaded(fake_hub, checkpoint, tiny_llama):
    (split_into_shards(checkpoint, 2) / "consolidated.safetensors").write_bytes(b"the same again")
    assert_whole(locate("owner/toy"), tiny_llama)
    assert "consolidated.safetensors" not in fake_hub.fetched


def test_only_the_weights_that_count_are_downloaded(fake_hub, checkpoint, tiny_llama):
    write_llama(split_into_shards(write_llama(checkpoint, seed=1), 2))
    assert_whole(locate("owner/toy"), tiny_llama)
    assert [file for file in fake_hub.fetched if file.endswith("tensors")] == ["model.safetensors"]


def test_shards_may_have_any_name(fake_hub, checkpoint, tiny_llama):
    (checkpoint / "model.safetensors").rename(checkpoint / "model[1].safetensors")
    index = {"weight_map": {"lm_head.weight": "model[1].safetensors"}}
    layouts.save_json(checkpoint / "model.safetensors.index.json", index)
    assert_whole(locate("owner/toy"), tiny_llama)


@pytest.mark.parametrize("is_local", [True, False])
@pytest.mark.parametrize("beside", ["a checkpoint", "an export"])
def test_an_adapter_beside_a_model_is_refused_by_name(fake_hub, checkpoint, is_local, beside):
    if beside == "an export":
        add_export(write_llama(checkpoint, model_type="mamba"))
    layouts.save_json(checkpoint / "adapter_config.json", {"peft_type": "LORA"})
    (checkpoint / "adapter_model.safetensors").touch()
    with pytest.raises(ModelError, match=r"has an adapter \(adapter_config\.json"):
        locate(checkpoint if is_local else "owner/toy")
    assert not fake_hub.fetched


@pytest.mark.parametrize("find", [locate, locate_adapter])
def test_an_adapter_is_downloaded_once_and_without_its_trainers_state(fake_hub, checkpoint, find):
    shutil.rmtree(checkpoint)
    write_adapter(checkpoint, {"model.layers.0.mlp.up_proj": (8, 8)}, {"r": 2})
    (checkpoint / "optimizer.pt").write_text("state")
    folder = find("owner/toy")
    assert fake_hub.fetched == {"adapter_config.json", "adapter_model.safetensors"}
    fake_hub.error = OSError("no network")
    assert find("owner/toy") == folder
    assert {path.name for path in folder.iterdir()} == fake_hub.fetched


def test_an_adapter_in_a_folder_or_a_revision_of_its_repository(fake_hub, checkpoint):
    write_adapter(checkpoint / "checkpoint-5", {"model.layers.0.mlp.up_proj": (8, 8)}, {"r": 2})
    for source in ("owner/toy", "owner/toy/checkpoint-6", str(checkpoint)):
        with pytest.raises(ModelError, match=r"not an adapter.* have one: .*/checkpoint-5$"):
            locate_adapter(source)
    folder = locate_adapter("owner/toy/checkpoint-5@v2")
    assert folder.parts[-2:] == ("bbb", "checkpoint-5")
    assert (folder / "adapter_model.safetensors").is_file()
    assert locate_adapter("owner/toy/checkpoint-5").parent.name == "aaa"
    fake_hub.error = OSError("no network")
    assert locate_adapter("owner/toy/checkpoint-5@v2") == folder


def test_a_model_given_as_an_adapter_is_not_downloaded(fake_hub):
    with pytest.raises(ModelError, match="is not an adapter"):
        locate_adapter("owner/toy")
    assert "model.safetensors" not in fake_hub.fetched


@pytest.mark.parametrize("is_local", [True, False])
def test_every_file_that_bears_on_an_answer_reaches_the_package(fake_hub, checkpoint, is_local):
    names = ["added_tokens.json", "special_tokens_map.json", "processor_config.json"]
    names += ["chat_template.jinja", "additional_chat_templates/tool_use.jinja"]
    (checkpoint / "additional_chat_templates").mkdir()
    for name in names:
        (checkpoint / name).write_text("{}")
    package = locate(checkpoint if is_local else "owner/toy")
    assert [(package / name).read_text() for name in names] == ["{}"] * len(names)


def add_export(folder):
    for name in ("model", "model_q4", "model_q4f16"):
        layouts.save(folder / f"onnx/{name}.onnx", layouts.decoder())
        (folder / f"onnx/{name}.onnx_data_1").touch()


def test_only_the_chosen_variant_is_downloaded_and_only_once(fake_hub, checkpoint):
    add_export(checkpoint)
    package = locate("owner/toy", variant="q4")
    large = {file for file in fake_hub.fetched if not file.endswith((".json", ".jinja"))}
    assert large == {"onnx/model_q4.onnx", "onnx/model_q4.onnx_data_1"}
    assert read_package(package, "q4").decoder.path == package / "onnx/model_q4.onnx"
    with pytest.raises(InputError, match="there are: fp32, q4, q4f16"):
        locate("owner/toy", variant="q5")
    fake_hub.error = AssertionError("it went to the Hub")
    assert locate("owner/toy", variant="q4") == package


@pytest.mark.parametrize("is_local", [True, False])
@pytest.mark.parametrize(("kind", "graph"), [("llama", "model.onnx"), ("mamba", "onnx/model.onnx")])
def test_a_checkpoint_that_converts_comes_before_its_export(
    fake_hub, checkpoint, is_local, kind, graph
):
    add_export(write_llama(checkpoint, model_type=kind))
    package = locate(checkpoint if is_local else "owner/toy")
    assert read_package(package).decoder.path == package / graph


def test_a_repository_with_a_manifest_is_run_as_it_is(fake_hub, checkpoint, tiny_llama):
    shutil.copytree(tiny_llama, checkpoint, dirs_exist_ok=True)
    assert read_package(locate("owner/toy")).folder.parent.name == "snapshots"
    assert "model.safetensors" not in fake_hub.fetched


def test_a_checkpoint_has_no_variants(fake_hub, checkpoint):
    for model in (checkpoint, "owner/toy"):
        with pytest.raises(InputError, match="comes in one form only"):
            locate(model, variant="q4")


def refusal(status):
    error = OSError("refused")
    error.response = SimpleNamespace(status_code=status)
    return error


@pytest.mark.parametrize(
    ("error", "kind", "problem"),
    [
        (refusal(404), ModelError, "unknown model 'owner/toy'.*not on Hugging Face"),
        (errors.LocalEntryNotFoundError("offline"), ModelError, "cannot be reached"),
        (refusal(503), UnavailableError, "could not download owner/toy: refused"),
    ],
)
def test_a_failed_download(fake_hub, error, kind, problem):
    fake_hub.error = error
    with pytest.raises(kind, match=problem):
        locate("owner/toy")


@pytest.mark.parametrize(
    "name", ["", "../up", "a/b/c", "two words", "~nobody-here/x", "/" + "x" * 300]
)
def test_neither_a_folder_nor_a_name(fake_hub, name):
    with pytest.raises(ModelError, match="Hugging Face name"):
        locate(name)


def test_a_file_or_a_folder_that_is_no_model(checkpoint, tmp_path):
    with pytest.raises(ModelError, match="give its folder"):
        locate(checkpoint / "config.json")
    with pytest.raises(ModelError, match=r"no inference_metadata\.yaml, genai_config\.json or"):
        locate(tmp_path)


def test_export_copies_a_package_and_overwrites_nothing(tiny_llama, tmp_path):
    assert_whole(export(tiny_llama, tmp_path / "new" / "mine"), tiny_llama)
    with pytest.raises(InputError, match="already exists"):
        export(tiny_llama, tmp_path / "new" / "mine")


def test_export_follows_no_link_out_of_the_package(tiny_llama, tmp_path):
    package = shutil.copytree(tiny_llama, tmp_path / "package")
    (tmp_path / "private").touch()
    (package / "notes").symlink_to(tmp_path / "private")
    with pytest.raises(ModelError, match="outside itself: 'notes'"):
        export(package, tmp_path / "copy")
    assert not (tmp_path / "copy").exists()
