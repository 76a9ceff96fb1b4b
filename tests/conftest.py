"""Fixtures for every suite. The imports stay light: the kernels' tests need little but NumPy."""

import os
import shutil

import numpy as np
import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
pytest.register_assert_rewrite("support")


def pytest_addoption(parser):
    parser.addoption("--fuzz", type=int, default=1, help="Fuzz this many times as long.")


@pytest.fixture
def generators(request):
    """So many seeded generators. A failing test's output ends with the seed that it failed on."""

    def seeded(count):
        for seed in range(count * request.config.getoption("fuzz")):
            print("seed", seed)
            yield np.random.default_rng(seed)

    return seeded


@pytest.fixture(scope="session", autouse=True)
def greenroom_home(tmp_path_factory):
    """No test reads or writes the user's own packages."""
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GREENROOM_HOME", str(home))
        yield home


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """A package folder. It is shared, so copy it before changing it."""
    from support.checkpoints import write_llama

    return _converted(write_llama, tmp_path_factory.mktemp("llama"), "tiny-llama")


@pytest.fixture(scope="session")
def tiny_vlm(tmp_path_factory):
    """A package folder. It is shared, so copy it before changing it."""
    from support.checkpoints import write_idefics3

    return _converted(write_idefics3, tmp_path_factory.mktemp("vlm"), "tiny-vlm")


@pytest.fixture(scope="session")
def tiny_watcher(tiny_vlm, tmp_path_factory):
    """`tiny_vlm`, with SmolVLM2's way of taking videos."""
    from support.media_packages import with_video

    folder = shutil.copytree(tiny_vlm, tmp_path_factory.mktemp("watcher") / "tiny-watcher")
    return with_video(folder, "SmolVLMProcessor", size={"longest_edge": 64})


def _converted(write_checkpoint, folder, name):
    from greenroom.pipeline.convert import convert

    convert(write_checkpoint(folder / "checkpoint"), folder / name, name)
    return folder / name


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Tests that share something costly go to one worker: a file's, and those of these folders."""
    if not config.pluginmanager.hasplugin("xdist"):
        return
    for item in items:
        shares_builds = item.path.parent.name in ("cpu", "cuda", "http")
        place = item.path.parent if shares_builds else item.path
        item.add_marker(pytest.mark.xdist_group(f"{place.parent.name}.{place.name}"))
