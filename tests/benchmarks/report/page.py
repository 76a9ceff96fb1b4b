"""From the recorded results to the text of each file that shows them."""

import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import jinja2

from benchmarks.report.chart import draw
from benchmarks.report.results import ROOT
from benchmarks.report.standings import PRECISIONS, figure, standings

IN_THE_README = re.compile(
    r"(?<=^<!-- figures -->\n).*?(?=^<!-- end -->)", re.DOTALL | re.MULTILINE
)


@dataclass(frozen=True, order=True)
class Machine:
    processor: str
    isa: str
    threads: int

    @property
    def is_held(self):
        return self.isa.startswith("held to")

    def __str__(self):
        return f"{self.processor}, {self.isa}, {self.threads} threads"


def tables_of(lines):
    """By table and then by machine: rows that have both their case and their figures."""
    tables = defaultdict(dict)
    for line in sorted(lines, key=lambda line: Machine(**line["machine"])):
        row = line["case"] | line["figures"] | {"rounds": line["rounds"]}
        tables[line["table"]].setdefault(Machine(**line["machine"]), []).append(row)
    return tables


def rounds_of(rows):
    """Such as "3 rounds, but 1 for 1.7B". A row goes by the first part of its case."""
    names = defaultdict(dict)
    for row in rows:
        names[row["rounds"]][next(iter(row.values()))] = None
    most, *fewer = sorted(names, reverse=True)
    exceptions = (f", but {count} for {' and '.join(names[count])}" for count in fewer)
    return f"{most} round{'s' * (most > 1)}{''.join(exceptions)}"


def leads(by_precision):
    """With a dash for a precision that was not measured."""
    shown = (
        f"{by_precision[p].lead:.2f}" if p in by_precision else "\N{EN DASH}" for p in PRECISIONS
    )
    return " / ".join(shown) if by_precision else ""


def size(count):
    return f"{count / 1e9:.2f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"


def files_from(lines):
    """Each path, and the text that it should have."""
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters |= {
        "figure": figure,
        "leads": leads,
        "rounds": rounds_of,
        "size": size,
        "times": "{:.2f}\N{MULTIPLICATION SIGN}".format,
        "percent": "{:.0%}".format,
    }
    tables = tables_of(lines)
    known = {"tables": tables, "standings": standings(tables["peers"]), "precisions": PRECISIONS}
    page, headline = (
        templates.get_template(f"{name}.md.jinja").render(known) for name in ("figures", "headline")
    )
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    return {
        ROOT / "docs" / "figures.md": re.sub(r"\n{3,}", "\n\n", page),
        ROOT / "docs" / "pictures" / "speed.svg": draw(known["standings"], list(tables["peers"])),
        ROOT / "README.md": IN_THE_README.sub(lambda _: headline, readme),
    }
