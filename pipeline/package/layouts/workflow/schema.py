"""The part of the format that one loop of tokens uses."""

from typing import Annotated, Any, Literal

from pydantic import AliasPath, Field

from greenroom.pipeline.package.settings import Section, Unsupported

_Names = dict[str, str]


class Invoke(Section):
    kind: Literal["invoke"]
    component: str
    inputs: _Names = Field(default={})  # port: value
    outputs: _Names = Field(default={})


class Emit(Section):
    kind: Literal["emit"]
    value: str


class Sequence(Section):
    kind: Literal["sequence"]
    steps: list["Step"]


class Merge(Section):
    cases: dict[str | bool | int, str]
    default: str | None = None


class Branch(Section):
    kind: Literal["branch"]
    predicate: str
    cases: dict[str | bool | int, "Step"]
    default: "Step | None" = None
    outputs: dict[str, Merge] = Field(default={})


class Carry(Section):
    cell: str
    next: str
    initial: str | None = None


class Loop(Section):
    kind: Literal["loop"]
    setup: list["Step"] = Field(default=[])
    steps: list["Step"]
    carried: list[Carry] = Field(default=[])


Step = Annotated[Invoke | Emit | Sequence | Branch | Loop, Field(discriminator="kind")]


class Input(Section):
    role: str | None = Field(None, validation_alias=AliasPath("role", "role"))
    default: Any = None
    present_as: str | None = None


class Component(Section):
    kind: str = Field(validation_alias=AliasPath("implementation", "kind"))
    artifact: str | None = Field(None, validation_alias=AliasPath("implementation", "artifact"))
    abi: str | None = Field(None, validation_alias=AliasPath("implementation", "abi"))


class Cell(Section):
    initializer: str
    limit: str | None = Field(None, validation_alias=AliasPath("recurrence", "max"))


class Workflow(Section):
    inputs: dict[str, Input] = Field(default={})
    components: dict[str, Component] = Field(max_length=64)
    state: dict[str, Cell] = Field(default={})
    steps: list[Step]


class Manifest(Section):
    workflow: Workflow = Field(validation_alias=AliasPath("pipeline", "workflow"))
    defaults: dict[str, Any] | None = Field(
        None, validation_alias=AliasPath("generation", "defaults")
    )
    model: dict[str, Any] = Field(default={})
    adapters: Unsupported = None
