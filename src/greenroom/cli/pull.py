"""`greenroom pull`."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from greenroom.cli.flags import Model, option
from greenroom.cli.groups import ENGINE
from greenroom.pipeline.errors import InputError


def pull(
    model: Model,
    revision: Annotated[str | None, option(ENGINE["revision"].help)] = None,
    variant: Annotated[str | None, option(ENGINE["variant"].help)] = None,
    output: Annotated[
        Path | None, typer.Option(help="Also copy the package to this folder, or mend its copy.")
    ] = None,
) -> None:
    """Convert a checkpoint to an ONNX package, update it or mend it, and print its folder."""
    from greenroom.pipeline.package import checksums
    from greenroom.pipeline.package.reader import read_package
    from greenroom.pipeline.store.export import export
    from greenroom.pipeline.store.store import (
        distrust_packed_weights,
        is_adapter,
        is_stored,
        locate,
    )

    package = locate(model, revision, variant=variant, refresh=True, progress=True)
    if is_adapter(package):
        from greenroom.pipeline.adapters.loading import base_of

        if output:
            raise InputError(f"{model} is an adapter; --output copies a package, so give its base")
        package = base_of(package, partial(locate, variant=variant, refresh=True, progress=True))
    checksums.check(package, afresh=not is_stored(package))  # the store has just read its own
    distrust_packed_weights(read_package(package, variant))
    print(export(package, output) if output else package)
