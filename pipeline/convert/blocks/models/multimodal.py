"""A package of encoders, an embedding that merges their features, and a decoder fed by it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from greenroom.pipeline.convert.blocks.decoder import SEQUENCE
from greenroom.pipeline.convert.blocks.models.features import Features
from greenroom.pipeline.convert.blocks.models.language import EMBEDS, LanguageModel
from greenroom.pipeline.convert.writer import GraphWriter, PackageWriter
from greenroom.pipeline.errors import ModelError

_COMPONENTS = {"image": "vision_encoder", "audio": "audio_encoder"}


@dataclass(frozen=True)
class Encoder:
    modality: Literal["image", "audio"]
    token: int  # the placeholder
    width: int
    write: Callable[[GraphWriter], str]  # all of its graph; the result is [placeholders, width]

    @property
    def name(self) -> str:
        return _COMPONENTS[self.modality]

    @property
    def port(self) -> str:
        return f"{self.modality}_features"

    @property
    def shape(self) -> tuple[str, int]:
        return f"{self.modality}_tokens", self.width

    def write_stand_in(self, graph: GraphWriter) -> str:
        return graph.op("Identity", graph.input("features", np.float32, self.shape))


@dataclass(frozen=True)
class Multimodal:
    language: LanguageModel
    encoders: Sequence[Encoder]

    def __post_init__(self) -> None:
        for encoder in self.encoders:
            if encoder.token not in range(self.language.vocab_size):
                token = f"the {encoder.modality} token {encoder.token}"
                raise ModelError(f"{token} is outside the vocabulary")

    def write(self, package: PackageWriter) -> dict[str, Any]:
        """Returns the manifest."""
        manifest, io = self.language.write_decoder(package, "decoder.onnx", embeds_tokens=False)
        for encoder in self.encoders:
            graph = GraphWriter(package)
            write = encoder.write if package.writes_encoders else encoder.write_stand_in
            graph.finish(write(graph), encoder.port, encoder.shape)
            graph.save(f"{encoder.name}.onnx")
        self._write_embedding(GraphWriter(package))
        return manifest | {"pipeline": self._pipeline(io)}

    def _write_embedding(self, graph: GraphWriter) -> None:
        tokens = graph.input("input_ids", np.int64, SEQUENCE)
        features = [
            Features(graph.input(each.port, np.float32, each.shape), each.width, each.token)
            for each in self.encoders
        ]
        for name, value in reversed(self.language.embed(graph, tokens, features).items()):
            graph.finish(value, name, (*SEQUENCE, *self.language.routed[name]))
        graph.save("embedding.onnx")

    def _pipeline(self, decoder_io: dict[str, Any]) -> dict[str, Any]:
        encoders = self.encoders
        optional = {
            e.port: {"presence": e.modality, "absent": {"kind": "zeros", "shape": [0, e.width]}}
            for e in encoders
        }
        embedding_io = {"token_input": "input_ids", "optional_inputs": optional}
        decoder_io = {"sequence_source": EMBEDS, "inputs_embeds_input": EMBEDS, **decoder_io}
        edges = [(e.name, "embedding", e.port) for e in encoders]
        edges += [("embedding", "decoder", port) for port in self.language.routed]
        pictures = [e.token for e in encoders if e.modality == "image"]
        return {
            "models": {
                **{e.name: {"filename": f"{e.name}.onnx", "type": e.name} for e in encoders},
                "embedding": {"filename": "embedding.onnx", "type": "encoder", "io": embedding_io},
                "decoder": {"filename": "decoder.onnx", "type": "decoder", "io": decoder_io},
            },
            "dataflow": [{"from": f"{a}.{port}", "to": f"{b}.{port}"} for a, b, port in edges],
            "strategy": {"kind": "autoregressive", "decoder": "decoder"},
            "phases": {
                **{e.name: {"run_on": "prompt_only", "when_present": e.modality} for e in encoders},
                "embedding": {"run_on": "every_step"},
                "decoder": {"run_on": "every_step"},
            },
        } | ({"vision": {"image_placeholder_token_id": pictures[0]}} if pictures else {})
