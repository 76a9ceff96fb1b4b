"""The ways of quantising that convert. Each is a `quantization_config`, and reads its tensors.

The tensors, not the config's lists of modules, say which layers were left unquantised.
"""

from abc import abstractmethod
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BeforeValidator, PositiveInt, field_validator

from greenroom.kernels.arrays import Array
from greenroom.kernels.rounding import ceil_div
from greenroom.kernels.weights.blocks import split_nibbles
from greenroom.pipeline.convert.quantized.coded import Coded
from greenroom.pipeline.convert.shards import FLOAT8, FLOATS, Shards
from greenroom.pipeline.errors import ModelError
from greenroom.pipeline.package.settings import Section, Unsupported, spelled

_LOWER = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
_AWQ_PLACES = np.array([0, 4, 1, 5, 2, 6, 3, 7])  # where in their word 8 neighbours lie


class Scheme(Section):
    @abstractmethod
    def read(
        self, shards: Shards, name: str, shape: tuple[int, ...], entry: int | None
    ) -> Coded | None:
        """The matrix `name`, or one `entry` of a stack of them. None if it is not quantised."""


class Float8(Scheme):
    """Activations are never quantised, so their scales have no use."""

    weight_block_size: tuple[PositiveInt, PositiveInt] | None = (128, 128)
    expert_dtype: Literal["fp8"] = "fp8"

    def blocks(self) -> list[tuple[int, int]]:
        """The shapes of those that may share a scale. Any other must divide its matrix evenly."""
        return [self.weight_block_size] if self.weight_block_size else []

    def read(
        self, shards: Shards, name: str, shape: tuple[int, ...], entry: int | None
    ) -> Coded | None:
        layer = name.removesuffix(".weight")
        spellings = (f"{name}_scale_inv", f"{name}_scale", f"{layer}.qscale_weight")
        scale_name = next(filter(shards.__contains__, spellings), None)
        if scale_name is None and shards.dtype(name) not in FLOAT8:
            return None
        is_turned = entry is not None and is_turned_stack(shards, name, shape)
        codes = shards.array(name, None if is_turned else shape, FLOAT8)
        scales = shards.array(scale_name or spellings[0], None, (*FLOATS, "U8", "F8_E8M0"))
        if entry is not None:
            codes, scales = codes[entry], scales[entry] if scales.size > 1 else scales
        if is_turned:
            codes, scales = codes.T, scales.T
        if scales.dtype == np.uint8:  # the exponent alone
            scales = np.exp2(scales.astype(np.float32) - 127)
        grid = scales.reshape(-1, 1) if scales.ndim < 2 else scales
        if codes.ndim != 2 or grid.ndim != 2 or not grid.size:
            raise ModelError(f"{name} is quantised, and is not a matrix with a grid of scales")
        (lines, depth), (down, across) = codes.shape, grid.shape
        fitting = (
            b for b in self.blocks() if (ceil_div(lines, b[0]), ceil_div(depth, b[1])) == grid.shape
        )
        if not (block := next(fitting, None)) and (lines % down or depth % across):
            raise ModelError(f"{scale_name} has the shape {scales.shape}, unfit for {codes.shape}")
        height, width = block or (lines // down, depth // across)
        groups = np.arange(depth) // width
        return Coded(lines, groups, 8, codes.__getitem__, lambda n: grid[n // height].astype("f4"))


class _Weights(Section):
    type: Literal["float"]
    num_bits: Literal[8] = 8
    symmetric: Literal[True] = True
    strategy: Literal["tensor", "channel", "group", "block"] | None = None
    group_size: int | None = None
    block_structure: Annotated[
        tuple[PositiveInt, PositiveInt] | None,
        BeforeValidator(lambda given: given.split("x") if isinstance(given, str) else given),
    ] = None
    actorder: Literal["weight", "static", False] | None = None  # these reorder nothing


class _Group(Section):
    weights: _Weights | None = None
    format: Literal["float-quantized", "naive-quantized"] | None = None


class _Sparsity(Section):
    format: Literal["dense"] = "dense"


class CompressedFloat8(Float8):
    format: Literal["float-quantized", "naive-quantized"]
    config_groups: dict[str, _Group]
    sparsity_config: _Sparsity | None = None
    transform_config: Unsupported = None

    def blocks(self) -> list[tuple[int, int]]:
        given = [group.weights for group in self.config_groups.values() if group.weights]
        groups = [(1, w.group_size) for w in given if w.group_size and w.group_size > 0]
        return [w.block_structure for w in given if w.block_structure] + groups


class Integers(Scheme):
    """Codes and zeros are packed into int32, from the lowest bits up."""

    group_size: PositiveInt | Literal[-1] = spelled(128, "group_size", "q_group_size")
    pack_dtype: Literal["int32", "torch.int32"] = "int32"
    rotation: Unsupported = None
    adapter: Unsupported = None

    def read(
        self, shards: Shards, name: str, shape: tuple[int, ...], entry: int | None
    ) -> Coded | None:
        if not (layer := packed_layer(shards, name)):
            return None
        if len(shape) != 2:
            raise ModelError(f"{layer} is quantised, and is not a linear layer")
        return self._read(shards, layer, *shape)

    @abstractmethod
    def _read(self, shards: Shards, layer: str, lines: int, depth: int) -> Coded: ...

    def _in_order(self, depth: int) -> Array:
        return np.arange(depth) // (depth if self.group_size == -1 else self.group_size)


class Gptq(Integers):
    bits: Literal[4, 8]
    format: Annotated[Literal["gptq", "gptq_v2"], _LOWER] = spelled(
        "gptq", "checkpoint_format", "format"
    )
    is_marlin_format: Unsupported = None
    desc_act: bool = False
    dynamic: dict[str, dict[str, Any]] | None = None  # some modules' own settings

    @field_validator("dynamic")
    @classmethod
    def _check_bits(cls, dynamic: dict[str, dict[str, Any]] | None) -> object:
        if any(own.get("bits", 4) not in (4, 8) for own in (dynamic or {}).values()):
            raise ValueError("bits should be 4 or 8")
        return dynamic

    def _read(self, shards: Shards, layer: str, lines: int, depth: int) -> Coded:
        bits: int = self.bits
        if self.dynamic:
            bits = 8 if shards.shape(f"{layer}.qweight")[:1] == (ceil_div(depth, 4),) else 4
        if self.desc_act or f"{layer}.g_idx" in shards:
            groups = shards.array(f"{layer}.g_idx", (depth,), ("I32", "I64"))
        else:
            groups = self._in_order(depth)
        if groups.min() < 0:
            raise ModelError(f"{layer}.g_idx names a group below 0")
        count, in_word = int(groups.max()) + 1, 32 // bits
        words = shards.array(f"{layer}.qweight", (ceil_div(depth, in_word), lines), ("I32",))
        zeros = shards.array(f"{layer}.qzeros", (count, ceil_div(lines, in_word)), ("I32",))
        scales = shards.array(f"{layer}.scales", (count, lines), FLOATS)
        offset = int(self.format == "gptq")  # the first format saves each zero less one
        return Coded(
            lines,
            groups,
            bits,
            lambda chosen: _fields(words.T[chosen], bits)[:, :depth],
            lambda chosen: scales.T[chosen],
            lambda chosen: (_fields(zeros, bits).T[chosen] + offset) & (2**bits - 1),
        )


class Awq(Integers):
    bits: Literal[4] = spelled(4, "bits", "w_bit")
    format: Annotated[Literal["gemm"], _LOWER] = spelled(
        "gemm", "version", "checkpoint_format", "format"
    )
    zero_point: Literal[True] = True
    backend: str | None = None

    @field_validator("backend")
    @classmethod
    def _check_packing(cls, backend: str | None) -> str | None:
        if backend == "llm-awq":
            raise ValueError("its packing is not AutoAWQ's")
        return backend

    def _read(self, shards: Shards, layer: str, lines: int, depth: int) -> Coded:
        groups, width = self._in_order(depth), ceil_div(lines, 8)
        count = int(groups[-1]) + 1
        words = shards.array(f"{layer}.qweight", (depth, width), ("I32",))
        zeros = shards.array(f"{layer}.qzeros", (count, width), ("I32",))
        scales = shards.array(f"{layer}.scales", (count, lines), FLOATS)

        def columns(packed: Array, chosen: Array) -> Array:
            places = chosen // 8 * 8 + _AWQ_PLACES[chosen % 8]
            shifts = (places % 2 * 4).astype(np.uint8)
            codes: Array = packed.view(np.uint8).take(places // 2, axis=1) >> shifts & 15
            return codes.T

        return Coded(
            lines,
            groups,
            4,
            lambda chosen: columns(words, chosen),
            lambda chosen: scales.T[chosen],
            lambda chosen: columns(zeros, chosen),
        )


def packed_layer(shards: Shards, name: str) -> str | None:
    """The layer whose `weight` this would be, if that is saved as integer codes."""
    layer = name.removesuffix(".weight")
    return layer if f"{layer}.qweight" in shards else None


def is_turned_stack(shards: Shards, name: str, shape: tuple[int, ...]) -> bool:
    """Qwen3-VL was published with its experts transposed, which only their shapes tell."""
    return shards.shape(name) == (shape[0], *shape[:0:-1]) != shape


def _fields(words: Array, bits: int) -> Array:
    packed = np.ascontiguousarray(words).view(np.uint8)
    return split_nibbles(packed) if bits == 4 else packed
