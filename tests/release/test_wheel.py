"""The sdist builds a wheel, which holds every file and runs on `native` without the checkout."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import venv
import zipfile
from pathlib import Path

import pytest

from greenroom.kernels.cpu.library import best_library
from support.pipelines import PICTURES

ROOT = Path(__file__).parents[2]
FOLDERS = ["src", "cluster", "actors", "pipeline", "kernels"]
READ_AT_RUN_TIME = ["**/*.py", "**/page/**/*.*", "cuda/csrc/*", "speech/silero/*", "py.typed"]

# A build that fails must not stop the install. Failing all but the portable one also saves minutes.
OLD_COMPILER = f"""#!/bin/sh
case "$*" in *-DGR_*) echo "unknown instruction set" >&2; exit 1;; esac
exec {os.environ.get("CC", "cc")} "$@" -O0
"""


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    source = tmp_path_factory.mktemp("source")
    built = shutil.ignore_patterns("*.so", "*.pyc", "*.egg-info")
    for name in FOLDERS:
        shutil.copytree(ROOT / name, source / name, symlinks=True, ignore=built)
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, source)
    (compiler := source / "old-cc").write_text(OLD_COMPILER)
    compiler.chmod(0o755)
    command = [sys.executable, "-P", "-m", "build", "--no-isolation", source]
    subprocess.run(command, env=os.environ | {"CC": str(compiler)}, check=True)
    return source / "dist"


def test_the_sdist_has_the_sources_of_every_build(dist):
    [sdist] = dist.glob("*.tar.gz")
    with tarfile.open(sdist) as archive:
        packed = {Path(name).name for name in archive.getnames() if "/cpu/csrc/" in name}
    assert packed == {file.name for file in (ROOT / "kernels/cpu/csrc").iterdir()}


def test_the_wheel_has_every_file_that_is_read_at_run_time(dist):
    [wheel] = dist.glob("*.whl")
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
def test_it_answers_about_a_photo_on_native(dist, tiny_vlm, tmp_path):
    [wheel] = dist.glob("*.whl")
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
