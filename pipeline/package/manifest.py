"""The schema of `inference_metadata.yaml`, as far as we read it. Other keys are ignored."""

from typing import Annotated, Any, Literal, Self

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
}

TokenIds = Annotated[list[int], BeforeValidator(lambda ids: ids if type(ids) is list else [ids])]


class Section(BaseModel):
    """Exporters write null for what they leave unset, so a null key is an absent one."""

    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, content: Any) -> Any:
        if not isinstance(content, dict):
            return content
        return {key: value for key, value in content.items() if value is not None}


class Absent(Section):
    kind: Literal["zeros"] = "zeros"
    shape: list[NonNegativeInt]


class OptionalInput(Section):
    absent: Absent


class Ports(Section):
    token_input: str | None = None
    attention_mask_input: str | None = None
    position_ids_input: str | None = None
    logits_output: str | None = None
    kv_inputs: list[str] = []
    kv_outputs: list[str] = []
    optional_inputs: dict[str, OptionalInput] = {}
    # Read only to be refused by name.
    state_pairs: Any = None
    cross_kv_inputs: Any = None
    static_cache: Any = None


class Attention(Section):
    head_dim: PositiveInt | None = None
    sliding_window: PositiveInt | None = None
    sink_tokens: Annotated[int, Field(ge=0, lt=2**31)] | None = None


class Model(Section):
    max_sequence_length: PositiveInt | None = None
    attention: Attention = Attention()
    io: Ports | None = None


class ComponentEntry(Section):
    filename: str
    type: str = ""
    tokenizer: str | None = None
    io: Ports | None = None


class Edge(Section):
    source: str = Field(alias="from")
    destination: str = Field(alias="to")
    dtype: str | None = None


class Stage(Section):
    strategy: "Strategy"


class Strategy(Section):
    kind: Literal["autoregressive", "single_pass", "single-pass", "composite"]
    decoder: str | None = None
    max_tokens: PositiveInt | None = None
    stages: list[Stage] = Field(default=[], max_length=64)


class Phase(Section):
    run_on: Literal["prompt_only", "every_step", "always"]
    when_present: str | None = None


class Vision(Section):
    image_placeholder_token_id: int | None = None
    image_token_id: int | None = None


class Positions(Section):
    input: str
    rank: int = 1


class Pipeline(Section):
    models: dict[str, ComponentEntry] = Field(min_length=1, max_length=64)
    dataflow: list[Edge] = []
    strategy: Strategy
    phases: dict[str, Phase] = {}
    vision: Vision = Vision()
    positions: Positions | None = None


class Tokens(Section):
    eos_token_id: TokenIds = []


class Generation(Section):
    do_sample: bool = False
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None


class Provenance(Section):
    format: PositiveInt

    @model_validator(mode="after")
    def _refuse_newer(self) -> Self:
        if self.format > PACKAGE_FORMAT:
            raise ValueError(f"package format {self.format} needs a newer greenroom")
        return self


class Manifest(Section):
    greenroom: Provenance | None = None  # first, since a newer format explains any other error
    required_capabilities: list[str] = []
    model: Model = Model()
    pipeline: Pipeline | None = None
    tokens: Tokens = Tokens()
    generation: Generation = Generation()
