"""From a config's `quantization_config` to its scheme, or to what to use instead."""

from typing import Any

from pydantic import ValidationError

from greenroom.pipeline.convert.quantized import schemes
from greenroom.pipeline.errors import ModelError
from greenroom.pipeline.package.settings import with_value

_SCHEMES: dict[str, type[schemes.Scheme]] = {
    "awq": schemes.Awq,
    "compressed-tensors": schemes.CompressedFloat8,
    "fbgemm_fp8": schemes.Float8,
    "fp8": schemes.Float8,
    "gptq": schemes.Gptq,
}
_READ_BY_FAMILY = {("gpt_oss", "mxfp4")}

INSTEAD = (
    "use the checkpoint that it was made from, with `--precision int4` or `int8` to run it small, "
    "or an FP8, AWQ or GPTQ one"
)


def quantization_of(config: dict[str, Any]) -> Any:
    inner = config.get("text_config")
    places = (config, inner if isinstance(inner, dict) else {})
    keys = ("quantization_config", "compression_config")
    return next((place[key] for place in places for key in keys if place.get(key)), None)


def scheme_of(config: dict[str, Any], source: str) -> schemes.Scheme | None:
    if isinstance(mlx := config.get("quantization"), dict) and {"bits", "group_size"} <= set(mlx):
        raise ModelError(f"{source} is quantised for MLX, which does not convert; {INSTEAD}")
    if (given := quantization_of(config)) is None:
        return None

    method = _method(given if isinstance(given, dict) else {})
    if (config.get("model_type"), method) in _READ_BY_FAMILY:
        return None
    if method not in _SCHEMES:
        how = f"by {method}" if method else f"in an unnamed way ({given!r:.120})"
        raise ModelError(f"{source} is quantised {how}, which does not convert; {INSTEAD}")
    try:
        return _SCHEMES[method].model_validate(given)
    except ValidationError as error:
        problem = f"{source} is quantised by {method} in a form that does not convert"
        raise ModelError(f"{problem}: {with_value(error)}; {INSTEAD}") from None


def _method(given: dict[str, Any]) -> str:
    is_bitsandbytes = given.get("load_in_4bit") or given.get("load_in_8bit")
    return "bitsandbytes" if is_bitsandbytes else str(given.get("quant_method") or "").lower()
