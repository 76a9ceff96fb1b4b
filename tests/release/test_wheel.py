"""The sdist builds a wheel, which holds every file and runs on `native` without the checkout."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from greenroom.kernels.cpu.library import best_library
from support.pipelines import PICTURES

ROOT = Path(__file__).parents[2]
FOLDERS = ["src", "cluster", "actors", "pipeline", "kernels"]
READ_AT_RUN_TIME = ["**/*.py", "**/page/**/*.*", "cuda/csrc/*", "speech/silero/*", "py.typed"]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    source = tmp_path_factory.mktemp("source")
    built = shutil.ignore_patterns("*.so", "*.pyc", "*.egg-info")
    for name in FOLDERS:
        shutil.copytree(ROOT / name, source / name, symlinks=True, ignore=built)
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, source)
    # An old compiler fails at AVX-512, which must not stop the others. It also saves a minute.
    (old := source / "old.h").write_text("#ifdef GR_AVX512\n#include <too new>\n#endif\n")
    command = [sys.executable, "-P", "-m", "build", "--no-isolation", source]
    subprocess.run(command, env=os.environ | {"CPPFLAGS": f"-include {old}"}, check=True)
    [wheel] = source.glob("dist/*.whl")
    return wheel


def test_no_file_is_left_out(wheel):
    package = ROOT / "src/greenroom"
    needed = {
        file.relative_to(package.parent).as_posix()
        for folder in [package, *filter(Path.is_symlink, package.iterdir())]
        for pattern in READ_AT_RUN_TIME
        for file in folder.glob(pattern)
    }
    assert "greenroom/kernels/cuda/csrc/gemm.cu" in needed
    with zipfile.ZipFile(wheel) as archive:
        assert needed - set(archive.namelist()) == set()


@pytest.mark.skipif(not best_library(), reason="needs a C compiler")
def test_it_answers_about_a_photo_on_native(wheel, tiny_vlm, tmp_path):
    venv.create(tmp_path, symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", tmp_path / "bin/python"]
    subprocess.run([*pip, "install", "--no-index", "--no-deps", wheel], check=True)
    # This lends the dependencies but not our editable install, since .pth files do not nest.
    [site] = tmp_path.glob("lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    question = ["hi", "--image", PICTURES / "cat.png", "--regex", "xyz"]
    flags = ["--device", "cpu", "--json"]
    command = [tmp_path / "bin/greenroom", "run", tiny_vlm, *question, *flags]
    result = json.loads(subprocess.check_output(command, cwd=tmp_path))
    assert (result["text"], result["backend"], result["captured_steps"]) == ("xyz", "native", 2)
