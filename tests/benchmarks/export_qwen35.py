"""Random Qwen3.5 weights, through GenAI's builder. It needs torch, transformers, onnxruntime-genai.

python export_qwen35.py FOLDER fp32|int4|full-fp32 [EXPERTS]

The checkpoint is bfloat16, as Qwen's are. Only `full-fp32` has weights that need all 32 bits.
"""

import subprocess
import sys
import tempfile

import tokenizers
import torch
import transformers

# Qwen3.5-0.8B
TEXT = {
    "vocab_size": 248_320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": True,
    "eos_token_id": 0,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10],
        "mrope_interleaved": True,
    },
}
# Few layers and a small vocabulary, so that the experts are much of a step.
MIXTURE = {
    "vocab_size": 4096,
    "num_hidden_layers": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}  # not exported


def random_model(experts):
    kind, text = "Qwen3_5", TEXT
    if experts:
        kind, text = "Qwen3_5Moe", TEXT | MIXTURE | {"num_experts": experts}
    config = getattr(transformers, f"{kind}Config")(
        text_config=text, vision_config=VISION, tie_word_embeddings=True
    )
    torch.manual_seed(0)
    return getattr(transformers, f"{kind}ForConditionalGeneration")(config)


def export(folder, precision, experts=0):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<end>": 0}, unk_token="<end>"))
    with tempfile.TemporaryDirectory() as checkpoint:
        dtype = torch.float32 if precision == "full-fp32" else torch.bfloat16
        random_model(int(experts)).to(dtype).save_pretrained(checkpoint)
        transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(checkpoint)
        # -P, or the repository's `kernels` would shadow the one that transformers imports.
        builder = [sys.executable, "-P", "-m", "onnxruntime_genai.models.builder", "-e", "cpu"]
        places = ["-i", checkpoint, "-c", f"{checkpoint}/cache", "-o", folder]
        options = [
            "-p",
            precision[-4:],
            "--extra_options",
            "exclude_embeds=false",
            "hf_token=false",
        ]
        subprocess.run([*builder, *places, *options], check=True, stdout=subprocess.DEVNULL)


if __name__ == "__main__":
    export(*sys.argv[1:])
