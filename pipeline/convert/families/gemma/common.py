"""What all of Gemma shares: norms around each branch, and sliding layers with their own rope."""

from dataclasses import replace
from functools import cached_property
from typing import Any, Literal

from pydantic import PositiveFloat, PositiveInt, model_validator

from greenroom.pipeline.convert.blocks.ffn import ActivationName
from greenroom.pipeline.convert.blocks.models.language import LanguageModel
from greenroom.pipeline.convert.blocks.rope import ROPE_KEYS, Rope, Rotation, with_rope_gathered
from greenroom.pipeline.convert.blocks.stack import Norms
from greenroom.pipeline.convert.families.text import TextConfig
from greenroom.pipeline.errors import ModelError
from greenroom.pipeline.package.settings import TokenIds, spelled

FULL, SLIDING = "full_attention", "sliding_attention"


class GemmaText(TextConfig):
    """`rope` is that of the full layers."""

    rope_defaults = {"rope_theta": 1e6}  # noqa: RUF012
    norms_heads = True

    num_attention_heads: PositiveInt = 8
    head_dim: PositiveInt | None = 256
    hidden_act: ActivationName = spelled("gelu_pytorch_tanh", "hidden_activation")
    max_position_embeddings: int = 131072
    tie_word_embeddings: bool = True
    eos_token_id: TokenIds = [1]  # noqa: RUF012
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    sliding_window: PositiveInt = 4096
    sliding_window_pattern: PositiveInt = 6
    sliding_rope: Rope
    attention_bias: bool = False
    final_logit_softcapping: PositiveFloat | None = None

    @model_validator(mode="before")
    @classmethod
    def _gather_rope(cls, config: Any) -> Any:
        """Older configs have the full layers' settings at the top, and one base for the others."""
        if not isinstance(config, dict):
            return config
        by_type, scaling = (config.get(key) or {} for key in ("rope_parameters", "rope_scaling"))
        if not (isinstance(by_type, dict) and by_type.keys() <= {FULL, SLIDING}):
            raise ValueError(f"rope_parameters must have only {FULL} and {SLIDING}")
        full, sliding = (by_type.get(kind) or {} for kind in (FULL, SLIDING))
        if not all(isinstance(section, dict) for section in (full, sliding, scaling)):
            raise ValueError("rope_scaling and the parts of rope_parameters must be mappings")
        others = {name: config[name] for name in config.keys() - ROPE_KEYS}
        sliding = {"rope_theta": config.get("rope_local_base_freq")} | sliding
        ropes = {"rope_parameters": full | scaling, "sliding_rope": sliding}
        return with_rope_gathered(others | ropes, cls.rope_defaults)

    @cached_property
    def sliding_rotation(self) -> Rotation:
        return self.sliding_rope.rotation(self.rotating, self.max_position_embeddings)

    def slides(self, layer: int) -> bool:
        if self.layer_types:
            return self.layer_types[layer] == SLIDING
        return bool((layer + 1) % self.sliding_window_pattern)

    def reach(self, layer: int) -> dict[str, Any]:
        """How its attention differs from a full layer's."""
        sliding = {"window": self.sliding_window, "rotation": self.sliding_rotation}
        return sliding if self.slides(layer) else {}

    def kv_source(self, layer: int, sharing: int) -> int | None:
        """Each of the last `sharing` layers takes the KV of the last of its type before them."""
        owners = range(self.num_hidden_layers - sharing)
        if layer in owners:
            return None
        if alike := [owner for owner in owners if self.slides(owner) == self.slides(layer)]:
            return alike[-1]
        raise ModelError(f"num_kv_shared_layers is {sharing}, which leaves layer {layer} no KV")

    def norms(self) -> Norms:
        names = ("input", "pre_feedforward", "post_attention", "post_feedforward")
        return Norms(*(self.norm(f"{name}_layernorm") for name in names))

    def model(self) -> LanguageModel:
        scale, cap = self.hidden_size**0.5, self.final_logit_softcapping
        return replace(super().model(), embedding_scale=scale, logit_cap=cap)
