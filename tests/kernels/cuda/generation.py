"""An embedding and a decoder, from two files to tokens, with no Ray, pydantic or decode loop."""

from dataclasses import dataclass, field

from greenroom.kernels.draw import Draw, Want, draw_key
from greenroom.pipeline.backends.track import Track
from greenroom.pipeline.package.graph import Graph
from greenroom.pipeline.package.spec import Component, DecoderIO, PipelineSpec


def spec_of(folder, context, **io):
    """Every output of embedding.onnx is routed to the input of that name in decoder.onnx."""

    def component(name, **fields):
        graph = Graph(folder / f"{name}.onnx")
        return Component(name, graph.path, graph.inputs, graph.outputs, every_step=True, **fields)

    embedding, decoder = component("embedding", token_input="input_ids"), component("decoder")
    edges = {f"decoder.{port}": f"embedding.{port}" for port in embedding.outputs}
    presents = (port for port in decoder.outputs if port.startswith("present"))
    carried = {port.replace("present", "past_key_values"): port for port in presents}
    kv = {past: port for past, port in carried.items() if port.endswith(("key", "value"))}
    state = {past: port for past, port in carried.items() if past not in kv}
    positions = "position_ids" if "position_ids" in decoder.inputs else None
    ports = DecoderIO("logits", "attention_mask", positions, kv, state=state, **io)
    components = {"embedding": embedding, "decoder": decoder}
    return PipelineSpec(folder, components, edges, "decoder", ports, context)


@dataclass
class Request:
    prompt: list[int]
    lane: int = 0
    temperature: float = 0.0
    answer: list[int] = field(default_factory=list)
    track: Track | None = None
    top_p: float = 1.0

    def start(self, decoder, length=64):
        """Its pages are out of order."""
        self.track = Track(decoder, self.lane, length)
        for pages in self.track.pages.values():
            pages.reverse()
        return self

    def chunk(self, start, end, extras=None, wanted=1):
        tokens = self.prompt + self.answer
        wants = [Want(Draw(self.temperature, draw_key(self.lane, end), top_p=self.top_p))] * wanted
        return self.track.chunk(tokens, start, end, extras and extras(tokens[start:end]), wants)


class Generator:
    """`extras` computes the routed tensors of some tokens, as the embedding's actor would."""

    def __init__(self, decoder, extras=None):
        self.decoder, self.extras = decoder, extras
        self.captured_steps = self.eager_steps = 0

    def prefill(self, request, length=64):
        request.start(self.decoder, length)
        for start in range(0, len(request.prompt), self.decoder.limits.chunk):
            end = min(start + self.decoder.limits.chunk, len(request.prompt))
            outcome = self.decoder.step([request.chunk(start, end, self.extras)])
        self._accept([request], outcome)

    def step(self, requests, count=1, **options):
        """Each of `count` steps is submitted before the tokens of the last are read."""
        extras, last = None if self.decoder.embeds_tokens else self.extras, None
        lengths = [len(request.prompt) + len(request.answer) for request in requests]
        for done in range(count):
            spans = ((length + done - 1, length + done) for length in lengths)
            chunks = [r.chunk(*span, extras) for r, span in zip(requests, spans, strict=True)]
            outcome = self.decoder.step(chunks, **options)
            self.captured_steps += outcome.was_captured
            self.eager_steps += not outcome.was_captured
            if last:
                self._accept(requests, last)
            last = outcome
        self._accept(requests, last)

    def generate(self, requests, count, length=64):
        for request in requests:
            self.prefill(request, length)
        for steps in [count - 1] if self.decoder.embeds_tokens else [1] * (count - 1):
            self.step(requests, steps)
        return [request.answer for request in requests]

    @staticmethod
    def _accept(requests, outcome):
        for request, pick in zip(requests, outcome.picks(), strict=True):
            request.answer.append(int(pick[0]))
