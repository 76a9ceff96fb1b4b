"""From an Optimum or transformers.js export to a `PipelineSpec`."""

from pathlib import Path
from typing import Any

from pydantic import PositiveInt, model_validator

from greenroom.pipeline.errors import ModelError
from greenroom.pipeline.files import file_within
from greenroom.pipeline.package.graph import Graph
from greenroom.pipeline.package.layouts.conventions import DECODER, Part, encoder_modality, wire
from greenroom.pipeline.package.layouts.generation import Generation
from greenroom.pipeline.package.layouts.splice import splice
from greenroom.pipeline.package.layouts.variants import choose, graph_files
from greenroom.pipeline.package.settings import Section, read_as, spelled
from greenroom.pipeline.package.spec import PipelineSpec

_ENCODERS = {"vision_encoder": "image", "audio_encoder": "audio"}


class Config(Section):
    """What we need of transformers' config.json."""

    context: PositiveInt | None = spelled(
        None, "max_target_positions", "max_position_embeddings", "n_positions"
    )
    width: PositiveInt | None = spelled(None, "hidden_size", "d_model", "n_embd")
    heads: PositiveInt | None = spelled(
        None, "num_attention_heads", "decoder_attention_heads", "n_head"
    )
    head_dim: PositiveInt | None = None
    image: int | None = spelled(None, "image_token_id", "image_token_index")
    audio: int | None = spelled(None, "audio_token_id", "audio_token_index")

    @model_validator(mode="before")
    @classmethod
    def _look_into_the_text_model(cls, content: dict[str, Any]) -> dict[str, Any]:
        nested = (content.get(key) for key in ("text_config", "decoder"))
        return content | next((inner for inner in nested if isinstance(inner, dict)), {})

    @property
    def head_size(self) -> int | None:
        return self.head_dim or (self.width // self.heads if self.width and self.heads else None)


def read(folder: Path, variant: str | None) -> PipelineSpec:
    config = read_as(Config, folder, "config.json")
    generation = read_as(Generation, folder, "generation_config.json")
    files = choose(graph_files(folder), variant)
    graphs = {stem: Graph(file_within(folder, file)) for stem, file in files.items()}
    *_, decoder = graphs.values()
    if (tokens := decoder.inputs.get("input_ids")) and (tokens.shape or ())[1:] == (1,):
        raise ModelError(f"{decoder.path.name} takes one token a call, which is not supported")

    placeholders = {}
    if "encoder_model" in graphs:
        parts = _cross_attended(graphs, decoder)
    else:
        placeholders = {m: _placeholder(config, m) for s, m in _ENCODERS.items() if s in graphs}
        parts = _embedded(graphs, placeholders)
    return wire(
        folder,
        parts | {DECODER: Part(decoder, every_step=True)},
        head_size=config.head_size,
        context=config.context,
        placeholders=placeholders,
        generation=generation.defaults(),
        stated_generation=generation.stated(),
    )


def _cross_attended(graphs: dict[str, Graph], decoder: Graph) -> dict[str, Part]:
    encoder = graphs["encoder_model"]
    modality = encoder_modality(encoder.inputs)
    roles = {"encoder_hidden_states": "last_hidden_state"}
    parts = {"encoder": Part(encoder, modality=modality, outputs=roles)}
    # Of the unmerged pair, only the graph without a past projects the encoder's rows to cross-KV.
    if (first := graphs.get("decoder_model", decoder)) is not decoder:
        parts["cross_kv"] = Part(first, modality=modality)
    return parts


def _embedded(graphs: dict[str, Graph], placeholders: dict[str, int]) -> dict[str, Part]:
    parts = {s: Part(graphs[s], modality=m) for s, m in _ENCODERS.items() if s in graphs}
    if (embedding := graphs.get("embed_tokens")) is None:
        if parts:
            raise ModelError(f"{next(iter(parts))}.onnx needs an embed_tokens.onnx beside it")
        return parts
    encoders = [part for part in parts.values() if not part.output_for(*embedding.inputs)]
    parts["embedding"] = Part(embedding, every_step=True)
    if encoders:
        parts["splice"] = splice(embedding, encoders, placeholders)
    return parts


def _placeholder(config: Config, modality: str) -> int:
    token = config.image if modality == "image" else config.audio
    if token is None:
        raise ModelError(f"config.json has no {modality}_token_id to tell where features go")
    return token
