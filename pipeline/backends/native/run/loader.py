"""A package's decoder on the native back end, as the options ask: lowered, sized and loaded."""

from dataclasses import dataclass, replace

from greenroom.kernels.cuda.device import Device
from greenroom.kernels.plan import FULL
from greenroom.pipeline.backends.native.compile.decoder import DecoderPlan, lower_decoder
from greenroom.pipeline.backends.native.compile.weights.precision import BITS, at_precision
from greenroom.pipeline.backends.native.run.decoder import NativeDecoder
from greenroom.pipeline.backends.native.run.mtp import load_with_head
from greenroom.pipeline.backends.native.run.on_cpu import cpu_target
from greenroom.pipeline.backends.native.run.on_cuda import cuda_decoder
from greenroom.pipeline.backends.seams import DeclinedError, Limits
from greenroom.pipeline.backends.sizing import DEFAULT_CHUNK, gpu_budget, gpu_chunk
from greenroom.pipeline.options import EngineOptions
from greenroom.pipeline.package.packed import packed_folder
from greenroom.pipeline.package.spec import PipelineSpec


@dataclass(frozen=True)
class DecoderLoader:
    spec: PipelineSpec
    engine: EngineOptions
    on_cuda: bool

    @property
    def options(self) -> EngineOptions:
        return self.engine.for_component(self.spec.decoder_name)

    @property
    def context(self) -> int:
        return min(self.spec.context, self.options.max_context or self.spec.context)

    def limits(self) -> Limits:
        """For what this process's device has free now."""
        options, own = self.options, self.engine.own(self.spec.decoder_name)
        memory, chunk = own.memory_bytes, DEFAULT_CHUNK
        if self.on_cuda:
            gpu = Device()
            memory = gpu_budget(*gpu.free_and_total_bytes(), memory=memory, share=own.gpu_share)
            chunk = gpu_chunk(gpu.processors, memory)
        span = spans.longest if (spans := self.spec.io.bidirectional) else 0
        chunk = options.prefill_chunk or chunk
        return Limits(self.context, chunk, options.kv_pages, memory, span=span)

    def lower(self, *, with_hidden: bool = False) -> DecoderPlan:
        return self._lower(self.spec, with_hidden=with_hidden)

    def lower_head(self, decoder: DecoderPlan) -> DecoderPlan:
        """The package's head for multi-token prediction."""
        assert self.spec.mtp
        head = self._lower(self.spec.mtp, with_hidden=True)
        if set(head.plan.groups.values()) != {FULL}:
            raise DeclinedError("it has other layers than full attention")
        if (head.embeds_tokens, head.axes_port) != (decoder.embeds_tokens, decoder.axes_port):
            raise DeclinedError("it does not take tokens and positions as the decoder does")
        return head

    def load(
        self, lowered: DecoderPlan, limits: Limits, head: DecoderPlan | None = None
    ) -> NativeDecoder:
        options = self.options
        exact, byte_kv = options.precision == "f32", options.kv_precision == "int8"
        if self.on_cuda:
            return cuda_decoder(
                lowered,
                limits,
                exact=exact,
                capture=options.capture,
                head=head,
                byte_kv=byte_kv,
                folder=packed_folder(self.spec),
            )
        target = cpu_target(self.spec, threads=options.thread_count, exact=exact, byte_kv=byte_kv)
        return load_with_head(lowered, head, target, limits, capture=options.capture)

    def _lower(self, own: PipelineSpec, *, with_hidden: bool) -> DecoderPlan:
        spec, engine, precision = self.spec, self.engine, self.options.precision
        backends = {engine.for_component(c.name).backend for c in spec.step_components}
        lowered = lower_decoder(
            own,
            with_embedding=not engine.route_steps and "ort" not in backends,
            quantising=precision in BITS,
            with_hidden=with_hidden,
            lender=spec.decoder if own is spec.mtp else None,
        )
        return replace(lowered, plan=at_precision(lowered.plan, precision))
