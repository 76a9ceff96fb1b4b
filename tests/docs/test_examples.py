"""The README's and the guide's examples, on real models. support/examples.py has their notation."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
import typer

from greenroom.cli.main import app
from support.examples import Reader, blocks_of
from support.real_models import package_or_skip

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/guide/*.md"))]
MODELS = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolVLM-256M-Instruct",
    "openai/whisper-tiny",
)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


@pytest.fixture
def follow(tmp_path, monkeypatch):
    """In a folder that has the checkout's sample files."""
    shutil.copytree(ROOT / "docs/pictures", tmp_path / "docs/pictures")
    (tmp_path / "tests/reference").mkdir(parents=True)
    for recording in ROOT.glob("tests/reference/*.wav"):
        shutil.copy(recording, tmp_path / "tests/reference")
    monkeypatch.chdir(tmp_path)

    def follow(page):
        blocks = blocks_of(page)
        for model in MODELS:
            if any(model in block.code and "not run" not in block.notes for block in blocks):
                package_or_skip(model)
        with Reader() as reader:
            for block in blocks:
                reader.follow(block)

    return follow


@each_page
def test_the_examples_run(page, follow):
    follow(page)


@each_page
def test_examples_that_cannot_run_are_well_formed(page):
    commands = typer.main.get_command(app).commands
    for block in blocks_of(page):
        if block.runs or not block.is_example:
            continue
        assert all(block.notes["not run"]), f"{block.place} gives no reason"
        if block.language == "python":
            compile(block.code, block.place, "exec")
            continue
        subprocess.run(["bash", "-n", "-c", block.code], check=True)
        lines = block.code.replace("\\\n", " ")
        for name, rest in re.findall(r"(?m)(?:^|-- )greenroom (\w+)([^#|\n]*)", lines):
            known = {flag for p in commands[name].params for flag in (*p.opts, *p.secondary_opts)}
            assert set(re.findall(r"(?<= )--[\w-]+", rest)) <= known, block.place


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("```sh\nfalse | cat\ntrue\n```", "exits 1"),
        ("<!-- fails -->\n```sh\ntrue\n```", "exits 0"),
        ("<!-- prints: b -->\n```python\nprint('a')\n```", "does not print"),
        ("```sh\necho a b\n```\n\nIt says:\n\n```text\nb … a\n```", "does not print"),
        ("```sh\ngreenroom serve --no-such-flag\n```", "does not serve"),
        ("<!-- prints: b -->\n\nA paragraph.", "not just above a block"),
    ],
)
def test_a_wrong_example_is_caught(text, complaint, follow, tmp_path):
    (page := tmp_path / "page.md").write_text(text, encoding="utf-8")
    with pytest.raises(AssertionError, match=complaint):
        follow(page)
