"""`stored/` holds what each version of a format was written as. Add to it, but never rewrite it."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import greenroom
from greenroom.pipeline.package.fingerprint import weights_fingerprint
from greenroom.pipeline.package.reader import read_package
from support import plain_ort
from support.checkpoints import TOKEN_IDS
from support.pipelines import PICTURES

STORED = Path(__file__).parent / "stored"
ENGINE = {"in_process": True, "device": "cpu", "precision": "f32"}


@pytest.mark.parametrize("backend", ["native", "ort"])
def test_a_package_of_format_1(backend):
    ids = [3, *[TOKEN_IDS["<image>"]] * 4, 5]
    pixels = np.random.default_rng(0).normal(size=(1, 3, 32, 32)).astype(np.float32)
    tensors = {"vision_encoder.pixel_values": pixels}
    with greenroom.load(STORED / "package-1", backend=backend, **ENGINE) as pipe:
        result = pipe.generate(input_ids=ids, tensors=tensors, max_tokens=8, ignore_eos=True)
        asked = pipe.generate("hi", images=[PICTURES / "cat.png"], detail="low", max_tokens=1)
    assert result.tokens == plain_ort.greedy(STORED / "package-1", ids, 8, tensors)
    assert asked.input_ids.count(TOKEN_IDS["<image>"]) == 4


def test_a_package_of_format_1_with_checksums(tmp_path):
    package = shutil.copytree(STORED / "package-1-checksums", tmp_path / "package")
    with greenroom.load(package, **ENGINE) as pipe:
        result = pipe.generate(input_ids=[3, 5], max_tokens=8, ignore_eos=True)
    assert result.tokens == plain_ort.greedy(package, [3, 5], 8)
    (package / "generation_config.json").write_text("{}")
    with pytest.raises(greenroom.ModelError, match="is damaged"):
        greenroom.load(package, **ENGINE)


@pytest.mark.parametrize(
    ("name", "fingerprint"),
    [
        ("package-1", "9f385f7eae79f2aab85fc396"),
        ("package-1-checksums", "12f8077d962f20682b4fc8e4"),
    ],
)
def test_a_package_keeps_the_fingerprint_that_batches_have_recorded(name, fingerprint):
    assert weights_fingerprint(read_package(STORED / name)) == fingerprint
