"""Opening a plan on a GPU. Whatever goes wrong there declines the native back end, and says why."""

from collections.abc import Iterator
from contextlib import contextmanager

from greenroom.kernels.cuda.device import CAPTURE_LOCK, DEVICE_ERRORS
from greenroom.kernels.cuda.target import CudaTarget
from greenroom.pipeline.backends.native.compile.decoder import DecoderPlan
from greenroom.pipeline.backends.native.compile.trunk import Trunk
from greenroom.pipeline.backends.native.run.check import check, check_trunk
from greenroom.pipeline.backends.native.run.decoder import NativeDecoder
from greenroom.pipeline.backends.native.run.session import NativeSession
from greenroom.pipeline.backends.native.run.trunk import TrunkSession
from greenroom.pipeline.backends.seams import DeclinedError, Limits
from greenroom.pipeline.errors import one_line
from greenroom.pipeline.package.spec import Component, PipelineSpec


def cuda_decoder(
    lowered: DecoderPlan, limits: Limits, *, exact: bool, capture: bool
) -> NativeDecoder:
    with _declining():
        decoder = NativeDecoder(lowered, CudaTarget(exact=exact), limits, capture=capture)
        check(decoder, lowered)
    return decoder


def cuda_session(spec: PipelineSpec, component: Component, *, exact: bool) -> NativeSession:
    with _declining():
        session = NativeSession(spec, component, CudaTarget(exact=exact))
        session.warm_up()
    return session


def cuda_trunk(trunk: Trunk, *, exact: bool, memory: int | None) -> TrunkSession:
    with _declining():
        session = TrunkSession(trunk, CudaTarget(exact=exact), memory, CAPTURE_LOCK)
        check_trunk(session, trunk)
    return session


@contextmanager
def _declining() -> Iterator[None]:
    try:
        yield
    except DEVICE_ERRORS as error:
        raise DeclinedError(f"the CUDA target failed: {one_line(error)}") from error
