"""From a folder with a `genai_config.json` to a `PipelineSpec`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt

from greenroom.pipeline.files import file_within, read_settings
from greenroom.pipeline.package.graph import Graph
from greenroom.pipeline.package.layouts.conventions import DECODER, Part, encoder_modality, wire
from greenroom.pipeline.package.layouts.generation import Generation
from greenroom.pipeline.package.settings import Section, TokenIds, Unsupported
from greenroom.pipeline.package.spec import PipelineSpec

FILE_NAME = "genai_config.json"


def _names_only(roles: Any) -> Any:
    if not isinstance(roles, dict):
        return roles
    return {role: name for role, name in roles.items() if isinstance(name, str)}


Roles = Annotated[dict[str, str], BeforeValidator(_names_only)]


class SessionOptions(Section):
    custom_ops_library: Unsupported = None


class Entry(Section):
    pipeline: Unsupported = None  # first, since such an entry has no file name either
    adapter_filename: Unsupported = None
    filename: str
    head_size: PositiveInt | None = None
    inputs: Roles = Field(default_factory=dict)
    outputs: Roles = Field(default_factory=dict)
    session_options: SessionOptions = SessionOptions()


class Model(Section):
    encoder_decoder_init: Unsupported = None
    joiner: Unsupported = None
    decoder: Entry
    embedding: Entry | None = None
    encoder: Entry | None = None
    vision: Entry | None = None
    speech: Entry | None = None
    context_length: NonNegativeInt = 0
    eos_token_id: TokenIds = Field(default_factory=list)
    image_token_id: int | None = None
    audio_token_id: int | None = None


class Config(Section):
    model: Model
    search: Generation = Generation()


def read(folder: Path) -> PipelineSpec:
    config = Config.model_validate(read_settings(folder, FILE_NAME))
    model, parts = config.model, {}

    def part(entry: Entry, modality: str | None = None, *, every_step: bool = False) -> Part:
        graph = Graph(file_within(folder, entry.filename))
        return Part(graph, every_step, modality, entry.inputs, entry.outputs)

    if model.vision:
        parts["vision_encoder"] = part(model.vision, "image")
    if model.speech:
        parts["audio_encoder"] = part(model.speech, "audio")
    if model.encoder:
        encoder = part(model.encoder)
        modality = encoder_modality([*encoder.graph.inputs, *encoder.inputs])
        parts["encoder"] = replace(encoder, modality=modality)
    if model.embedding:
        parts["embedding"] = part(model.embedding, every_step=True)
    parts[DECODER] = part(model.decoder, every_step=True)

    tokens = {"image": model.image_token_id, "audio": model.audio_token_id}
    encoded = {part.modality for part in parts.values()} if model.embedding else set()
    return wire(
        folder,
        parts,
        head_size=model.decoder.head_size,
        context=model.context_length,
        eos_tokens=tuple(model.eos_token_id),
        placeholders={
            m: token for m, token in tokens.items() if m in encoded and token is not None
        },
        generation=config.search.defaults(),
        stated_generation=config.search.stated(),
    )
