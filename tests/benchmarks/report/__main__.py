"""Writes docs/figures.md, its chart and the README's table from docs/figures.jsonl."""

from benchmarks.report.page import files_from
from benchmarks.report.results import read

for path, text in files_from(read()).items():
    path.write_text(text, encoding="utf-8")
