"""Whether a component runs on CUDA."""

import logging

from greenroom.kernels.cuda import probe
from greenroom.pipeline.errors import InputError
from greenroom.pipeline.options import EngineOptions

logger = logging.getLogger(__name__)


def uses_cuda(name: str, options: EngineOptions) -> bool:
    wants_it = options.device == "cuda" or (options.device == "auto" and probe.has_gpu())
    if wants_it and (missing := probe.why_unavailable()):
        do_without_cuda(name, options, missing)
        return False
    return wants_it


def do_without_cuda(name: str, options: EngineOptions, reason: str) -> None:
    if options.device == "cuda":
        raise InputError(f"{name} cannot run on CUDA: {reason}") from None
    logger.warning("%s runs on the CPU: %s", name, reason)
