"""Records the drafts of Qwen3.5's head for multi-token prediction. It uses none of greenroom.

transformers has no such head, so its layers are wired here as vLLM wires its own. Each draft is
computed from the start, without a cache.
"""

import json
import tempfile
from pathlib import Path

import torch
import transformers
from make_cases import SOURCE
from make_families import inputs_for, model_class
from safetensors.torch import load_file, save_file
from transformers.video_processing_utils import BaseVideoProcessor
from video import with_pillow

from support import mtp
from support.families import RECIPES
from support.recipes import read_record


def load(folder):
    kind = model_class(transformers.AutoConfig.from_pretrained(folder))
    return kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def head_of(folder):
    """From embeddings, final rows and rotary angles to final rows."""
    tensors = load_file(folder / "model.safetensors")
    swapped = {name: tensors[mtp.name_in_head(name) or name].clone() for name in tensors}
    save_file(swapped, folder / "model.safetensors", metadata={"format": "pt"})
    language = load(folder).get_decoder()

    def norm(name, x):
        language.norm.weight.copy_(tensors[f"mtp.{name}.weight"])
        return language.norm(x)

    def head(embeds, hidden, waves):
        count = hidden.shape[1]
        both = norm("pre_fc_norm_embedding", embeds), norm("pre_fc_norm_hidden", hidden)
        x = language.layers[mtp.ATTENTION_LAYER](
            torch.cat(both, -1) @ tensors["mtp.fc.weight"].float().T,
            position_embeddings=[wave[:, :count] for wave in waves],
            attention_mask=torch.full((count, count), -torch.inf).triu(1)[None, None],
        )
        return norm("norm", x)

    return head


def run(model, inputs, answer):
    """The embeddings, final rows and rotary angles of the prompt and its answer."""
    language, seen, ids = model.get_decoder(), {}, torch.tensor([answer])
    tails = {"input_ids": ids, "attention_mask": ids * 0 + 1, "mm_token_type_ids": ids * 0}
    inputs = {k: torch.cat([v, tails[k]], 1) if k in tails else v for k, v in inputs.items()}
    hooks = [
        language.layers[0].register_forward_pre_hook(lambda _, x: seen.update(embeds=x[0])),
        language.norm.register_forward_hook(lambda *call: seen.update(hidden=call[2])),
        language.rotary_emb.register_forward_hook(lambda *call: seen.update(waves=call[2])),
    ]
    model(**inputs, use_cache=False)
    for hook in hooks:
        hook.remove()
    return seen["embeds"], seen["hidden"], seen["waves"]


def draft(model, head, embeds, hidden, waves):
    """Tokens with their logprobs."""
    for _ in range(mtp.DEPTH):
        last = head(embeds, hidden, waves)[:, -1:]
        logprob, token = model.lm_head(last).log_softmax(-1).max(-1)
        embeds = torch.cat([embeds, model.get_input_embeddings()(token)], 1)
        hidden = torch.cat([hidden, last], 1)
        yield token.item(), round(logprob.item(), 4)


def record(name, scratch):
    """For each question, a draft after each of its answer's first tokens."""
    folder = mtp.write(scratch / "model", name)
    model, head = load(folder), head_of(mtp.write(scratch / "head", name))
    for question, answer in zip(RECIPES[name].questions, read_record(name)["answers"], strict=True):
        inputs = inputs_for(question, folder, is_multimodal="vision_config" in RECIPES[name].config)
        embeds, hidden, waves = run(model, inputs, answer["tokens"])
        yield [
            list(draft(model, head, embeds[:, 1 : end + 1], hidden[:, :end], waves))
            for end in range(len(answer["input_ids"]), hidden.shape[1] - mtp.DEPTH)
        ]


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    BaseVideoProcessor.resize = with_pillow
    content = {"source": SOURCE}
    for name in mtp.NAMES:
        with torch.no_grad(), tempfile.TemporaryDirectory() as scratch:
            content[name] = list(record(name, Path(scratch)))
    lines = ",\n".join(f'"{key}": {json.dumps(value)}' for key, value in content.items())
    mtp.DRAFTS.write_text(f"{{\n{lines}\n}}\n", encoding="utf-8")
