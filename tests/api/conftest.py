import io
import signal
import sys

import pytest

from greenroom.cli.main import main
from support.http_server import write_coder, write_thinker


@pytest.fixture(scope="session")
def coder_package(tmp_path_factory):
    return write_coder(tmp_path_factory.mktemp("coder"))


@pytest.fixture(scope="session")
def thinker_package(coder_package, tmp_path_factory):
    return write_thinker(coder_package, tmp_path_factory.mktemp("thinker"))


@pytest.fixture
def cli(capsys, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def run(*arguments, typed=""):
        monkeypatch.setattr(sys, "argv", ["greenroom", *map(str, arguments)])
        monkeypatch.setattr(
            sys,
            "stdin",
            io.TextIOWrapper(io.BytesIO(typed.encode(errors="surrogatepass")), "utf-8"),
        )
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run
