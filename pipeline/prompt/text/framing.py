"""The special tokens that frame a turn, end or pad a text, or hold a place.

Any other is part of what the model says, as the tags of a page's layout or of a box are.
"""

from contextlib import suppress

from greenroom.pipeline.errors import InputError, ModelError
from greenroom.pipeline.files import read_settings
from greenroom.pipeline.package.spec import PipelineSpec
from greenroom.pipeline.prompt.processors import choice
from greenroom.pipeline.prompt.text.template import ChatTemplate
from greenroom.pipeline.prompt.text.tokenizer import Tokenizer
from greenroom.pipeline.prompt.text.vocabulary import ROLES, named_tokens, read_config


def framing_tokens(
    spec: PipelineSpec, tokenizer: Tokenizer, template: ChatTemplate | None
) -> frozenset[int]:
    named = named_tokens(read_config(spec.folder))
    written = tokenizer.special_tokens_in(template.frames() if template else "")
    # A template may write <think> and </think> too, but they mark up the answer.
    closed = {f"<{name[2:]}" for name in tokenizer.added if name.startswith("</")}
    names = {name for name in written if name.replace("</", "<", 1) not in closed}
    names |= {named[role] for role in ROLES if role in named}
    names |= tokenizer.special_tokens_in(_media_markup(spec))

    tokens = {*map(tokenizer.added.get, names), *spec.eos_tokens, *spec.placeholders.values()}
    for file in ("config.json", "generation_config.json"):
        settings = read_settings(spec.folder, file)
        numbers = (settings.get(f"{role}_id") for role in ROLES)
        tokens |= {number for number in numbers if isinstance(number, int)}
    return tokenizer.special_ids.intersection(tokens)


def _media_markup(spec: PipelineSpec) -> str:
    text = ""
    with suppress(choice.NoProcessorError, InputError, ModelError):  # text needs no processor
        if "image" in spec.placeholders:
            text += choice.image_processor(spec.folder).all_markup()
        if "audio" in spec.placeholders:
            text += choice.audio_processor(spec.folder).markup.spell(1)
    with suppress(choice.NoProcessorError, InputError, ModelError):
        if "image" in spec.placeholders:
            text += choice.video_processor(spec.folder).markup.spell(1)
    return text
