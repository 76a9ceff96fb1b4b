"""Choosing and opening each component's back end."""

import gc
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Generic, TypeVar

from greenroom.kernels.cpu.library import NOT_COMPILED, best_library
from greenroom.kernels.cpu.target import CpuTarget
from greenroom.kernels.cuda import probe
from greenroom.kernels.cuda.device import Device
from greenroom.pipeline.backends.native.compile.decoder import DecoderPlan, lower_decoder
from greenroom.pipeline.backends.native.compile.precision import BITS, at_precision
from greenroom.pipeline.backends.native.compile.trunk import Trunk
from greenroom.pipeline.backends.native.run.decoder import NativeDecoder
from greenroom.pipeline.backends.native.run.mtp import load_with_head
from greenroom.pipeline.backends.native.run.on_cuda import cuda_decoder, cuda_session, cuda_trunk
from greenroom.pipeline.backends.native.run.session import NativeSession
from greenroom.pipeline.backends.native.run.trunk import TrunkSession
from greenroom.pipeline.backends.seams import (
    ComponentSession,
    DeclinedError,
    Limits,
    NoCudaError,
    PipelineDecoderComponent,
)
from greenroom.pipeline.backends.sizing import DEFAULT_CHUNK, GIB, gpu_budget, gpu_chunk
from greenroom.pipeline.errors import InputError, ModelError
from greenroom.pipeline.files import home
from greenroom.pipeline.options import ComponentOptions, EngineOptions
from greenroom.pipeline.package.fingerprint import weights_fingerprint
from greenroom.pipeline.package.graph import Graph
from greenroom.pipeline.package.spec import Component, PipelineSpec

logger = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True)
class Opened(Generic[T]):
    component: T
    declined: str | None = None  # why the native back end was tried and not taken


def open_decoder(spec: PipelineSpec, engine: EngineOptions) -> Opened[PipelineDecoderComponent]:
    options, own = engine.for_component(spec.decoder_name), engine.own(spec.decoder_name)
    context = min(spec.context, options.max_context or spec.context)
    exact, threads = options.precision == "f32", options.thread_count
    byte_kv = options.kv_precision == "int8"

    def limits(on_cuda: bool, *, is_native: bool = True) -> Limits:
        memory, chunk = _memory(own), DEFAULT_CHUNK
        if on_cuda:
            gpu = Device()
            memory = gpu_budget(*gpu.free_and_total_bytes(), memory=memory, share=own.gpu_share)
            if is_native:  # ort may make logits for every row
                chunk = gpu_chunk(gpu.processors, memory)
        span = spec.io.bidirectional.longest if spec.io.bidirectional else 0
        return Limits(context, options.prefill_chunk or chunk, options.kv_pages, memory, span=span)

    def lower(own: PipelineSpec, *, with_hidden: bool = False) -> DecoderPlan:
        lowered = lower_decoder(
            own,
            with_embedding=_may_absorb_embedding(spec, engine),
            quantising=options.precision in BITS,
            with_hidden=with_hidden,
            lender=spec.decoder if own is spec.mtp else None,
        )
        return replace(lowered, plan=at_precision(lowered.plan, options.precision))

    def native(on_cuda: bool) -> PipelineDecoderComponent:
        def load(lowered: DecoderPlan, head: DecoderPlan | None = None) -> NativeDecoder:
            room, capture = limits(on_cuda), options.capture
            if on_cuda:
                return cuda_decoder(
                    lowered,
                    room,
                    exact=exact,
                    capture=capture,
                    head=head,
                    byte_kv=byte_kv,
                    folder=_packed(spec),
                )
            target = _cpu_target(spec, threads=threads, exact=exact, byte_kv=byte_kv)
            return load_with_head(lowered, head, target, room, capture=capture)

        if spec.mtp and engine.speculate in ("auto", "mtp"):
            try:
                decoder = lower(spec, with_hidden=True)
                if decoder.embeds_tokens or not spec.per_token_inputs(spec.decoder):
                    return load(decoder, lower(spec.mtp, with_hidden=True))
            except (DeclinedError, InputError) as reason:
                logger.warning("the head for multi-token prediction is not used: %s", str(reason))
            gc.collect()  # an executor is a cycle, and the decoder needs its memory
        return load(lower(spec))

    def ort(on_cuda: bool) -> PipelineDecoderComponent:
        from greenroom.pipeline.backends.ort.cuda import CudaSettings
        from greenroom.pipeline.backends.ort.decoder import OrtDecoder

        if options.precision in BITS:
            message = "%s does not apply: the decoder runs on ort, with its weights as they come"
            logger.warning(message, options.precision)
        if byte_kv:
            logger.warning("kv_precision does not apply: the decoder runs on ort")
        cuda = CudaSettings(exact) if on_cuda else None
        return OrtDecoder(spec, limits(on_cuda, is_native=False), threads=threads, cuda=cuda)

    return _choose(spec.decoder, options, native, ort, must_be_native=options.backend == "native")


def open_session(
    spec: PipelineSpec, component: Component, engine: EngineOptions
) -> Opened[ComponentSession]:
    """`backend="native"` binds the decoder alone, unless the component's own options say it."""
    options, own = engine.for_component(component.name), engine.own(component.name)
    exact = options.precision == "f32"
    # A table look-up gains nothing from threads, which would only take cores from the decoder.
    threads = 1 if component.every_step else options.thread_count

    def native(on_cuda: bool) -> ComponentSession:
        if not component.token_input and not spec.per_token_inputs(component):
            return encoder(on_cuda)
        if on_cuda:
            return cuda_session(spec, component, exact=exact)
        return NativeSession(spec, component, _cpu_target(spec, threads=threads, exact=exact))

    def encoder(on_cuda: bool) -> ComponentSession:
        from greenroom.pipeline.backends.native.run.encoder import NativeEncoder
        from greenroom.pipeline.backends.ort.cuda import CudaSettings

        open_trunk: Callable[[Trunk], ComponentSession]
        if on_cuda:
            open_trunk = partial(cuda_trunk, exact=exact, memory=_memory(own), folder=_packed(spec))
        else:
            target = _cpu_target(spec, threads=threads, exact=exact, in_words=True)
            if target.library.name == "portable" and options.backend == "auto":
                raise DeclinedError("without SIMD kernels, ort is the faster")
            open_trunk = partial(TrunkSession, target=target)
        # An encoder is bound by arithmetic, not by its weights' size, so four bits gain it little.
        precision = (
            "int8" if options.precision == "int4" and not own.precision else options.precision
        )
        cuda = CudaSettings(exact, _memory(own)) if on_cuda else None
        return NativeEncoder(Graph(component.path), open_trunk, precision, threads, cuda)

    def ort(on_cuda: bool) -> ComponentSession:
        from greenroom.pipeline.backends.ort.cuda import CudaSettings
        from greenroom.pipeline.backends.ort.session import OrtSession

        cuda = CudaSettings(exact, _memory(own)) if on_cuda else None
        return OrtSession(Graph(component.path), threads=threads, cuda=cuda)

    return _choose(component, options, native, ort, must_be_native=own.backend == "native")


def _choose(
    component: Component,
    options: EngineOptions,
    native: Callable[[bool], T],
    ort: Callable[[bool], T],
    *,
    must_be_native: bool,
) -> Opened[T]:
    """`native` and `ort` are told whether to open on CUDA."""

    def do_without_cuda(reason: str) -> None:
        if options.device == "cuda":
            raise InputError(f"{component.name} cannot run on CUDA: {reason}") from None
        logger.warning("%s runs on the CPU: %s", component.name, reason)

    on_cuda = options.device == "cuda" or (options.device == "auto" and probe.has_gpu())
    if on_cuda and (missing := probe.why_unavailable()):
        do_without_cuda(missing)
        on_cuda = False

    declined = None
    if options.backend != "ort":
        try:
            return Opened(native(on_cuda))
        except DeclinedError as reason:
            declined = str(reason)
        if must_be_native:
            raise ModelError(f"native declines {component.name}: {declined}")
    if on_cuda:
        gc.collect()  # a declined executor is a cycle, and ONNX Runtime needs its memory
        try:
            if declined and probe.why_unavailable():
                raise NoCudaError(declined)  # a kernel that faults takes the context with it
            return Opened(ort(True), declined)
        except NoCudaError as reason:
            do_without_cuda(str(reason))
    return Opened(ort(False), declined)


def _memory(own: ComponentOptions) -> int | None:
    return max(1, int(own.memory_gib * GIB)) if own.memory_gib else None


def _may_absorb_embedding(spec: PipelineSpec, options: EngineOptions) -> bool:
    backends = {options.for_component(c.name).backend for c in spec.step_components}
    return not options.route_steps and "ort" not in backends


def _cpu_target(
    spec: PipelineSpec, *, threads: int, exact: bool, in_words: bool = False, byte_kv: bool = False
) -> CpuTarget:
    library = best_library()
    if library is None:
        raise DeclinedError(NOT_COMPILED)
    return CpuTarget(
        library,
        threads=threads,
        exact=exact,
        in_words=in_words,
        byte_kv=byte_kv,
        packed_folder=_packed(spec),
    )


def _packed(spec: PipelineSpec) -> Path:
    return home() / "packed" / weights_fingerprint(spec)
