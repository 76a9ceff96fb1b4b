"""Pulls: once for each checkpoint, and whole or not at all. The Hub is a stand-in."""

import errno
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from types import SimpleNamespace

import pytest
from huggingface_hub import errors

import greenroom
from greenroom.pipeline import convert
from greenroom.pipeline.convert.writer import GraphWriter
from greenroom.pipeline.errors import GreenroomError, InputError, ModelError, UnavailableError
from greenroom.pipeline.package.reader import read_package
from greenroom.pipeline.store import hub
from greenroom.pipeline.store.store import export, locate
from support import layouts
from support.checkpoints import write_llama

KILLED_PULL = """
import signal, sys
from greenroom.pipeline.store import store
store._flush = lambda folder: signal.raise_signal(signal.SIGKILL)
store.locate(sys.argv[1])
"""


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("GREENROOM_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture
def checkpoint(tmp_path):
    return write_llama(tmp_path / "checkpoint")


@pytest.fixture
def conversions(monkeypatch):
    """The checkpoints that have been converted."""
    seen, original = [], convert.convert

    def counted(source, *arguments, **options):
        seen.append(source)
        original(source, *arguments, **options)

    monkeypatch.setattr(convert, "convert", counted)
    return seen


@pytest.fixture
def fake_hub(tmp_path, checkpoint, monkeypatch):
    state = SimpleNamespace(commits={None: "aaa", "v2": "bbb"}, error=None, fetched=set())

    def list_repo_files(name, revision):
        if state.error:
            raise state.error
        return [str(f.relative_to(checkpoint)) for f in checkpoint.rglob("*") if f.is_file()]

    def snapshot_download(name, revision, allow_patterns):
        files = list_repo_files(name, revision)
        snapshot = tmp_path / "snapshots" / state.commits[revision]
        snapshot.mkdir(parents=True, exist_ok=True)
        for file in files:
            if any(fnmatch(file, pattern) for pattern in allow_patterns):
                state.fetched.add(file)
                (snapshot / file).parent.mkdir(exist_ok=True)
                shutil.copy(checkpoint / file, snapshot / file)
        return str(snapshot)

    monkeypatch.setattr(hub, "snapshot_download", snapshot_download)
    monkeypatch.setattr(hub, "list_repo_files", list_repo_files)
    return state


def assert_whole(package, tiny_llama):
    assert {f.name for f in package.iterdir()} == {f.name for f in tiny_llama.iterdir()}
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
    with pytest.raises(ModelError, match=r"weights\.data is truncated.*`greenroom pull`"):
        greenroom.load(model, in_process=True)
    assert_whole(locate(model, refresh=True), tiny_llama)


def test_a_full_disk_leaves_nothing(checkpoint, home, monkeypatch):
    def fail(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(GraphWriter, "save", fail)
    with pytest.raises(GreenroomError, match=r"cannot write to .*No space left"):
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


def test_an_unsupported_model_is_refused_before_its_weights_come(fake_hub, checkpoint):
    write_llama(checkpoint, model_type="mamba")
    with pytest.raises(ModelError, match="owner/toy has the unsupported architecture 'mamba'"):
        locate("owner/toy")
    assert fake_hub.fetched == {"config.json"}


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


def test_a_repository_with_its_packages_in_folders(fake_hub, checkpoint):
    (checkpoint / "model.safetensors").unlink()
    (checkpoint / "cpu").mkdir()
    (checkpoint / "cpu/genai_config.json").touch()
    with pytest.raises(ModelError, match="download one of: cpu"):
        locate("owner/toy")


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
