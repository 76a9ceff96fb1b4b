"""What the bodies of requests have in common, and how one is checked."""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import ErrorDetails

from greenroom.pipeline.request import MAX_CHOICES, RequestOptions
from greenroom.protocols.errors import ApiError, Json

# They change no answer, but the service keeps its caches apart by them.
CALLER_NAMES = ("user", "safety_identifier", "prompt_cache_key", "cache_salt")

_SHOWN_CHARS = 200  # of a name that the client made up

TokenId = Annotated[int, Field(ge=0, lt=2**31)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Stop = Annotated[str, Field(min_length=1, max_length=1024)]
Biases = dict[
    Annotated[str, Field(pattern="^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]
]


class Part(BaseModel):
    """Clients send back the messages that they got, with keys of their own, so those pass."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class Body(Part):
    """A parameter that is not a field is refused, unless it cannot change the answer."""

    model_config = ConfigDict(extra="forbid")
    # Parameters of no consequence, and others with the one value that asks for nothing.
    ignored: ClassVar[frozenset[str]] = frozenset(CALLER_NAMES)
    neutral: ClassVar[Mapping[str, object]] = {}

    model: str | None = None
    stream: bool = False

    @classmethod
    def read(cls, body: object) -> Self:
        if not isinstance(body, Mapping):
            raise ApiError(400, "the body must be a JSON object")
        given = {
            name: value
            for name, value in body.items()
            if value is not None and name not in cls.ignored and value != cls.neutral.get(name)
        }
        if unknown := next((str(name) for name in given if name not in cls.model_fields), None):
            raise unsupported(unknown[:_SHOWN_CHARS])
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise _invalid(error.errors(include_url=False, include_input=False)) from None


class StreamOptions(Part):
    include_usage: bool | None = None
    include_stages: bool | None = Field(
        default=None, description="Each chunk tells the seconds so far in each component."
    )


class GenerationBody(Body):
    stream_options: StreamOptions | None = None
    n: int = Field(default=1, ge=1, le=MAX_CHOICES)
    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float | None = Field(default=None, ge=0, le=1)
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: Annotated[Biases, Field(fail_fast=True)] | None = None
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64)
    stop: Stop | Annotated[list[Stop], Field(max_length=64, fail_fast=True)] | None = None

    # Beyond OpenAI's.
    top_k: int | None = Field(default=None, ge=-1, lt=2**31)
    min_p: float | None = Field(default=None, ge=0, le=1)
    repetition_penalty: float | None = Field(default=None, ge=0.01, le=100)
    stop_token_ids: list[TokenId] = Field(default=[], max_length=1000, fail_fast=True)
    ignore_eos: bool = False
    skip_special_tokens: bool | None = Field(
        default=None, description="By default, only those that frame a turn are left out."
    )
    include_stop_str_in_output: bool = False
    regex: str | None = None
    grammar: str | None = None

    def options(self) -> Json:
        """As `generate` takes them."""
        shared = GenerationBody.model_fields.keys() & RequestOptions.__annotations__.keys()
        options = self.model_dump(include={"n", *shared}, exclude_none=True)
        options["logit_bias"] = {int(t): bias for t, bias in (self.logit_bias or {}).items()}
        options["stop_tokens"] = self.stop_token_ids
        if self.top_k == -1:
            options["top_k"] = 0
        if self.top_p == 0:  # the smallest set of tokens that there is
            options |= {"top_p": 1, "top_k": 1}
        return options


def unsupported(param: str, what: str = "this parameter") -> ApiError:
    message = f"{param}: {what} is not supported"
    return ApiError(400, message, param=param, code="unsupported_parameter")


def invalid(param: str, problem: str) -> ApiError:
    return ApiError(400, f"{param}: {problem}", param=param, code="invalid_value")


def _invalid(problems: list[ErrorDetails]) -> ApiError:
    """A union has a problem for each member. The one that got furthest is the one meant."""
    first = (p for p in problems if p["loc"][:1] == problems[0]["loc"][:1])
    problem = max(first, key=lambda p: (len(p["loc"]), not p["type"].endswith("_type")))
    steps = [f"[{step}]" if isinstance(step, int) else f".{step}" for step in _path(problem)]
    param = "".join(steps).removeprefix(".")[:_SHOWN_CHARS] or "the body"
    if problem["type"] == "missing":
        return ApiError(400, f"{param} is required", param=param, code="missing_required_parameter")
    return invalid(param, problem["msg"].removeprefix("Value error, ")[: 2 * _SHOWN_CHARS])


def _path(problem: ErrorDetails) -> list[str | int]:
    """Without the steps that name a union's member: a type, or the tag after an item's index."""
    steps = [
        step
        for step in problem["loc"]
        if isinstance(step, int) or (step.isidentifier() and step.islower() and step != "str")
    ]
    tags = (at for at in range(2, len(steps)) if steps[at - 2] == "content")
    tag = next(tags, None)
    return [step for at, step in enumerate(steps) if at != tag]
