"""The disk that models take: listing, removing and evicting. The Hub is a stand-in."""

import os
import shutil
import time
from pathlib import Path

import pytest

import greenroom
from greenroom.cli.store import list_models, rm
from greenroom.pipeline import convert
from greenroom.pipeline.errors import GreenroomError, InputError
from greenroom.pipeline.package import packed
from greenroom.pipeline.package.holds import Hold
from greenroom.pipeline.package.reader import read_package
from greenroom.pipeline.store import hub
from greenroom.pipeline.store.store import locate
from support import layouts
from support.adapters import ENGINE, linear_modules, write_adapter
from support.checkpoints import write_llama

TOY = "owner/toy"


def run(model, **options):
    with greenroom.load(model, in_process=True, device="cpu", threads=1, **options) as pipe:
        return pipe.generate(input_ids=[1, 2], max_tokens=2).tokens


def files(folder, pattern="*"):
    return sorted(path for path in folder.rglob(pattern) if path.is_file())


def kilobytes(folder, pattern="*"):
    return f"{sum(path.stat().st_size for path in files(folder, pattern)) / 1e3:.1f} kB"


def listed(capsys):
    capsys.readouterr()
    list_models()
    lines = capsys.readouterr().out.splitlines()[1:-1]
    return [[cell.strip() for cell in line.split("  ") if cell.strip()] for line in lines]


def as_the_user(revision=None):
    return Path(hub.snapshot_download(TOY, revision, ["model.safetensors"]), "model.safetensors")


def test_weights_that_came_only_to_be_converted_are_not_kept(fake_hub, checkpoint, tmp_path):
    weights = (package := locate(TOY)) / "weights.data"
    assert files(tmp_path, "*.safetensors") == [checkpoint / "model.safetensors"]
    fake_hub.fetched.clear()
    assert (locate(TOY, refresh=True), fake_hub.fetched) == (package, set())
    sound = weights.read_bytes()
    os.truncate(weights, 100)
    locate(TOY, refresh=True)
    assert weights.read_bytes() == sound
    assert files(tmp_path, "*.safetensors") == [checkpoint / "model.safetensors"]


@pytest.mark.parametrize("revision", [None, "v2"], ids=["this commit", "another like it"])
def test_the_users_own_download_serves_and_stays(fake_hub, revision, capsys):
    theirs = as_the_user(revision)
    fake_hub.fetched.clear()
    locate(TOY)
    assert "model.safetensors" not in fake_hub.fetched
    rm([TOY])
    assert theirs.is_file()
    assert ("hf cache rm model/owner/toy" in capsys.readouterr().out) == (revision is None)


def test_a_snapshot_that_the_user_adds_to_stays_whole(fake_hub, monkeypatch):
    def meanwhile(*arguments, **options):
        as_the_user()
        real(*arguments, **options)

    real = convert.convert
    monkeypatch.setattr(convert, "convert", meanwhile)
    locate(TOY)
    before = files(snapshot := as_the_user().parent)
    rm([TOY])
    assert files(snapshot) == before


def test_the_users_main_still_leads_to_weights_after_a_pull_has_moved_it(fake_hub):
    snapshots = as_the_user("v2").parents[1]
    locate(TOY)
    (refs := snapshots.parent / "refs").mkdir()
    (refs / "main").write_text("aaa")
    rm([TOY])
    assert (snapshots / (refs / "main").read_text() / "model.safetensors").is_file()


@pytest.mark.parametrize("variant", [None, "q4"], ids=["converted", "as it came"])
def test_removing_leaves_nothing(fake_hub, checkpoint, home, tmp_path, variant, capsys):
    layouts.save(checkpoint / "onnx/model_q4.onnx", layouts.decoder())
    locate(TOY, variant=variant) if variant else run(TOY)
    assert [row[:2] for row in listed(capsys)] == [[TOY, "aaa main@q4" if variant else "aaa main"]]
    rm([TOY])
    assert [*home.glob("packages/*"), *home.glob("packed/*/"), *tmp_path.glob("cache/m*")] == []
    assert all(path.stat().st_size < 100 for path in files(tmp_path / "cache"))
    assert listed(capsys) == []


def test_the_list_has_the_sizes_and_one_revision_can_go(fake_hub, checkpoint, home, capsys):
    first = locate(TOY)
    run(TOY)
    write_llama(checkpoint, seed=1)
    second = locate(TOY, "v2")
    rows = listed(capsys)
    assert rows[0][:4] == [TOY, "aaa main", kilobytes(first), kilobytes(home / "packed")]
    assert rows[1][:4] == [TOY, "bbb v2", kilobytes(second), "-"]
    rm([TOY], revision="main")
    assert (first.exists(), files(home / "packed", "*.panels")) == (False, [])
    fake_hub.error = AssertionError("it went to the Hub")
    assert read_package(locate(TOY, "v2")).folder == second


def test_a_revision_takes_no_other_with_it(fake_hub, checkpoint):
    layouts.save(checkpoint / "onnx/model_q4.onnx", layouts.decoder())
    fake_hub.commits |= {None: "1234", "123": "ccc"}
    kept, tagged = [locate(TOY), locate(TOY, variant="q4")], locate(TOY, "123")
    with pytest.raises(InputError, match="main@q4 cannot go without main"):
        rm([TOY], revision="main@q4")
    rm([TOY], revision="123")
    assert [folder.exists() for folder in (*kept, tagged)] == [True, True, False]


def test_a_folder_of_the_users_is_never_removed(checkpoint, tiny_llama, tmp_path, home, capsys):
    own = shutil.copytree(tiny_llama, tmp_path / "own")
    run(checkpoint), run(own)  # with the same weights, so they share the packed ones
    before = files(checkpoint), files(own)
    names = [row[:2] for row in listed(capsys)]
    assert names == [[str(checkpoint), "converted"], [str(own), "in place"]]
    rm([f"{own}/../checkpoint/"])
    assert files(home / "packages") == []
    assert files(home / "packed", "*.panels")
    rm([str(own)])
    assert files(home / "packed", "*.panels") == []
    assert (files(checkpoint), files(own)) == before


def test_nor_one_that_is_kept_beside_a_package(fake_hub):
    backup = shutil.copytree(package := locate(TOY), package.with_name("backup"))
    rm([TOY])
    assert read_package(backup)


def test_nor_one_that_a_link_in_the_store_leads_to(fake_hub, tmp_path):
    package = locate(TOY)
    package.symlink_to(moved := package.rename(tmp_path / "moved"))
    rm([TOY])
    assert not package.is_symlink()
    assert read_package(moved)


@pytest.mark.parametrize("name", ["", ".", "..", "local", "owner", "owner/to", "owner/*", "/"])
def test_a_name_that_is_not_listed_removes_nothing(fake_hub, home, name):
    locate(TOY)
    before = files(home)
    with pytest.raises(InputError, match="the store has nothing of"):
        rm([TOY, name])
    assert files(home) == before


def test_a_model_that_is_running_stays(fake_hub):
    with greenroom.load(TOY, in_process=True, device="cpu") as pipe:
        with pytest.raises(GreenroomError, match="owner/toy is in use"):
            rm([TOY])
        assert read_package(package := pipe._driver.spec.folder)
    rm([TOY])
    assert not package.exists()


def test_so_does_its_adapter(fake_hub, checkpoint, tiny_llama):
    write_adapter(checkpoint / "last", linear_modules(checkpoint), {"r": 2})
    with (
        greenroom.load(tiny_llama, adapters={"a": f"{TOY}/last"}, **ENGINE),
        pytest.raises(GreenroomError, match="owner/toy is in use"),
    ):
        rm([TOY])
    rm([TOY])


def test_so_does_its_snapshot_once_a_newer_is_pulled(fake_hub, checkpoint, capsys):
    layouts.save(checkpoint / "onnx/model_q4.onnx", layouts.decoder())
    running = Hold(old := locate(TOY, variant="q4"))
    fake_hub.commits[None] = "ccc"
    locate(TOY, variant="q4", refresh=True)
    assert [row[1] for row in listed(capsys)] == ["aaa outdated", "ccc main@q4"]
    with pytest.raises(GreenroomError, match="owner/toy is in use"):
        rm([TOY], revision="aaa")
    running.close()
    rm([TOY], revision="aaa")
    assert not old.exists()


def test_so_does_a_pull_and_what_it_left_can_go(fake_hub, home, monkeypatch, capsys):
    def interrupted(*_, **__):
        with pytest.raises(GreenroomError, match="owner/toy is in use"):
            rm([TOY])
        raise KeyboardInterrupt

    monkeypatch.setattr(convert, "convert", interrupted)
    with pytest.raises(KeyboardInterrupt):
        locate(TOY)
    assert files(home, "*.safetensors")
    assert [row[:2] for row in listed(capsys)] == [[TOY, "unfinished"]]
    rm([TOY])
    assert files(home / "packages") == []


@pytest.mark.parametrize("change", ["folder", "commit", "package", "layout", "release"])
def test_packed_weights_go_when_nothing_can_use_them(
    fake_hub, checkpoint, home, tmp_path, monkeypatch, change
):
    model = {"commit": TOY, "package": tmp_path / "own"}.get(change, checkpoint)
    shutil.copytree(locate(checkpoint), tmp_path / "own")
    run(model, precision="int8")
    old = files(home / "packed", "*.panels")
    if change == "release":
        files(home / "packed", "*.claim")[0].unlink()
    if change in ("layout", "release"):
        monkeypatch.setattr(packed, "LAYOUT_VERSION", packed.LAYOUT_VERSION + 1)
    else:
        write_llama(checkpoint, seed=1)
        fake_hub.commits[None] = "ccc"
        if change == "package":
            shutil.rmtree(model)
            model = checkpoint
        locate(model, refresh=True)
    run(model)
    assert old
    assert not any(path.exists() for path in old)
    assert files(home / "packed", "*.panels")


def test_or_after_a_month_without_use(checkpoint, home):
    def age(days):
        for path in files(home / "packed", "*.stamp") + files(home / "packed", "*.[lp]*"):
            os.utime(path, (earlier := time.time() - days * 86400, earlier))

    run(checkpoint, precision="int8")
    tried = files(home / "packed", "*.panels")
    run(checkpoint)
    both = files(home / "packed", "*.panels")
    age(29)
    run(checkpoint)
    assert files(home / "packed", "*.panels") == both
    age(31)
    run(checkpoint)
    assert files(home / "packed", "*.panels") == sorted(set(both) - set(tried))
