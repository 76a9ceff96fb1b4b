"""A file that crashes or hangs its decoder fails alone."""

import io
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from greenroom.pipeline.errors import InputError
from greenroom.pipeline.prompt.media import isolation
from greenroom.pipeline.prompt.media.audio.source import Sound
from greenroom.pipeline.prompt.media.image.pages import draw_page
from greenroom.pipeline.prompt.media.image.source import Picture
from support.batches import read_jsonl, write_pages
from support.crashes import CRASH, DEADLOCK, SABOTAGE, SPIN
from support.pipelines import eventually
from support.recordings import RATE, REFERENCES, clip

WAV = (REFERENCES / "english.wav").read_bytes()


@pytest.fixture(scope="module")
def sabotage(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sabotage")
    (folder / "sitecustomize.py").write_text(SABOTAGE)
    return folder


@pytest.fixture(scope="module")
def nursery(sabotage):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(sabotage)
        patch.setattr(isolation, "_nursery", nursery := isolation._Nursery())
        heard(WAV)
        yield nursery
    nursery.close()


def heard(content):
    return Sound.of(content).samples(RATE, 30)


def test_a_crash_is_that_callers_error_alone(nursery):
    with ThreadPoolExecutor(6) as pool:
        futures = [pool.submit(heard, content) for content in 3 * [WAV, WAV + CRASH]]
    for good, bad in zip(futures[::2], futures[1::2], strict=True):
        np.testing.assert_array_equal(good.result(), clip())
        with pytest.raises(InputError, match="audio 1 crashed its decoder"):
            bad.result()


def test_pages_and_rare_pictures_are_isolated_too(nursery, tmp_path):
    pdf, tiff = (write_pages(tmp_path / n, ["red"]).read_bytes() for n in ("a.pdf", "a.tif"))
    for content in (pdf, tiff):
        with pytest.raises(InputError, match="scan crashed its decoder"):
            draw_page(io.BytesIO(content + CRASH), "scan", 1)
    with pytest.raises(InputError, match="image 1 crashed its decoder"):
        Picture.of(tiff + CRASH, 1).decode()


@pytest.mark.parametrize(
    ("mark", "limit"), [(SPIN, "MAX_BUSY_SECONDS"), (DEADLOCK, "MAX_SILENT_SECONDS")]
)
def test_a_decoder_that_hangs_is_ended(nursery, monkeypatch, mark, limit):
    monkeypatch.setattr(isolation, limit, 0.2)
    with pytest.raises(InputError, match="or stalled it"):
        heard(WAV + mark)
    eventually(lambda: not psutil.Process(nursery._process.pid).children())


def test_a_sound_that_is_given_up_leaves_no_process(nursery):
    Sound.of(WAV).check()
    next(Sound.of(WAV).blocks(768_000))  # more than a socket holds
    eventually(lambda: not psutil.Process(nursery._process.pid).children())


def test_a_nursery_that_died_is_replaced(nursery):
    nursery._process.kill()
    nursery._process.wait()
    np.testing.assert_array_equal(heard(WAV), clip())


def test_a_batch_goes_on_past_a_pdf_that_crashes(sabotage, tiny_vlm, tmp_path):
    (folder := tmp_path / "in").mkdir()
    good = write_pages(folder / "b.pdf", ["red"])
    (folder / "a.pdf").write_bytes(good.read_bytes() + CRASH)
    flags = ["--in-process", "--device=cpu", "--max-tokens=2", "--prompt=Read it."]
    command = ["-m", "greenroom", "batch", tiny_vlm, folder, tmp_path / "out.jsonl", *flags]
    path = os.pathsep.join([str(sabotage), *sys.path])
    subprocess.run([sys.executable, "-P", *command], env=os.environ | {"PYTHONPATH": path})
    bad, good = read_jsonl(tmp_path / "out.jsonl")
    assert bad["error"].startswith("a.pdf crashed its decoder")
    assert good["error"] is None
