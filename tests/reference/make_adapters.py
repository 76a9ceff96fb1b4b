"""Records what transformers with PEFT makes of `support/adapters.py`. It uses none of greenroom."""

import json
import re
import tempfile
from pathlib import Path

import peft
import torch
import transformers
from make_families import SOURCE, model_class

from support.adapters import ANSWER_TOKENS, BASES, PROMPT, RECORDS, write_adapters

_OUTSIDE_DECODER = "vis|audio|connector|projector"


def answer(model):
    result = model.generate(
        input_ids=torch.tensor([PROMPT]),
        attention_mask=torch.ones(1, len(PROMPT), dtype=torch.long),
        max_new_tokens=ANSWER_TOKENS,
        do_sample=False,
        eos_token_id=None,
        output_logits=True,
        return_dict_in_generate=True,
    )
    best = torch.cat(result.logits).log_softmax(-1).topk(2)
    assert (best.values[:, 0] - best.values[:, 1]).min() > 1e-4, "a near tie: change the prompt"
    logprobs = [round(value, 5) for value in best.values[:, 0].tolist()]
    return {"tokens": best.indices[:, 0].tolist(), "logprobs": logprobs}


def record(write, scratch):
    folder = write(scratch / "checkpoint")

    def base():
        kind = model_class(transformers.AutoConfig.from_pretrained(folder))
        return kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")

    modules = {
        name: list(module.weight.shape)
        for name, module in base().named_modules()
        if isinstance(module, torch.nn.Linear) and not re.search(_OUTSIDE_DECODER, name)
    }
    answers = {
        name: answer(peft.PeftModel.from_pretrained(base(), adapter))
        for name, adapter in write_adapters(scratch, modules).items()
    }
    return {"modules": modules, "answers": answers | {"": answer(base())}}


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    lines = []
    for name, write in BASES.items():
        with torch.no_grad(), tempfile.TemporaryDirectory() as scratch:
            lines.append(f'"{name}": {json.dumps(record(write, Path(scratch)))}')
    source, bases = json.dumps(f"{SOURCE}, with peft {peft.__version__}"), ",\n".join(lines)
    RECORDS.write_text(f'{{"source": {source}, "bases": {{\n{bases}\n}}}}\n', encoding="utf-8")
