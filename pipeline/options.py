"""Engine options: how a model is run, as opposed to what it is asked."""

import math
import os
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

import psutil
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator

from greenroom.pipeline.errors import PARALLELISM_ELSEWHERE, USE_STAGES, InputError, one_line
from greenroom.pipeline.files import read_mapping
from greenroom.pipeline.package.spec import PipelineSpec

Backend = Literal["auto", "native", "ort"]
Device = Literal["auto", "cpu", "cuda"]
Precision = Literal["auto", "f32", "int8", "int4"]
KvPrecision = Literal["auto", "int8"]
Speculation = Literal["auto", "off", "lookup", "mtp"]

MAX_REPLICAS = 1024
MAX_STAGES = 64


def _as_text(source: object) -> object:
    return os.fspath(source) if isinstance(source, os.PathLike) else source


AdapterName = Annotated[str, Field(min_length=1, max_length=256)]
Source = Annotated[str, Field(min_length=1), BeforeValidator(_as_text)]  # a Hub name or a folder


class ComponentOptions(BaseModel):
    """Overrides for one component. docs/reference/options.md is written from the descriptions."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    backend: Backend | None = None
    precision: Precision | None = None
    threads: int | None = Field(default=None, ge=1, le=1024)
    replicas: int | None = Field(
        default=None, ge=1, le=MAX_REPLICAS, description="How many to start."
    )
    max_replicas: int | None = Field(
        default=None, ge=1, le=MAX_REPLICAS, description="Let a server scale up to so many."
    )
    gpu_share: float | None = Field(
        default=None, ge=0, le=1, description="Each replica's part of a GPU; 0 keeps it on the CPU."
    )
    memory_gib: float | None = Field(
        default=None, gt=0, le=1 << 20, description="The memory for its weights and KV."
    )
    accelerator_type: str | None = Field(
        default=None, min_length=1, description="Ray's name for the GPU to use, such as `H100`."
    )

    @property
    def memory_bytes(self) -> int | None:
        return max(1, int(self.memory_gib * 2**30)) if self.memory_gib else None


class EngineOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    backend: Backend = "auto"
    device: Device = "auto"
    precision: Precision = "auto"
    kv_precision: KvPrecision = "auto"
    capture: bool = True
    route_steps: bool = False
    in_process: bool = False
    threads: int | None = Field(default=None, ge=1, le=1024)
    address: str | None = None
    revision: str | None = None
    variant: str | None = None
    max_context: int | None = Field(default=None, ge=2)
    kv_pages: int | None = Field(default=None, ge=1, le=1 << 22)
    prefill_chunk: int | None = Field(default=None, ge=1, le=8192)
    cache: bool = True
    speculate: Speculation = "auto"
    draft: Source | None = None
    adapters: dict[AdapterName, Source] = {}
    stages: int | None = Field(default=None, ge=1, le=MAX_STAGES)  # None: the fewest that fit
    decoders: int | None = Field(default=None, ge=1, le=MAX_REPLICAS)
    encoders: int | None = Field(default=None, ge=1, le=MAX_REPLICAS)
    stuck_seconds: float = Field(default=300, ge=1, le=1e6)  # in one step; then it is replaced
    components: dict[str, ComponentOptions] = {}

    @field_validator("adapters", mode="before")
    @classmethod
    def _read_flags(cls, adapters: object) -> object:
        """The command line has a list of NAME=PATH."""
        if not isinstance(adapters, list):
            return {} if adapters is None else adapters
        named: dict[str, str] = {}
        for name, is_pair, source in (str(flag).partition("=") for flag in adapters):
            if not is_pair:
                raise ValueError(f"{name!r} is not NAME=PATH")
            if named.setdefault(name, source) != source:
                raise ValueError(f"two are named {name!r}")
        return named

    @classmethod
    def resolve(cls, config: str | os.PathLike[str] | None, **given: Any) -> "EngineOptions":
        """What was given, over the config file, over the defaults. None means not given."""
        stored = read_mapping(Path(config), InputError) if config else {}
        values = {str(key).replace("-", "_"): value for key, value in stored.items()}
        values.update((key, value) for key, value in given.items() if value is not None)
        if others := values.keys() & PARALLELISM_ELSEWHERE:
            raise InputError(f"there is no {min(others)}: {USE_STAGES}")
        try:
            options = cls.model_validate(values)
        except ValidationError as error:
            raise InputError(one_line(error)) from None
        if options.in_process and options.address:
            raise InputError("in_process runs without Ray, so it cannot have an address")
        if options.draft and options.speculate != "auto":
            raise InputError(f"a draft model needs speculate=auto, not {options.speculate}")
        return options

    def own(self, name: str) -> ComponentOptions:
        """What was said about this component alone."""
        return self.components.get(name, ComponentOptions())

    def with_own(self, name: str, **changes: Any) -> "EngineOptions":
        components = self.components | {name: self.own(name).model_copy(update=changes)}
        return self.model_copy(update={"components": components})

    def replicas_of(self, spec: PipelineSpec, name: str) -> int | None:
        """As many as were asked for. Encoders are the components that see only the prompt."""
        own, of_its_kind = self.own(name), None
        if name == spec.decoder_name:
            of_its_kind = self.decoders
        elif not spec.components[name].every_step:
            of_its_kind = self.encoders
        return own.replicas or of_its_kind or (1 if own.max_replicas else None)

    def for_component(self, name: str) -> "EngineOptions":
        own = self.own(name)
        overrides = own.model_dump(include=set(EngineOptions.model_fields), exclude_none=True)
        if own.gpu_share == 0:
            overrides["device"] = "cpu"
        return self.model_copy(update=overrides)

    @property
    def stage_count(self) -> int:
        return self.stages or 1

    @property
    def thread_count(self) -> int:
        return self.threads or usable_cores()


def usable_cores() -> int:
    """Physical cores, within this process's affinity and its container's quota."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    with suppress(OSError, ValueError):  # no cgroup, or its quota is "max"
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        limits.append(math.ceil(quota / period))
    return min(limits)
