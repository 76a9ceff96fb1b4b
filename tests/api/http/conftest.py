from contextlib import closing

import pytest

from support.http_server import Model, serving
from support.media_packages import write_package
from support.real_models import package_or_skip


def _served(package):
    with closing(Model(package)) as model, serving(model) as server:
        yield server


@pytest.fixture(scope="module")
def coder(coder_package):
    yield from _served(coder_package)


@pytest.fixture(scope="module")
def thinker(thinker_package):
    yield from _served(thinker_package)


@pytest.fixture(scope="module")
def vlm(tiny_vlm):
    """Its template has no place for tools."""
    yield from _served(tiny_vlm)


@pytest.fixture(scope="module")
def omni(tiny_vlm, tmp_path_factory):
    """It takes pictures and sounds."""
    yield from _served(write_package(tiny_vlm, tmp_path_factory.mktemp("omni") / "it", "gemma4"))


@pytest.fixture(scope="module")
def whisper():
    yield from _served(package_or_skip("openai/whisper-tiny"))
