"""`greenroom bench`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from greenroom.cli.flags import Model, with_groups
from greenroom.cli.groups import ENGINE

if TYPE_CHECKING:
    from greenroom.bench.report import Report


@with_groups(engine=ENGINE)
def bench(
    model: Model,
    image: Annotated[
        Path | None, typer.Option(help="Also time a question about this picture.")
    ] = None,
    rounds: Annotated[int, typer.Option(min=1, max=100, help="Take the median of so many.")] = 3,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    *,
    engine: dict[str, Any],
) -> None:
    """Measure a model's speed and memory, beside what this machine could do at best."""
    from dataclasses import asdict

    from greenroom.bench.report import measure
    from greenroom.opening import open_package
    from greenroom.pipeline.options import EngineOptions

    engine["cache"] = False
    options = EngineOptions.resolve(**engine)
    report = measure(open_package(model, options), options, image, rounds)
    if as_json:
        print(json.dumps(asdict(report)))
    else:
        _show(report)


def _show(report: "Report") -> None:
    from rich.console import Console
    from rich.table import Column, Table

    numbers = (Column(name, justify="right") for name in ("measured", "ceiling", "share"))
    table = Table("", *numbers, box=None)
    for figure in report.figures:
        values = (figure.value, figure.ceiling)
        cells = [f"{value:,.0f} {figure.unit}" if value is not None else "" for value in values]
        table.add_row(figure.name, *cells, f"{figure.share:.0%}" if figure.share else "")
    Console(markup=False, highlight=False).print(report.engine, report.machine, "", table, sep="\n")
