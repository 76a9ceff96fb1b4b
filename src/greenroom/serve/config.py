"""All that an operator says about a service, as one flat mapping of flags' names to values."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from greenroom.pipeline.errors import InputError, one_line
from greenroom.pipeline.files import read_mapping
from greenroom.pipeline.options import EngineOptions
from greenroom.serve.settings import HttpSettings

_STUCK_SECONDS = 60  # clients give up long before a batch would


class Hosting(BaseModel, frozen=True):
    model: str = Field(min_length=1)
    port: int = Field(default=8000, ge=0, lt=2**16)
    drain_seconds: float = Field(default=30, ge=0, le=1e6)
    gpus: int | None = Field(default=None, ge=1)  # to plan for, on a cluster that has yet to grow


@dataclass(frozen=True)
class ServiceConfig:
    hosting: Hosting
    http: HttpSettings
    engine: EngineOptions

    @staticmethod
    def resolve(config: str | os.PathLike[str] | None = None, **given: Any) -> "ServiceConfig":
        """What was given, over the config file, over the defaults. None means not given."""
        values: dict[str, Any] = {"stuck_seconds": _STUCK_SECONDS}
        sources: list[Mapping[Any, Any]] = [
            {"api_key": os.environ.get("GREENROOM_API_KEY")},
            read_mapping(Path(config), InputError) if config else {},
            given,
        ]
        for source in sources:
            values |= {str(k).replace("-", "_"): v for k, v in source.items() if v is not None}
        if isinstance(model := values.get("model"), os.PathLike):
            values["model"] = os.fspath(model)

        def take(kind: type[BaseModel]) -> dict[str, Any]:
            return {name: values.pop(name) for name in kind.model_fields if name in values}

        try:
            hosting = Hosting(**take(Hosting))
            http = HttpSettings.model_validate(
                {"served_name": _name_of(hosting.model)} | take(HttpSettings)
            )
        except ValidationError as error:
            raise InputError(one_line(error)) from None
        return ServiceConfig(hosting, http, EngineOptions.resolve(None, **values))


def _name_of(model: str) -> str:
    """Clients need not know where a folder is."""
    is_folder = os.path.isdir(os.path.expanduser(model))  # noqa: PTH111, PTH112
    return Path(model).expanduser().resolve().name if is_folder else model
