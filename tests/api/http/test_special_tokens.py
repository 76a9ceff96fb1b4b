"""Which special tokens an answer shows. `<global-img>` is a tag for a model without pictures."""

import json
import shutil

import pytest

from greenroom.pipeline.package.reader import read_package
from greenroom.pipeline.prompt.builder import PromptBuilder
from greenroom.pipeline.request import build_request
from support.http_server import IDS

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

TAG, FRAME, END = "<global-img>", "<|im_start|>", "<|im_end|>"
INCLUDED = {"include_stop_str_in_output": True}


@pytest.mark.parametrize(
    ("parameters", "expected"),
    [
        ({}, f"a{TAG}bc"),
        ({"skip_special_tokens": True}, "abc"),
        ({"skip_special_tokens": False}, f"a{TAG}b{FRAME}c"),
        ({"skip_special_tokens": False, **INCLUDED}, f"a{TAG}b{FRAME}c{END}"),
        (INCLUDED, f"a{TAG}bc"),
        ({"stop": [TAG]}, "a"),
        ({"stop": ["-img", "bal"], **INCLUDED}, "a<global"),
        ({"stop": [FRAME]}, f"a{TAG}b"),
    ],
)
def test_a_models_own_tags_are_shown_and_its_frames_are_not(coder, parameters, expected):
    with coder.model.saying("a", TAG, "b", FRAME, "c", END):
        chat = coder.chat(extra_body=parameters).choices[0].message.content
        chunks = coder.complete("?", stream=True, extra_body=parameters)
        assert chat == "".join(chunk.choices[0].text for chunk in chunks) == expected


def shown(folder, tokens):
    spec = read_package(folder)
    builder = PromptBuilder(spec)
    text = build_request(spec, builder, "?", {}).detokenizer(builder.tokenizer)
    return "".join(text.push(IDS[token]) for token in tokens)


def test_what_holds_a_pictures_place_is_not_shown(tiny_vlm):
    places = ["<image>", "<fake_token_around_image>", TAG, "<row_6_col_6>"]
    assert shown(tiny_vlm, [*places, "<end_of_utterance>", "<|endoftext|>", "a"]) == "a"


def test_frames_are_found_in_the_template_but_tags_that_open_no_thought_stay(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "package")
    names = {"<row_1_col_1>": "<think>", "<row_1_col_2>": "</think>", "<row_1_col_3>": "[TURN]"}
    text = (folder / "tokenizer.json").read_text()
    for old, new in names.items():
        text = text.replace(json.dumps(old), json.dumps(new))
    (folder / "tokenizer.json").write_text(text)
    turns = "{% for m in messages %}[TURN]<think></think>{{ m.content }}{% endfor %}"
    (folder / "chat_template.jinja").write_text(turns)
    assert shown(folder, [*names][::-1]) == "</think><think>"
