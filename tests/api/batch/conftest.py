import signal
import sys

import pytest

from greenroom.batch.engines import answerer
from greenroom.cli.main import main
from support.batches import rows_of


@pytest.fixture
def batch(capsys, monkeypatch, tmp_path):
    """Gives the exit code and standard error. It runs in the test's folder."""
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.chdir(tmp_path)

    def batch(*arguments):
        flags = ["--in-process", "--device=cpu", "--threads=1", "--max-tokens=6"]
        monkeypatch.setattr(sys, "argv", ["greenroom", "batch", *flags, *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, capsys.readouterr().err

    return batch


@pytest.fixture
def asked(monkeypatch):
    """The rows that reach the model."""
    rows, submit = [], answerer.Answerer.submit
    monkeypatch.setattr(
        answerer.Answerer, "submit", lambda self, cells: rows.append(cells) or submit(self, cells)
    )
    return rows


@pytest.fixture
def read(tmp_path):
    def read(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return rows_of(tmp_path / name)

    return read
