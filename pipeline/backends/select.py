"""Choosing and opening each component's back end."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from greenroom.kernels.cpu.library import NOT_COMPILED, best_library
from greenroom.kernels.cpu.target import CpuTarget
from greenroom.kernels.executor import Target
from greenroom.pipeline.backends.native.decoder import NativeDecoder
from greenroom.pipeline.backends.native.lowering import lower_decoder
from greenroom.pipeline.backends.native.session import NativeSession
from greenroom.pipeline.backends.seams import (
    ComponentSession,
    DeclinedError,
    Limits,
    PipelineDecoderComponent,
)
from greenroom.pipeline.errors import InputError, ModelError
from greenroom.pipeline.files import home
from greenroom.pipeline.options import EngineOptions
from greenroom.pipeline.package.fingerprint import weights_fingerprint
from greenroom.pipeline.package.graph import Graph
from greenroom.pipeline.package.spec import Component, PipelineSpec

T = TypeVar("T")


@dataclass(frozen=True)
class Opened(Generic[T]):
    component: T
    declined: str | None = None  # why the native back end was tried and not taken


def open_decoder(spec: PipelineSpec, engine: EngineOptions) -> Opened[PipelineDecoderComponent]:
    options = engine.for_component(spec.decoder_name)
    context = min(spec.context, options.max_context or spec.context)
    limits = Limits(context, options.prefill_chunk, options.kv_pages)

    def native() -> PipelineDecoderComponent:
        target = _target(spec, options, options.thread_count)
        lowered = lower_decoder(spec, with_embedding=_may_absorb_embedding(spec, engine))
        return NativeDecoder(lowered, target, limits, capture=options.capture)

    def ort() -> PipelineDecoderComponent:
        from greenroom.pipeline.backends.ort.decoder import OrtDecoder

        return OrtDecoder(spec, limits, threads=options.thread_count)

    return _choose(spec.decoder, options, native, ort, must_be_native=options.backend == "native")


def open_session(
    spec: PipelineSpec, component: Component, engine: EngineOptions
) -> Opened[ComponentSession]:
    """`backend="native"` binds the decoder alone, unless the component's own options say it."""
    options = engine.for_component(component.name)
    # A table look-up gains nothing from threads, which would only take cores from the decoder.
    threads = 1 if component.every_step else options.thread_count
    own = engine.components.get(component.name)

    def native() -> ComponentSession:
        return NativeSession(spec, component, _target(spec, options, threads))

    def ort() -> ComponentSession:
        from greenroom.pipeline.backends.ort.session import OrtSession

        return OrtSession(Graph(component.path), threads=threads)

    must_be_native = own is not None and own.backend == "native"
    return _choose(component, options, native, ort, must_be_native=must_be_native)


def _choose(
    component: Component,
    options: EngineOptions,
    native: Callable[[], T],
    ort: Callable[[], T],
    *,
    must_be_native: bool,
) -> Opened[T]:
    if options.device == "cuda":
        raise InputError("this build of greenroom has no CUDA target; use --device cpu")
    if options.backend == "ort":
        return Opened(ort())
    try:
        return Opened(native())
    except DeclinedError as reason:
        if must_be_native:
            raise ModelError(f"native declines {component.name}: {reason}") from None
        return Opened(ort(), declined=str(reason))


def _may_absorb_embedding(spec: PipelineSpec, options: EngineOptions) -> bool:
    backends = {options.for_component(c.name).backend for c in spec.step_components}
    return not options.route_steps and "ort" not in backends


def _target(spec: PipelineSpec, options: EngineOptions, threads: int) -> Target:
    library = best_library()
    if library is None:
        raise DeclinedError(NOT_COMPILED)
    packed = home() / "packed" / weights_fingerprint(spec)
    exact = options.precision == "f32"
    return CpuTarget(library, threads=threads, exact=exact, packed_folder=packed)
