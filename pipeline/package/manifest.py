"""The schema of `inference_metadata.yaml`, as far as we read it. Other keys are ignored."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, NonNegativeInt, PositiveInt

FILE_NAMES = ("inference_metadata.yaml", "inference_metadata.yml", "inference_metadata.json")

# The version of what `greenroom pull` writes. Packages of every earlier version must keep opening.
PACKAGE_FORMAT = 1

TokenIds = Annotated[
    list[int], BeforeValidator(lambda ids: [ids] if isinstance(ids, int) else ids or [])
]


class Absent(BaseModel):
    kind: Literal["zeros"] = "zeros"
    shape: list[NonNegativeInt]


class OptionalInput(BaseModel):
    absent: Absent


class Ports(BaseModel):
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


class Attention(BaseModel):
    head_dim: PositiveInt | None = None
    sliding_window: PositiveInt | None = None
    sink_tokens: Annotated[int, Field(ge=0, lt=2**31)] | None = None


class Model(BaseModel):
    max_sequence_length: PositiveInt | None = None
    attention: Attention = Attention()
    io: Ports | None = None


class ComponentEntry(BaseModel):
    filename: str
    type: str = ""
    tokenizer: str | None = None
    io: Ports | None = None


class Edge(BaseModel):
    source: str = Field(alias="from")
    destination: str = Field(alias="to")
    dtype: str | None = None


class Stage(BaseModel):
    strategy: "Strategy"


class Strategy(BaseModel):
    kind: Literal["autoregressive", "single_pass", "single-pass", "composite"]
    decoder: str | None = None
    max_tokens: PositiveInt | None = None
    stages: list[Stage] = Field([], max_length=64)


class Phase(BaseModel):
    run_on: Literal["prompt_only", "every_step", "always"]
    when_present: str | None = None


class Vision(BaseModel):
    image_placeholder_token_id: int | None = None
    image_token_id: int | None = None


class Positions(BaseModel):
    input: str
    rank: int = 1


class Pipeline(BaseModel):
    models: dict[str, ComponentEntry] = Field(min_length=1, max_length=64)
    dataflow: list[Edge] = []
    strategy: Strategy
    phases: dict[str, Phase] = {}
    vision: Vision = Vision()
    positions: Positions | None = None


class Tokens(BaseModel):
    eos_token_id: TokenIds = []


class Generation(BaseModel):
    do_sample: bool = False
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None


class Provenance(BaseModel):
    format: PositiveInt


class Manifest(BaseModel):
    greenroom: Provenance | None = None
    model: Model = Model()
    pipeline: Pipeline | None = None
    tokens: Tokens = Tokens()
    generation: Generation = Generation()
