"""The schema of `inference_metadata.yaml`, as far as we read it."""

# ruff: noqa: RUF012  (pydantic copies its defaults)

from typing import Annotated, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveInt,
    model_validator,
)

from greenroom.pipeline.package.layouts.generation import Generation
from greenroom.pipeline.package.settings import Section, TokenIds, Unsupported

FILE_NAMES = ("inference_metadata.yaml", "inference_metadata.yml", "inference_metadata.json")

# The version of what `greenroom pull` writes. Packages of every earlier version must keep opening.
PACKAGE_FORMAT = 1

# What a package may demand in `required_capabilities`.
CAPABILITIES = {
    "kv_cache",
    "grouped_query_attention",
    "multi_head_attention",
    "autoregressive_every_step_components",
    "image_preprocessing_program",
    "packed_image_outputs",
    "position_program",
    "multi_axis_positions",
    "loop_carried_state",
}


def _refusing(*values: str) -> BeforeValidator:
    """For the values that the format has and we do not run."""

    def check(value: object) -> object:
        if value in values:
            raise ValueError(f"`{value}` is not supported")
        return value

    return BeforeValidator(check)


RunOn = Annotated[
    Literal["prompt_only", "every_step", "always"], _refusing("final_only", "on_demand")
]


class Absent(Section):
    kind: Literal["zeros"] = "zeros"
    shape: list[NonNegativeInt | str]


class OptionalInput(Section):
    unread = "presence"

    absent: Absent


class StatePair(Section):
    input: str
    output: str
    init: Literal["zeros"] = "zeros"
    update: Literal["replace"] = "replace"


class Spans(Section):
    last_key_input: str
    token_ids: Annotated[TokenIds, Field(min_length=1)]
    max_span: Annotated[int, Field(ge=1, le=8192)]


class Switch(Section):
    input: str
    after: PositiveInt


class Ports(Section):
    unread = "inputs outputs kv_update"

    sequence_source: Literal["token_ids", "inputs_embeds"] | None = None
    token_input: str | None = None
    inputs_embeds_input: str | None = None
    encoder_hidden_states_input: str | None = None
    audio_features_input: str | None = None
    attention_mask_input: str | None = None
    position_ids_input: str | None = None
    bidirectional: Spans | None = None
    length_switch: Switch | None = None
    logits_output: str | None = None
    hidden_output: str | None = None
    kv_inputs: list[str] = []
    kv_outputs: list[str] = []
    kv_ownership: Annotated[Literal["owned"], _refusing("shared")] = "owned"
    cross_kv_inputs: list[str] = []
    cross_kv_outputs: list[str] = []
    state_pairs: list[StatePair] = []
    optional_inputs: dict[str, OptionalInput] = {}
    static_cache: Unsupported = None


class Attention(Section):
    unread = "type num_attention_heads num_kv_heads"

    head_dim: PositiveInt | None = None
    sliding_window: PositiveInt | None = None
    sink_tokens: Annotated[int, Field(ge=0, lt=2**31)] | None = None


class Model(Section):
    unread = "architecture vocab_size mixture_of_experts"

    max_sequence_length: PositiveInt | None = None
    attention: Attention = Attention()
    io: Ports | None = None


class ComponentEntry(Section):
    unread = "device_preference"

    filename: str
    type: str = ""
    tokenizer: str | None = None
    io: Ports | None = None


class Mtp(Section):
    filename: str
    hidden_input: str
    io: Ports


class Edge(Section):
    unread = "device_transfer"

    source: str = Field(alias="from")
    destination: str = Field(alias="to")
    dtype: str | None = None


class Stage(Section):
    unread = "name"

    strategy: "Strategy"
    run_on: RunOn | None = None


class Strategy(Section):
    unread = "denoiser outer inner num_code_groups"

    kind: Annotated[
        Literal["autoregressive", "single_pass", "single-pass", "composite"],
        _refusing("iterative", "nested_autoregressive"),
    ]
    model: str | None = None
    decoder: str | None = None
    max_tokens: PositiveInt | None = None
    stages: list[Stage] = Field(default=[], max_length=64)


Stage.model_rebuild()


class Phase(Section):
    run_on: RunOn
    when_present: str | None = None


class Vision(Section):
    unread = """token_count_source token_count_summary tokens_per_tile tokens_per_patch
        row_separator_token_id column_separator_token_id thumbnail_order placeholder_per_image
        processor_summaries token_pooling_factor max_tokens_per_image"""

    image_placeholder_token_id: int | None = None
    image_token_id: int | None = None


class Positions(Section):
    unread = "tensor_rank axes sections dtype generation processor_summaries continuation"

    input: str
    rank: Annotated[int, Field(ge=1, le=16)] = 1


class Pipeline(Section):
    unread = "audio"

    models: dict[str, ComponentEntry] = Field(min_length=1, max_length=64)
    dataflow: list[Edge] = []
    strategy: Strategy
    phases: dict[str, Phase] = {}
    vision: Vision = Vision()
    positions: Positions | None = None


class Tokens(Section):
    unread = "bos_token_id pad_token_id decoder_start_token_id image_token_id audio_token_id"

    eos_token_id: TokenIds = []


class Provenance(Section):
    unread = "source"

    format: PositiveInt

    @model_validator(mode="after")
    def _refuse_newer(self) -> Self:
        if self.format > PACKAGE_FORMAT:
            raise ValueError(f"package format {self.format} needs a newer greenroom")
        return self


class Manifest(Section):
    unread = """schema_version kv_cache preprocessing quantization strategy speculative
        structured_output hardware_requirements"""

    greenroom: Provenance | None = None  # first, since a newer format explains any other error
    required_capabilities: list[str] = []
    model: Model = Model()
    pipeline: Pipeline | None = None
    mtp: Mtp | None = None
    tokens: Tokens = Tokens()
    generation: Generation = Generation()
