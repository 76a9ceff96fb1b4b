import io
import sys

import numpy as np
import pytest

from greenroom.kernels.weights import progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(autouse=True)
def at_once(monkeypatch):
    monkeypatch.setattr(progress, "_UNSEEN_SECONDS", 0)
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_REPORTS", 0)


@pytest.mark.parametrize("stream", [Terminal, io.StringIO])
def test_only_a_terminal_gets_a_bar_and_it_is_wiped_when_the_last_task_ends(stream, monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream())
    bar = progress.Bar()
    for report in [("decoder", 0, 300), ("encoder", 0, 100), ("decoder", 300, 300)]:
        bar.show(*report)
    assert ("Packing weights" in sys.stderr.getvalue().split("\r")[-1]) == (stream is Terminal)
    bar.show("encoder", 100, 100)
    assert not sys.stderr.getvalue().split("\r")[-1].strip()


def test_a_task_that_fails_is_reported_as_over(monkeypatch):
    def parts():
        yield from np.zeros((2, 10), np.uint8)
        raise MemoryError

    reports = []
    monkeypatch.setattr(progress, "report", lambda *report: reports.append(report))
    with pytest.raises(MemoryError):
        list(progress.tracked("task", parts(), 50))
    assert reports == [("task", 0, 50), ("task", 10, 50), ("task", 50, 50)]
