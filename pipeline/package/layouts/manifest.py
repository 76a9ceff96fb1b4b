"""The schema of `inference_metadata.yaml`, as far as we read it."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    model_validator,
)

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

_FILTERS = {"top_k", "top_p", "min_p"}
_TRANSFORMERS_TOP_K = 50

TokenIds = Annotated[list[int], BeforeValidator(lambda ids: ids if type(ids) is list else [ids])]


def _refuse(value: object) -> None:
    if value:
        raise ValueError("this is not supported")


def _neutral(*values: object) -> BeforeValidator:
    """For a setting that we do not apply: only the values that ask for nothing pass."""

    def check(value: object) -> None:
        if value not in values:
            raise ValueError(f"{value!r} would change the answer, and is not supported")

    return BeforeValidator(check)


def _refusing(*values: str) -> BeforeValidator:
    """For the values that the format has and we do not run."""

    def check(value: object) -> object:
        if value in values:
            raise ValueError(f"`{value}` is not supported")
        return value

    return BeforeValidator(check)


Unsupported = Annotated[None, BeforeValidator(_refuse)]
RunOn = Annotated[
    Literal["prompt_only", "every_step", "always"], _refusing("final_only", "on_demand")
]


class Section(BaseModel):
    """Exporters write null for what they leave unset, so a null key is an absent one."""

    model_config = ConfigDict(allow_inf_nan=False)

    # The format's other keys, which get no warning. Most repeat what the graphs say.
    unread: ClassVar[str] = ""

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, content: Any) -> Any:
        if not isinstance(content, dict):
            return content
        return {key: value for key, value in content.items() if value is not None}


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


class PlainDecoding(Section):
    """transformers' other ways to choose tokens. We apply none, so each must be off."""

    num_beams: Annotated[None, _neutral(1)] = None
    min_length: Annotated[None, _neutral(0, 1)] = None  # it counts the prompt
    min_new_tokens: Annotated[None, _neutral(0)] = None
    no_repeat_ngram_size: Annotated[None, _neutral(0)] = None
    encoder_no_repeat_ngram_size: Annotated[None, _neutral(0)] = None
    encoder_repetition_penalty: Annotated[None, _neutral(1)] = None
    typical_p: Annotated[None, _neutral(1)] = None
    top_h: Annotated[None, _neutral(1)] = None
    epsilon_cutoff: Annotated[None, _neutral(0)] = None
    eta_cutoff: Annotated[None, _neutral(0)] = None
    penalty_alpha: Annotated[None, _neutral(0)] = None
    guidance_scale: Annotated[None, _neutral(1)] = None
    bad_words_ids: Annotated[None, _neutral([])] = None
    force_words_ids: Annotated[None, _neutral([])] = None
    sequence_bias: Annotated[None, _neutral([], {})] = None
    stop_strings: Annotated[None, _neutral([])] = None
    forced_bos_token_id: Annotated[None, _neutral()] = None
    forced_eos_token_id: Annotated[None, _neutral([])] = None
    exponential_decay_length_penalty: Annotated[None, _neutral()] = None
    dola_layers: Annotated[None, _neutral()] = None
    watermarking_config: Annotated[None, _neutral()] = None
    constraints: Annotated[None, _neutral([])] = None
    token_healing: Annotated[None, _neutral(False)] = None


class Generation(PlainDecoding):
    """A manifest's `generation`, transformers' generation_config.json, and GenAI's `search`."""

    unread = "max_length"

    do_sample: bool = False
    temperature: float | None = Field(default=None, ge=0, le=100)
    top_k: int | None = Field(default=None, lt=2**31)
    top_p: float | None = Field(default=None, ge=0, le=1)
    min_p: float | None = Field(default=None, ge=0, le=1)
    repetition_penalty: float | None = Field(default=None, ge=0.01, le=100)
    max_new_tokens: int | None = Field(default=None, ge=1, lt=2**31)
    suppress_tokens: list[NonNegativeInt] | None = None
    begin_suppress_tokens: list[NonNegativeInt] | None = None

    def stated(self) -> dict[str, Any]:
        """As a request's options, with nothing added. A batch's progress is keyed by these."""
        options = self.model_dump(include=_FILTERS | {"repetition_penalty"}, exclude_none=True)
        temperature = 1.0 if self.temperature is None else self.temperature
        return options | {"temperature": temperature if self.do_sample else 0.0}

    def defaults(self) -> dict[str, Any]:
        """What a request gets where it says nothing."""
        options = self.stated()
        if self.top_k == 1:  # a way to spell "greedy", which must not disable a temperature
            options = {name: options[name] for name in options.keys() - _FILTERS}
            options["temperature"] = 0.0
        elif self.top_k is None and self.do_sample:
            options["top_k"] = _TRANSFORMERS_TOP_K
        others = {
            "max_tokens": self.max_new_tokens,
            "suppressed_tokens": self.suppress_tokens,
            "suppressed_openings": self.begin_suppress_tokens,
        }
        is_off = {name for name in _FILTERS if options.get(name, 0) <= 0}
        options = {name: value for name, value in options.items() if name not in is_off}
        return options | {name: value for name, value in others.items() if value}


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
