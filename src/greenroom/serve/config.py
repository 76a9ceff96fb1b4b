"""All that an operator says about a service: flags' names and values, and each model's own."""

import os
from collections import Counter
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
_OF_ONE_MODEL = ("served_name", "revision", "draft", "adapters")  # no default for several
_OF_THE_SERVER = ("in_process", "address")

Values = dict[str, Any]


class Hosting(BaseModel, frozen=True):
    port: int = Field(default=8000, ge=0, lt=2**16)
    drain_seconds: float = Field(default=30, ge=0, le=1e6)
    gpus: int | None = Field(default=None, ge=1)  # to plan for, on a cluster that has yet to grow


class ModelConfig(BaseModel, frozen=True):
    model: str = Field(min_length=1)
    served_name: str = Field(min_length=1)
    max_queue: int = Field(default=512, ge=1, le=512)
    engine: EngineOptions = EngineOptions()

    @property
    def names(self) -> list[str]:
        """All that clients may call it, its own first."""
        return [self.served_name, *self.engine.adapters]


@dataclass(frozen=True)
class ServiceConfig:
    hosting: Hosting
    http: HttpSettings
    models: tuple[ModelConfig, ...]

    @property
    def in_process(self) -> bool:
        return self.models[0].engine.in_process

    @property
    def address(self) -> str | None:
        return self.models[0].engine.address

    @staticmethod
    def resolve(config: str | os.PathLike[str] | None = None, **given: Any) -> "ServiceConfig":
        """A model's own, over what was given, over the config file, over the defaults.

        None means not given.
        """
        stored, given = (
            _said(read_mapping(Path(config), InputError) if config else {}),
            _said(given),
        )
        if given.keys() & {"model", "models"}:
            stored = {key: value for key, value in stored.items() if key not in ("model", "models")}
        key = _said({"api_key": os.environ.get("GREENROOM_API_KEY")})
        values = {"stuck_seconds": _STUCK_SECONDS} | key | stored | given
        try:
            hosting = Hosting(**_take(values, Hosting))
            http = HttpSettings(**_take(values, HttpSettings))
        except ValidationError as error:
            raise InputError(one_line(error)) from None
        models = _models(values)
        names = Counter(name for model in models for name in model.names)
        if twice := [name for name, count in names.items() if count > 1]:
            advice = "give each its own served_name, and each adapter a name of its own"
            raise InputError(f"two models are called {twice[0]!r}: {advice}")
        return ServiceConfig(hosting, http, models)


def _models(values: Values) -> tuple[ModelConfig, ...]:
    if "models" not in values:
        if "model" not in values:
            raise InputError("model: name one, or list several under `models`")
        return (_model(values),)
    if "model" in values:
        raise InputError("model: there is `models` too, so move it there")
    entries = _entries(values.pop("models"))
    if len(entries) > 1 and (own := [key for key in _OF_ONE_MODEL if values.get(key)]):
        raise InputError(f"{own[0]} belongs to one model: set it in that one's entry of `models`")
    for_all = {key: value for key, value in values.items() if key not in ModelConfig.model_fields}
    EngineOptions.resolve(None, **for_all)  # so that no entry is blamed for these
    models = []
    for number, entry in enumerate(entries):
        try:
            shared = (*Hosting.model_fields, *HttpSettings.model_fields, *_OF_THE_SERVER)
            if misplaced := [key for key in shared if key in entry]:
                raise InputError(f"{misplaced[0]} is the whole server's: set it beside `models`")
            models.append(_model(values | entry))
        except InputError as error:
            raise InputError(f"models.{number}: {error}") from None
    return tuple(models)


def _entries(listed: object) -> list[Values]:
    """Of a list, or of a mapping from served names. An entry is a model, or its options."""

    def options(entry: object) -> Values:
        return _said(entry if isinstance(entry, Mapping) else {"model": entry})

    if listed and isinstance(listed, Mapping):
        return [{"served_name": str(name)} | options(entry) for name, entry in listed.items()]
    if listed and isinstance(listed, list | tuple):
        return [options(entry) for entry in listed]
    raise InputError("models: it must list one or more models, or map their served names to them")


def _model(values: Values) -> ModelConfig:
    own = _take(values, ModelConfig, "engine")
    if isinstance(own.get("model"), str | os.PathLike):
        own["model"] = os.fspath(own["model"])
        own.setdefault("served_name", _name_of(own["model"]))
    if "config" in values:
        raise InputError("config: one file cannot name another")
    try:
        return ModelConfig(**own, engine=EngineOptions.resolve(None, **values))
    except ValidationError as error:
        raise InputError(one_line(error)) from None


def _said(source: Mapping[Any, Any]) -> Values:
    return {str(key).replace("-", "_"): value for key, value in source.items() if value is not None}


def _take(values: Values, kind: type[BaseModel], *except_for: str) -> Values:
    wanted = [name for name in kind.model_fields if name in values and name not in except_for]
    return {name: values.pop(name) for name in wanted}


def _name_of(model: str) -> str:
    """Clients need not know where a folder is."""
    is_folder = os.path.isdir(os.path.expanduser(model))  # noqa: PTH111, PTH112
    return Path(model).expanduser().resolve().name if is_folder else model
