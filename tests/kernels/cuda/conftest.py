"""`gpu` is the stand-in, or under `make gpu-check` the real thing."""

import os
import shutil
from functools import partial

import pytest

from greenroom.kernels.cuda import probe
from standin.chip import Chip
from standin.cupy import StandIn
from support.c_builds import need

IS_REAL = os.environ.get("GREENROOM_TEST_GPU") == "real"


@pytest.fixture(scope="session")
def running_chip():
    """Tests share a chip, and with it the loaded kernels, until one of them stops it."""
    chips = []

    def get():
        need(shutil.which("g++"), "g++")
        if not chips or not chips[-1].is_running:
            chips.append(Chip())
        return chips[-1]

    yield get
    for chip in chips:
        chip.close()


@pytest.fixture
def install(monkeypatch):
    def install(cupy):
        monkeypatch.setattr(probe, "cupy", lambda: cupy)
        monkeypatch.setattr(probe, "has_driver", lambda: True)
        return cupy

    return install


@pytest.fixture
def standin(running_chip, install):
    if IS_REAL:
        pytest.skip("it needs the stand-in, and this run is on a real GPU")
    return install(StandIn(running_chip()))


@pytest.fixture
def real_gpu():
    if not IS_REAL:
        pytest.skip("it needs a GPU: make gpu-check")
    assert probe.why_unavailable() is None


@pytest.fixture
def gpu(request):
    request.getfixturevalue("real_gpu" if IS_REAL else "standin")


@pytest.fixture
def small_batches(monkeypatch):
    """The check at load runs a step of every size, so it is far shorter for three sequences."""
    from greenroom.pipeline.backends.native.run import loader  # it needs pydantic

    monkeypatch.setattr(loader, "Limits", partial(loader.Limits, batch=3))
