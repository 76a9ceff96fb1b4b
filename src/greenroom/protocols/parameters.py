"""What the bodies of requests have in common, and how one is checked."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import ErrorDetails

from greenroom.protocols.errors import ApiError, Json

# They change no answer, but the service keeps its caches apart by them.
CALLER_NAMES = ("user", "safety_identifier", "prompt_cache_key", "cache_salt")

_SHOWN_CHARS = 200  # of a name that the client made up

TokenId = Annotated[int, Field(ge=0, lt=2**31)]
Stop = Annotated[str, Field(min_length=1, max_length=1024)]
Stops = Annotated[list[Stop], Field(max_length=64, fail_fast=True)]


class Part(BaseModel):
    """Clients send back the messages that they got, with keys of their own, so those pass."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class Closed(Part):
    """Settings, among which one in the wrong place must not go unnoticed."""

    model_config = ConfigDict(extra="forbid")


class Body(Closed):
    """A parameter that is not a field is refused, unless it cannot change the answer."""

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
            raise cls.refusal_of(unknown[:_SHOWN_CHARS])
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise _invalid(error.errors(include_url=False, include_input=False), given) from None

    @classmethod
    def refusal_of(cls, name: str) -> ApiError:
        return unsupported(name)


def caller_names(body: object) -> list[object]:
    """Anthropic's clients put theirs in `metadata`."""
    if not isinstance(body, dict):
        return []
    user = metadata.get("user_id") if isinstance(metadata := body.get("metadata"), dict) else None
    return [user, *map(body.get, CALLER_NAMES)]


def unsupported(param: str, what: str = "this parameter") -> ApiError:
    message = f"{param}: {what} is not supported"
    return ApiError(400, message, param=param, code="unsupported_parameter")


def invalid(param: str, problem: str) -> ApiError:
    return ApiError(400, f"{param}: {problem}", param=param, code="invalid_value")


def _invalid(problems: list[ErrorDetails], body: Json) -> ApiError:
    """A union has a problem for each member. The one that got furthest is the one meant."""
    first = (p for p in problems if p["loc"][:1] == problems[0]["loc"][:1])
    problem = max(first, key=lambda p: (len(p["loc"]), not p["type"].endswith("_type")))
    steps = [f"[{step}]" if isinstance(step, int) else f".{step}" for step in _path(problem, body)]
    param = "".join(steps).removeprefix(".")[:_SHOWN_CHARS] or "the body"
    if problem["type"] == "missing":
        return ApiError(400, f"{param} is required", param=param, code="missing_required_parameter")
    return invalid(param, problem["msg"].removeprefix("Value error, ")[: 2 * _SHOWN_CHARS])


def _path(problem: ErrorDetails, body: Any) -> Iterator[str | int]:
    """The steps through the body, without those that only name a union's member."""
    for step in problem["loc"]:
        steps = (
            range(len(body)) if isinstance(body, list) else body if isinstance(body, dict) else ()
        )
        if step in steps:
            body = body[step]
            yield step
    if problem["type"] == "missing":
        yield problem["loc"][-1]
