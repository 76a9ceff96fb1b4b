"""The architectures that convert, by the `model_type` of their config."""

from greenroom.pipeline.convert.config import ModelConfig
from greenroom.pipeline.convert.families import (
    gpt_oss,
    idefics3,
    lfm2,
    llama,
    mistral,
    mistral3,
    phi3,
    whisper,
)
from greenroom.pipeline.convert.families.gemma import (
    gemma3,
    gemma3n,
    gemma3n_text,
    gemma4,
    gemma4_text,
)
from greenroom.pipeline.convert.families.qwen import qwen, qwen2_vl, qwen3_5, qwen3_vl

FAMILIES: dict[str, type[ModelConfig]] = {
    "gemma3": gemma3.Gemma3,
    "gemma3_text": gemma3.Gemma3Text,
    "gemma3n": gemma3n.Gemma3n,
    "gemma3n_text": gemma3n_text.Gemma3nText,
    "gemma4": gemma4.Gemma4,
    "gemma4_text": gemma4_text.Gemma4Text,
    "gpt_oss": gpt_oss.GptOss,
    "idefics3": idefics3.Idefics3,
    "lfm2": lfm2.Lfm2,
    "llama": llama.Llama,
    "ministral3": mistral.Ministral3,
    "mistral": mistral.Mistral,
    "mistral3": mistral3.Mistral3,
    "phi3": phi3.Phi3,
    "qwen2": qwen.Qwen2,
    "qwen2_5_vl": qwen2_vl.Qwen25Vl,
    "qwen2_vl": qwen2_vl.Qwen2Vl,
    "qwen3": qwen.Qwen3,
    "qwen3_5": qwen3_5.Qwen35,
    "qwen3_5_moe": qwen3_5.Qwen35Moe,
    "qwen3_5_moe_text": qwen3_5.Qwen35MoeText,
    "qwen3_5_text": qwen3_5.Qwen35Text,
    "qwen3_moe": qwen.Qwen3Moe,
    "qwen3_vl": qwen3_vl.Qwen3Vl,
    "qwen3_vl_moe": qwen3_vl.Qwen3VlMoe,
    "smolvlm": idefics3.Idefics3,
    "whisper": whisper.Whisper,
}
