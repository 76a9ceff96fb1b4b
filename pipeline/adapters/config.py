"""PEFT's `adapter_config.json`. A field that would change the answer is used, or refused."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    ConfigDict,
    Field,
    PositiveInt,
    ValidationError,
    model_validator,
)

from greenroom.pipeline.errors import ModelError
from greenroom.pipeline.files import read_mapping
from greenroom.pipeline.package.adapter import CONFIG_FILE
from greenroom.pipeline.package.settings import Section, with_value

MERGE_INSTEAD = "merge it into its base model instead, as peft's merge_and_unload does"

# They bear only on training, or on something that is refused by another name.
_HARMLESS = {
    *("peft_version", "auto_mapping", "inference_mode", "lora_dropout", "runtime_config"),
    *("megatron_core", "qalora_group_size", "ensure_weight_tying", "layers_pattern"),
    *("eva_config", "corda_config", "astra_config", "loftq_config", "lora_ga_config"),
    *("merge_weights", "unsloth_training_method"),  # of PEFT's first versions, and of Unsloth
}
# The others, such as PiSSA's and LoftQ's, change the base's weights too.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal", "nora")
_ANY_START = r"(.*\.)?({})"


def _compiling(pattern: str, within: str = "{}") -> str:
    try:
        re.compile(within.format(pattern))
    except re.error as error:
        raise ValueError(f"{pattern!r} is not a regular expression: {error}") from None
    return pattern


_Pattern = Annotated[str, AfterValidator(_compiling)]
_End = Annotated[str, AfterValidator(lambda pattern: _compiling(pattern, _ANY_START))]
_Modules = _Pattern | list[str]  # a pattern for whole names, or their ends


class AdapterConfig(Section):
    """Defaults are PEFT's own. Any other field that is switched on is a variant of LoRA."""

    model_config = ConfigDict(extra="allow")

    peft_type: Literal["LORA"]
    task_type: Literal["CAUSAL_LM", "SEQ_2_SEQ_LM"] = "CAUSAL_LM"
    base_model_name_or_path: str = ""
    revision: str | None = None  # the base's
    r: PositiveInt = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[_End, PositiveInt] = Field(default_factory=dict)
    alpha_pattern: dict[_End, float] = Field(default_factory=dict)
    target_modules: _Modules | None = None
    exclude_modules: _Modules = Field(default_factory=list)
    layers_to_transform: int | list[int] = Field(default_factory=list)
    bias: str = "none"
    init_lora_weights: bool | str = True

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            return cls.model_validate(read_mapping(folder / CONFIG_FILE))
        except ValidationError as error:
            raise ModelError(f"{CONFIG_FILE}: {with_value(error)}") from None

    @model_validator(mode="after")
    def _refuse_variants(self) -> Self:
        others = {k: v for k, v in (self.model_extra or {}).items() if v and k not in _HARMLESS}
        if self.bias != "none":
            others["bias"] = self.bias
        if self.init_lora_weights not in _PLAIN_STARTS:
            others["init_lora_weights"] = self.init_lora_weights
        for key, value in others.items():
            raise ValueError(f"{key} = {value!r:.120} is not supported; {MERGE_INSTEAD}")
        return self

    def rank(self, module: str) -> int:
        return int(_first_match(self.rank_pattern, module, self.r))

    def scale(self, module: str) -> float:
        rank, alpha = self.rank(module), _first_match(self.alpha_pattern, module, self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def left_out_by(self, module: str) -> str | None:
        """The field because of which PEFT would not use this module's tensors."""
        targets, layers = self.target_modules, self.layers_to_transform
        if _names(self.exclude_modules, module):
            return "exclude_modules"
        if targets not in (None, "all-linear") and not _names(targets or [], module):
            return "target_modules"
        layers = [layers] if isinstance(layers, int) else layers
        number = re.search(r"\.(\d+)\.", module)
        if layers and module not in (targets or ()) and not (number and int(number[1]) in layers):
            return "layers_to_transform"
        return None


def _first_match(values: Mapping[str, float], module: str, default: float) -> float:
    matching = (
        value for end, value in values.items() if re.fullmatch(_ANY_START.format(end), module)
    )
    return next(matching, default)


def _names(modules: str | list[str], module: str) -> bool:
    if isinstance(modules, str):
        return bool(re.fullmatch(modules, module))
    return any(f".{module}".endswith(f".{end}") for end in modules)
