"""Records what transformers makes of the recipes in `support/families/`. It uses none of greenroom.

Run it with `make references`; name some recipes to rewrite only those.
"""

import json
import re
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from make_cases import SOURCE, read_clip
from PIL import Image
from safetensors import safe_open
from video import resize_with_pillow, video_inputs

from support.families import RECIPES
from support.recipes import ANSWER_TOKENS, MEDIA, RECORDS


def model_class(config):
    is_multimodal = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return getattr(
        transformers, f"AutoModelFor{'ImageTextToText' if is_multimodal else 'CausalLM'}"
    )


def as_saved(recipe, folder):
    """The config, and the names and shapes that transformers saves the tensors with."""
    (folder / "config.json").write_text(json.dumps(recipe.config))
    config = transformers.AutoConfig.from_pretrained(folder)
    model_class(config).from_config(config).save_pretrained(folder)
    shapes = {}
    with safe_open(folder / "model.safetensors", "pt") as file:
        for name in sorted(file.keys()):
            shape = file.get_slice(name).get_shape()
            for pattern, replacement in recipe.renamed.items():
                name = re.sub(pattern, replacement, name)
            shapes[name] = shape
    saved = json.loads((folder / "config.json").read_text())
    return {"config": saved if recipe.is_resaved else recipe.config, "shapes": shapes}


def inputs_for(question, folder, *, is_multimodal):
    if not is_multimodal:
        turn = {"role": "user", "content": question["prompt"]}
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        return tokenizer.apply_chat_template(
            [turn], add_generation_prompt=True, return_tensors="pt"
        )
    processor = transformers.AutoProcessor.from_pretrained(folder)
    processor.image_processor = transformers.AutoImageProcessor.from_pretrained(
        folder, backend="pil"
    )
    images = [Image.open(MEDIA / path).convert("RGB") for path in question.get("images", ())]
    sounds = [read_clip(MEDIA / path)[0] for path in question.get("audio", ())]
    videos = [MEDIA / path for path in question.get("videos", ())]
    parts = [{"type": "image"}] * len(images) + [{"type": "video"}] * len(videos)
    parts += [{"type": "audio"}] * len(sounds)
    turn = {"role": "user", "content": [*parts, {"type": "text", "text": question["prompt"]}]}
    text = processor.apply_chat_template([turn], add_generation_prompt=True)
    media = {"images": [images]} if images else {}
    media |= {"audio": sounds} if sounds else {}
    media |= video_inputs(processor, videos, question.get("fps"))
    return processor(text=[text], **media, add_special_tokens=False, return_tensors="pt")


def answer(model, inputs):
    result = model.generate(
        **inputs,
        max_new_tokens=ANSWER_TOKENS,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    best = torch.cat(result.logits).log_softmax(-1).topk(2)
    assert (best.values[:, 0] - best.values[:, 1]).min() > 1e-3, "a near tie: change the question"
    return {
        "input_ids": inputs["input_ids"][0].tolist(),
        "tokens": best.indices[:, 0].tolist(),
        "logprobs": [round(value, 5) for value in best.values[:, 0].tolist()],
    }


def record(recipe, scratch):
    saved = as_saved(recipe, scratch)
    folder = recipe.write(scratch / "checkpoint", saved)
    kind = model_class(transformers.AutoConfig.from_pretrained(folder))
    # Eager attention is the one that heeds every setting, such as a soft cap.
    model, loading = kind.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(loading.values()), loading
    model.generation_config.eos_token_id = None
    is_multimodal = kind is transformers.AutoModelForImageTextToText
    inputs = (inputs_for(each, folder, is_multimodal=is_multimodal) for each in recipe.questions)
    return {"source": SOURCE, **saved, "answers": [answer(model, each) for each in inputs]}


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    resize_with_pillow()
    for name in sys.argv[1:] or RECIPES:
        with torch.no_grad(), tempfile.TemporaryDirectory() as scratch:
            content = record(RECIPES[name], Path(scratch))
        lines = ",\n".join(f'"{key}": {json.dumps(value)}' for key, value in content.items())
        (RECORDS / f"{name}.json").write_text(f"{{\n{lines}\n}}\n", encoding="utf-8")
