import pytest

from benchmarks.report.page import files_from
from benchmarks.report.results import ROOT, read, record

PAGE = ROOT / "docs" / "figures.md"


def test_the_page_the_chart_and_the_readme_are_what_the_results_give():
    stale = [path for path, text in files_from(read()).items() if path.read_text("utf-8") != text]
    assert stale == [], "run `make page`"


@pytest.fixture
def data(tmp_path):
    (path := tmp_path / "figures.jsonl").touch()
    return path


def race(data, work, unit, **results):
    case = {"model": "tiny", "work": work, "precision": "int8"}
    record("peers", case, 3, path=data, results=results, unit=unit, of_ceiling=0.5)


def test_the_latest_result_is_compared_with_the_fastest_peer_whoever_wins(data):
    race(data, "decode", "tokens/s", greenroom=900, GenAI=10)
    race(data, "a photo", "s", greenroom=2, OpenVINO=9, transformers=3)
    race(data, "decode", "tokens/s", greenroom=80, GenAI=10, OpenVINO=100)
    page = files_from(read(data))[PAGE].replace("\N{MULTIPLICATION SIGN}", "x")
    assert [line for line in page.splitlines() if line.startswith("| tiny")] == [
        "| tiny, decode | | 80.0 (50%), **0.80x** OpenVINO | |",
        "| tiny, a photo | | 2.0 s (50%), **1.50x** transformers | |",
    ]
    assert "## Speech" not in page
