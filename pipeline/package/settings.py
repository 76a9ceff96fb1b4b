"""What the schemas of all settings files share, whoever wrote the file."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from greenroom.pipeline.errors import ModelError, one_line
from greenroom.pipeline.files import read_settings

Schema = TypeVar("Schema", bound=BaseModel)

TokenIds = Annotated[list[int], BeforeValidator(lambda ids: ids if type(ids) is list else [ids])]


def _refuse(value: object) -> None:
    if value:
        raise ValueError("this is not supported")


Unsupported = Annotated[None, BeforeValidator(_refuse)]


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


def spelled(default: Any, *keys: str) -> Any:
    """A field that has had several keys, of which the first wins."""
    return Field(default, validation_alias=AliasChoices(*keys))


def read_as(schema: type[Schema], folder: Path, name: str) -> Schema:
    try:
        return schema.model_validate(read_settings(folder, name))
    except ValidationError as error:
        raise ModelError(f"{name}: {one_line(error)}") from None


def with_value(error: ValidationError) -> str:
    """The first problem, with the field's name and what it holds."""
    first = error.errors()[0]
    if first["type"] == "missing" or not first["loc"]:
        return one_line(error)
    return f"{one_line(error)} (it is {first['input']!r:.120})"
