"""What the configs of all families share."""

from abc import abstractmethod
from typing import Annotated, Any, Literal, Protocol, get_args

from pydantic import Field, model_validator

from greenroom.pipeline.convert.writer import PackageWriter
from greenroom.pipeline.package.settings import Section, Unsupported

LayerCount = Annotated[int, Field(ge=1, le=1024)]


class Model(Protocol):
    def write(self, package: PackageWriter) -> dict[str, Any]:
        """Write its graphs, and return its part of the manifest."""


class Config(Section):
    """transformers obeys these in any model. Defaults are its own, which it may leave unsaved."""

    per_layer_config: Unsupported = None
    transformers_weights: Unsupported = None

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, content: Any) -> Any:
        """Where a field may be None, null says so: a null window is no window."""
        if not isinstance(content, dict):
            return content
        nullable = {n for n, f in cls.model_fields.items() if type(None) in get_args(f.annotation)}
        return {k: value for k, value in content.items() if value is not None or k in nullable}


class ModelConfig(Config):
    """A family is one of these: a function from `config.json` to the records of its model."""

    is_causal: Literal[True] = True

    @abstractmethod
    def model(self) -> Model: ...
