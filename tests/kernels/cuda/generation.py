"""An embedding and a decoder, from two files to tokens, with no Ray, pydantic or decode loop."""

from dataclasses import dataclass, field

from greenroom.kernels.draw import Draw, draw_key
from greenroom.pipeline.backends.seams import Chunk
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
    pages: list[int]
    temperature: float = 0.0
    answer: list[int] = field(default_factory=list)

    def chunk(self, start, end, extras=None, **fields):
        tokens = (self.prompt + self.answer)[start:end]
        draw = Draw(self.temperature, draw_key(self.pages[0], end))
        routed = extras(tokens) if extras else {}
        return Chunk(self.pages[0], tokens, start, self.pages, routed, draw=draw, **fields)


class Generator:
    """`extras` computes the routed tensors of some tokens, as the embedding's actor would."""

    def __init__(self, decoder, extras=None):
        self.decoder, self.extras = decoder, extras
        self.captured_steps = self.eager_steps = 0

    def prefill(self, request):
        for start in range(0, len(request.prompt), self.decoder.limits.chunk):
            end = min(start + self.decoder.limits.chunk, len(request.prompt))
            self.decoder.step([request.chunk(start, end, self.extras)])
            self.decoder.mirror_last_present_kv()
        request.answer += self.decoder.sample([None])

    def step(self, requests, **options):
        extras = None if self.decoder.embeds_tokens else self.extras
        ends = [len(request.prompt) + len(request.answer) for request in requests]
        chunks = [r.chunk(end - 1, end, extras) for r, end in zip(requests, ends, strict=True)]
        captured = self.decoder.step(chunks, **options)
        self.decoder.mirror_last_present_kv()
        self.captured_steps += captured
        self.eager_steps += not captured
        for request, token in zip(requests, self.decoder.sample([None] * len(ends)), strict=True):
            request.answer.append(token)

    def generate(self, requests, count):
        for request in requests:
            self.prefill(request)
        for _ in range(count - 1):
            self.step(requests)
        return [request.answer for request in requests]
