"""From a model's name and options to its package, with its adapters and its draft model."""

import os
import sys
from functools import partial

from greenroom.pipeline.errors import InputError, ModelError
from greenroom.pipeline.options import EngineOptions
from greenroom.pipeline.package.adapter import UNNAMED
from greenroom.pipeline.package.drafts import with_draft
from greenroom.pipeline.package.reader import read_package
from greenroom.pipeline.package.spec import PipelineSpec
from greenroom.pipeline.store.store import is_adapter, is_stored, locate, locate_adapter


def open_package(model: str | os.PathLike[str], options: EngineOptions) -> PipelineSpec:
    shows_progress = sys.stderr is not None and sys.stderr.isatty()
    find = partial(locate, variant=options.variant, progress=shows_progress)
    adapters = {name: locate_adapter(source) for name, source in options.adapters.items()}
    if is_adapter(folder := find(model, options.revision)):
        from greenroom.pipeline.adapters.loading import base_of

        adapters[UNNAMED], folder = folder, base_of(folder, find)
    try:
        spec = read_package(folder, options.variant)
    except ModelError as error:
        if is_stored(folder):
            raise ModelError(f"{error}; `greenroom pull` converts the model again") from None
        raise
    if unknown := sorted(options.components.keys() - spec.components.keys()):
        known = ", ".join(spec.components)
        raise InputError(f"the config names the component {unknown[0]!r}; there are: {known}")
    if adapters:
        from greenroom.pipeline.adapters.loading import with_adapters

        if options.for_component(spec.decoder_name).backend == "ort":
            raise InputError("adapters need the native back end, and the backend is ort")
        spec = with_adapters(spec, adapters)
    if options.draft:
        return with_draft(spec, open_package(options.draft, EngineOptions()))
    return spec
