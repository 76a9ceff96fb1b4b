"""The parameters that decide an answer's tokens. Every protocol's body takes them."""

from typing import Annotated

from pydantic import Field

from greenroom.pipeline.request import RequestOptions
from greenroom.protocols.errors import Json
from greenroom.protocols.parameters import Body, TokenId, invalid
from greenroom.protocols.vllm.structured import Choices, JsonSchema, StructuredOutputs, one_of

Penalty = Annotated[float, Field(ge=-2, le=2)]
Biases = dict[
    Annotated[str, Field(pattern="^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]
]


class SamplingBody(Body):
    ignored = Body.ignored | {"guided_decoding_backend"}

    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float | None = Field(default=None, ge=0, le=1)
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: Annotated[Biases, Field(fail_fast=True)] | None = None
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64)

    # Beyond OpenAI's.
    top_k: int | None = Field(default=None, ge=-1, lt=2**31)
    min_p: float | None = Field(default=None, ge=0, le=1)
    repetition_penalty: float | None = Field(default=None, ge=0.01, le=100)
    min_tokens: int | None = Field(default=None, ge=0, lt=2**31)
    stop_token_ids: list[TokenId] = Field(default=[], max_length=1000, fail_fast=True)
    ignore_eos: bool = False
    skip_special_tokens: bool | None = Field(
        default=None, description="By default, only those that frame a turn are left out."
    )
    include_stop_str_in_output: bool = False
    regex: str | None = None
    grammar: str | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: JsonSchema | None = None
    guided_regex: str | None = None
    guided_choice: Choices | None = None
    guided_grammar: str | None = None

    def options(self, schema: Json | None = None) -> Json:
        """As `generate` takes them. `schema` is one that was given in the protocol's own way."""
        shared = SamplingBody.model_fields.keys() & RequestOptions.__annotations__.keys()
        options = self.model_dump(include={"min_tokens", *shared}, exclude_none=True)
        options["logit_bias"] = {int(t): bias for t, bias in (self.logit_bias or {}).items()}
        options["stop_tokens"] = self.stop_token_ids
        if self.top_k == -1:
            options["top_k"] = 0
        if self.top_p == 0:  # the smallest set of tokens that there is
            options |= {"top_p": 1, "top_k": 1}
        return options | self._constraint(schema)

    def _constraint(self, schema: Json | None) -> Json:
        spellings: dict[str, Json] = {
            "the answer's format": {"json_schema": schema},
            "regex": {"regex": self.regex},
            "grammar": {"grammar": self.grammar},
            "guided_json": {"json_schema": self.guided_json},
            "guided_regex": {"regex": self.guided_regex},
            "guided_choice": {"grammar": one_of(self.guided_choice)},
            "guided_grammar": {"grammar": self.guided_grammar},
            **self.structured_outputs.constraints(),
        }
        given = [name for name, option in spellings.items() if None not in option.values()]
        if len(given) > 1:
            raise invalid(given[1], f"give only one of it and {given[0]}")
        return spellings[given[0]] if given else {}
