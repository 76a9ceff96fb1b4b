"""`greenroom pull`."""

from pathlib import Path
from typing import Annotated

import typer

from greenroom.cli.flags import Model, Revision, Variant


def pull(
    model: Model,
    revision: Revision = None,
    variant: Variant = None,
    output: Annotated[
        Path | None, typer.Option(help="Also copy the package to this folder.")
    ] = None,
) -> None:
    """Convert a checkpoint to an ONNX package, and print the package's folder."""
    from greenroom.pipeline.package.reader import read_package
    from greenroom.pipeline.store.store import export, locate

    package = locate(model, revision, variant=variant, refresh=True, progress=True)
    read_package(package, variant)
    print(export(package, output) if output else package)
