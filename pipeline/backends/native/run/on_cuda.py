"""Opening a plan on a GPU. Whatever goes wrong there declines the native back end, and says why."""

import gc
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from greenroom.kernels.cuda import probe
from greenroom.kernels.cuda.device import CAPTURE_LOCK, DEVICE_ERRORS
from greenroom.kernels.cuda.fast import PLAIN_KERNELS, FastKernelError
from greenroom.kernels.cuda.target import CudaTarget
from greenroom.pipeline.backends.native.compile.decoder import DecoderPlan
from greenroom.pipeline.backends.native.compile.trunk import Trunk
from greenroom.pipeline.backends.native.compile.weights.stored import with_stored_blocks
from greenroom.pipeline.backends.native.run.check import check, check_session, check_trunk
from greenroom.pipeline.backends.native.run.decoder import NativeDecoder
from greenroom.pipeline.backends.native.run.mtp import load_with_head
from greenroom.pipeline.backends.native.run.session import NativeSession
from greenroom.pipeline.backends.native.run.trunk import TrunkSession
from greenroom.pipeline.backends.seams import DeclinedError, Limits
from greenroom.pipeline.errors import one_line
from greenroom.pipeline.package.spec import Component, PipelineSpec

logger = logging.getLogger(__name__)

T = TypeVar("T", NativeDecoder, NativeSession, TrunkSession)


def cuda_decoder(
    lowered: DecoderPlan,
    limits: Limits,
    *,
    exact: bool,
    capture: bool,
    head: DecoderPlan | None = None,
    byte_kv: bool = False,
    folder: Path | None = None,
) -> NativeDecoder:
    """`folder` caches the weights that are quantised at load."""
    lowered = replace(lowered, plan=with_stored_blocks(lowered.plan, folder))
    head = head and replace(head, plan=with_stored_blocks(head.plan, folder))

    def load(target: CudaTarget) -> NativeDecoder:
        decoder = load_with_head(lowered, head, target, limits, capture=capture)
        check(decoder, lowered)
        if head and decoder.mtp:
            check(decoder.mtp, head)
        return decoder

    return _with_sound_kernels(load, exact=exact, byte_kv=byte_kv)


def cuda_session(spec: PipelineSpec, component: Component, *, exact: bool) -> NativeSession:
    def load(target: CudaTarget) -> NativeSession:
        session = NativeSession(spec, component, target)
        check_session(session)
        return session

    return _with_sound_kernels(load, exact=exact)


def cuda_trunk(
    trunk: Trunk, *, exact: bool, memory: int | None, folder: Path | None = None
) -> TrunkSession:
    trunk = replace(trunk, plan=with_stored_blocks(trunk.plan, folder))

    def load(target: CudaTarget) -> TrunkSession:
        session = TrunkSession(trunk, target, memory, CAPTURE_LOCK)
        check_trunk(session, trunk)
        return session

    return _with_sound_kernels(load, exact=exact)


def _with_sound_kernels(
    load: Callable[[CudaTarget], T], *, exact: bool, byte_kv: bool = False
) -> T:
    """Load again without each fast kernel that fails. The weights stay on the device meanwhile."""
    fallbacks = []
    with _declining():
        target = CudaTarget(exact=exact, byte_kv=byte_kv)
        while True:
            try:
                loaded = load(target)
                break
            except FastKernelError as error:
                if probe.why_unavailable():  # a kernel that faults takes the context with it
                    raise
                target.fast.give_up(error.kernel)
                plain = PLAIN_KERNELS[error.kernel]
                fallbacks.append(f"{error.kernel} gave way to {plain}: {one_line(error)}")
            gc.collect()  # for the memory of the executor that failed
    for fallback in fallbacks:
        logger.warning("the CUDA kernel %s", fallback)
    loaded.engine = replace(loaded.engine, fallbacks=tuple(fallbacks))
    return loaded


@contextmanager
def _declining() -> Iterator[None]:
    try:
        yield
    except DEVICE_ERRORS as error:
        raise DeclinedError(f"the CUDA target failed: {one_line(error)}") from error
