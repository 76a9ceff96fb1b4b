"""Choosing and opening each component's back end."""

import gc
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Generic, TypeVar

from greenroom.kernels.cuda import probe
from greenroom.pipeline.backends.devices import do_without_cuda, uses_cuda
from greenroom.pipeline.backends.native.compile.decoder import DecoderPlan
from greenroom.pipeline.backends.native.compile.trunk import Trunk
from greenroom.pipeline.backends.native.compile.weights.precision import BITS
from greenroom.pipeline.backends.native.run.loader import DecoderLoader
from greenroom.pipeline.backends.native.run.on_cpu import cpu_target
from greenroom.pipeline.backends.native.run.on_cuda import cuda_session, cuda_trunk
from greenroom.pipeline.backends.native.run.session import NativeSession
from greenroom.pipeline.backends.native.run.trunk import TrunkSession
from greenroom.pipeline.backends.seams import (
    ComponentSession,
    DeclinedError,
    NoCudaError,
    PipelineDecoderComponent,
)
from greenroom.pipeline.backends.sizing import DEFAULT_CHUNK, DEFAULT_GPU_SHARE
from greenroom.pipeline.backends.stages.decoder import StagedDecoder
from greenroom.pipeline.backends.stages.fitting import require_room
from greenroom.pipeline.backends.stages.stage import LocalUpstream, Upstream
from greenroom.pipeline.errors import InputError, ModelError
from greenroom.pipeline.options import EngineOptions
from greenroom.pipeline.package.graph import Graph
from greenroom.pipeline.package.packed import packed_folder
from greenroom.pipeline.package.spec import Component, PipelineSpec

logger = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True)
class Opened(Generic[T]):
    component: T
    declined: str | None = None  # why the native back end was tried and not taken


def open_decoder(
    spec: PipelineSpec, engine: EngineOptions, upstream: Upstream | None = None
) -> Opened[PipelineDecoderComponent]:
    """Without an `upstream`, all of its stages run in this process."""
    options, is_staged = engine.for_component(spec.decoder_name), engine.stage_count > 1
    if is_staged and options.backend == "ort":
        raise InputError("stages need the native back end: ort runs a graph whole")
    if is_staged and not upstream:  # then they share a GPU too
        share = engine.own(spec.decoder_name).gpu_share
        share = DEFAULT_GPU_SHARE if share is None else share
        engine = engine.with_own(spec.decoder_name, gpu_share=share / engine.stage_count)

    def native(on_cuda: bool) -> PipelineDecoderComponent:
        loader = DecoderLoader(spec, engine, on_cuda)

        def load(lowered: DecoderPlan, head: DecoderPlan | None = None) -> PipelineDecoderComponent:
            if is_staged:
                return StagedDecoder(loader, upstream or LocalUpstream(spec, engine), lowered, head)
            limits = loader.limits()
            require_room(loader, lowered, limits)
            return loader.load(lowered, limits, head)

        unused = None
        if spec.mtp and engine.speculate in ("auto", "mtp"):
            try:
                decoder = loader.lower(with_hidden=True)
                if decoder.embeds_tokens or not spec.per_token_inputs(spec.decoder):
                    return load(decoder, loader.lower_head(decoder))
            except (DeclinedError, InputError) as reason:
                unused = str(reason)
            gc.collect()  # an executor is a cycle, and the decoder needs its memory
        loaded = load(loader.lower())
        if unused:
            logger.warning("the head for multi-token prediction is not used: %s", unused)
        return loaded

    def ort(on_cuda: bool) -> PipelineDecoderComponent:
        from greenroom.pipeline.backends.ort.cuda import CudaSettings
        from greenroom.pipeline.backends.ort.decoder import OrtDecoder

        if options.precision in BITS:
            message = "%s does not apply: the decoder runs on ort, with its weights as they come"
            logger.warning(message, options.precision)
        if options.kv_precision == "int8":
            logger.warning("kv_precision does not apply: the decoder runs on ort")
        cuda = CudaSettings(options.precision == "f32") if on_cuda else None
        # Its chunk does not grow with the card: it may make logits for every row.
        limits = DecoderLoader(spec, engine, on_cuda).limits()
        limits = replace(limits, chunk=options.prefill_chunk or DEFAULT_CHUNK)
        return OrtDecoder(spec, limits, threads=options.thread_count, cuda=cuda)

    must_be_native = is_staged or options.backend == "native" or bool(spec.adapters)
    return _choose(spec.decoder, options, native, ort, must_be_native=must_be_native)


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
        return NativeSession(spec, component, cpu_target(spec, threads=threads, exact=exact))

    def encoder(on_cuda: bool) -> ComponentSession:
        from greenroom.pipeline.backends.native.run.encoder import NativeEncoder
        from greenroom.pipeline.backends.ort.cuda import CudaSettings

        open_trunk: Callable[[Trunk], ComponentSession]
        if on_cuda:
            open_trunk = partial(
                cuda_trunk, exact=exact, memory=own.memory_bytes, folder=packed_folder(spec)
            )
        else:
            target = cpu_target(spec, threads=threads, exact=exact, in_words=True)
            if target.library.name == "portable" and options.backend == "auto":
                raise DeclinedError("without SIMD kernels, ort is the faster")
            open_trunk = partial(TrunkSession, target=target)
        # An encoder is bound by arithmetic, not by its weights' size, so four bits gain it little.
        precision = (
            "int8" if options.precision == "int4" and not own.precision else options.precision
        )
        cuda = CudaSettings(exact, own.memory_bytes) if on_cuda else None
        return NativeEncoder(Graph(component.path), open_trunk, precision, threads, cuda)

    def ort(on_cuda: bool) -> ComponentSession:
        from greenroom.pipeline.backends.ort.blocked_attention import attend_in_blocks
        from greenroom.pipeline.backends.ort.cuda import CudaSettings
        from greenroom.pipeline.backends.ort.session import OrtSession

        cuda = CudaSettings(exact, own.memory_bytes) if on_cuda else None
        edited = attend_in_blocks(graph := Graph(component.path))
        return OrtSession(graph, threads=threads, edited=edited, cuda=cuda)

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
    on_cuda = uses_cuda(component.name, options)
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
            do_without_cuda(component.name, options, str(reason))
    return Opened(ort(False), declined)
