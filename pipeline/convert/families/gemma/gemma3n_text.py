"""Gemma 3n's language model: AltUp, LAuReL, per-layer embeddings, shared KV and sparse gates."""

from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from greenroom.pipeline.convert.blocks.attention import Attention
from greenroom.pipeline.convert.blocks.ffn import ACTIVATIONS, Activation, Dense, gated
from greenroom.pipeline.convert.blocks.models.altup import AltUpLayer, AltUpModel
from greenroom.pipeline.convert.blocks.models.per_layer import PerLayerBranch, PerLayerEmbeddings
from greenroom.pipeline.convert.blocks.norms import Norm
from greenroom.pipeline.convert.config import LayerCount
from greenroom.pipeline.convert.families.gemma.common import GemmaText
from greenroom.pipeline.convert.writer import GraphWriter

_SPARSE_LAYERS, _SPARSITY = 10, 0.95  # in a deeper model that states no pattern


@dataclass(frozen=True)
class Sparse:
    """An activation of what is over the row's quantile, were its numbers normally distributed."""

    activation: Activation
    width: int
    quantile: float

    def __call__(self, graph: GraphWriter, x: str) -> str:
        # A layer norm counts in deviations from the mean, and tells its scale, which undoes that.
        terms = (
            graph.constant(f"{self.width} times {value}", np.full(self.width, value, np.float32))
            for value in (1, -NormalDist().inv_cdf(self.quantile))
        )
        outputs = ["", f"{x} mean", scale := f"{x} scale"]
        excess = graph.op("LayerNormalization", x, *terms, outputs=outputs, epsilon=1e-30)
        return self.activation(graph, graph.op("Div", graph.op("Relu", excess), scale))


class Gemma3nText(GemmaText):
    """transformers heeds `altup_coef_clip` only in training."""

    vocab_size: PositiveInt = 262400
    hidden_size: PositiveInt = 2048
    intermediate_size: PositiveInt | list[PositiveInt] = 16384  # type: ignore[assignment]
    num_hidden_layers: LayerCount = 35
    num_key_value_heads: PositiveInt | None = 2
    max_position_embeddings: int = 32768
    sliding_window: PositiveInt = 512
    sliding_window_pattern: Literal[5] = 5
    final_logit_softcapping: PositiveFloat | None = 30
    use_bidirectional_attention: Literal[False] = False
    vocab_size_per_layer_input: PositiveInt = 262144
    hidden_size_per_layer_input: PositiveInt = 256
    altup_num_inputs: int = Field(4, ge=1, le=64)
    altup_active_idx: NonNegativeInt = 0
    altup_correct_scale: bool = True
    num_kv_shared_layers: NonNegativeInt = 15
    laurel_rank: PositiveInt = 64
    activation_sparsity_pattern: list[Annotated[float, Field(ge=0, lt=1)]] | None = None

    @model_validator(mode="after")
    def _check_layers(self) -> Self:
        lists = {"intermediate_size": self.intermediate_size}
        for key, values in (lists | {"activation_sparsity_pattern": self._sparsities}).items():
            if isinstance(values, list) and len(values) != self.num_hidden_layers:
                raise ValueError(f"{key} does not have num_hidden_layers entries")
        if self.altup_active_idx >= self.altup_num_inputs:
            raise ValueError("altup_active_idx is not one of altup_num_inputs")
        return self

    @property
    def _sparsities(self) -> list[float]:
        count = self.num_hidden_layers
        usual = [_SPARSITY * (n < _SPARSE_LAYERS < count) for n in range(count)]
        given = self.activation_sparsity_pattern
        return usual if given is None else given

    def mixer(self, layer: int) -> Attention:
        return self.attention(
            has_bias=self.attention_bias,
            scale=1.0,
            v_norm=Norm(None, self.rms_norm_eps),
            kv_source=self.kv_source(layer, self.num_kv_shared_layers),
            **self.reach(layer),
        )

    def ffn(self, layer: int) -> Dense:
        sizes = self.intermediate_size
        inner = sizes[layer] if isinstance(sizes, list) else sizes
        plain, quantile = ACTIVATIONS[self.hidden_act], self._sparsities[layer]
        return gated("mlp", inner, Sparse(plain, inner, quantile) if quantile else plain)

    def model(self) -> AltUpModel:
        plain, size, epsilon = super().model(), self.hidden_size_per_layer_input, self.rms_norm_eps
        layers = [
            AltUpLayer(
                **vars(layer),
                streams=self.altup_num_inputs,
                active=self.altup_active_idx,
                laurel_rank=self.laurel_rank,
                epsilon=epsilon,
                per_layer=PerLayerBranch(size, ACTIVATIONS[self.hidden_act], epsilon),
                scales_correction=self.altup_correct_scale,
            )
            for layer in plain.layers
        ]
        table = PerLayerEmbeddings(self.vocab_size_per_layer_input, size, epsilon)
        plain = replace(plain, layers=layers, per_layer=table)
        return AltUpModel(**vars(plain), streams=self.altup_num_inputs)
