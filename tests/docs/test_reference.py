"""The generated pages are current, and leave nothing out."""

import re
import runpy
from pathlib import Path

from greenroom.pipeline.options import ComponentOptions, EngineOptions
from greenroom.serve.config import Hosting, ModelConfig
from greenroom.serve.settings import HttpSettings

ROOT = Path(__file__).parents[2]
PAGES = runpy.run_path(str(ROOT / "tests/docs/write_reference.py"))["PAGES"]
OPTIONS = PAGES[ROOT / "docs/reference/options.md"]


def test_the_pages_are_current():
    for path, text in PAGES.items():
        assert path.read_text() == text, "run `python tests/docs/write_reference.py`"


def test_every_key_of_a_config_file_is_listed():
    sections = (EngineOptions, ComponentOptions, Hosting, ModelConfig, HttpSettings)
    keys = {key for section in sections for key in section.model_fields} - {"engine"}
    listed = {word.replace("-", "_") for word in re.findall(r"`(?:--)?([\w-]+)", OPTIONS)}
    assert keys - listed == set()


def test_every_variable_of_ours_is_listed():
    folders = ("src", "cluster", "actors", "pipeline", "kernels")
    source = "".join(path.read_text() for name in folders for path in (ROOT / name).rglob("*.py"))
    assert set(re.findall(r'"(GREENROOM_\w+)"', source)) == set(
        re.findall(r"`(GREENROOM_\w+)`", OPTIONS)
    )
