"""The tiny Llama with another family's special tokens and template."""

import json
import shutil

from greenroom.pipeline.decode.sampling.grammar import Constraints
from greenroom.pipeline.errors import InputError
from greenroom.pipeline.package.reader import read_package
from greenroom.pipeline.prompt.builder import PromptBuilder
from support.checkpoints import SPECIAL_TOKENS


def with_tokens(package, parent, tokens, template):
    """A builder for a copy in `parent`, in which `tokens` replace the last special tokens."""
    folder = shutil.copytree(package, parent / "package")
    text = (folder / "tokenizer.json").read_text()
    for spare, token in zip(reversed(SPECIAL_TOKENS), tokens, strict=False):
        text = text.replace(json.dumps(spare), json.dumps(token))
    (folder / "tokenizer.json").write_text(text)
    (folder / "chat_template.jinja").write_text(template)
    return PromptBuilder(read_package(folder))


def allows(spec, builder, request, answer):
    """Whether an answer may begin so, under the request's grammar."""
    constraint = Constraints(spec).start(request.choices[0].grammar)
    try:
        for token in builder.tokenizer.encode(answer, as_text=False):
            constraint.accept(token)
    except InputError:
        return False
    return True
