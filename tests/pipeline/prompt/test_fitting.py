"""Prompts at the edge of the context: long texts are refused cheaply, and pictures shrink."""

import json
import shutil
from dataclasses import replace

import pytest
import tokenizers

import greenroom
from greenroom import InputError
from greenroom.pipeline.package.reader import read_package
from greenroom.pipeline.prompt.builder import PromptBuilder
from greenroom.pipeline.prompt.text import tokenizer
from greenroom.pipeline.request import build_request
from support import media
from support.media import IMAGE, picture
from support.media_packages import write_package


def prompt_in(context, folder, conversation, **options):
    spec = replace(read_package(folder), context=context)
    return build_request(spec, PromptBuilder(spec), conversation, options).prompt


def test_a_text_that_fits_has_the_librarys_ids_wherever_it_is_sliced(
    tiny_llama, tmp_path, monkeypatch, generators
):
    folder = shutil.copytree(tiny_llama, tmp_path / "package")
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    editable = tokenizers.Tokenizer.from_file(folder / "tokenizer.json")
    swallows = tokenizers.AddedToken("<row_1_col_1>", lstrip=True, rstrip=True)
    editable.add_tokens([swallows])
    editable.save(folder / "tokenizer.json")
    library = editable.compile()
    monkeypatch.setattr(tokenizer, "_SLICE_BYTES", 400)
    monkeypatch.setattr(tokenizer, "_MAX_SHARED_BYTES", 5000)
    words = [" the" * 50, "🫠", "\n" * 90, " " * 700, swallows.content * 20]
    for generator in generators(20):
        text = "".join(generator.choice(words, 20))
        expected = library.encode(text).ids
        assert prompt_in(len(expected) + 1, folder, text).input_ids == expected


@pytest.fixture(scope="module")
def qwen(tiny_vlm, tmp_path_factory):
    """A token is 8 by 8 pixels, and a picture may take far more of them than the context has."""
    folder = write_package(tiny_vlm, tmp_path_factory.mktemp("qwen") / "package", "qwen")
    config = media.PROCESSORS["qwen"]["image_processor"] | {"max_pixels": 10**7}
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": config}))
    return folder


def sides(prompt):
    return [each.grid[1] // 2 for each in prompt.media]


def test_pictures_shrink_just_enough_and_the_largest_first(qwen):
    images = [picture(800, 800), picture(80, 80), picture(480, 480)]
    whole = prompt_in(20_000, qwen, "?", images=images)
    assert (sides(whole), whole.warnings) == ([100, 10, 60], [])
    text = len(whole.input_ids) - whole.input_ids.count(IMAGE)
    for spare, expected in [(0, [70, 10, 60]), (-1, [69, 10, 60]), (-3500, [50, 10, 50])]:
        context = text + 70**2 + 10**2 + 60**2 + 20 + spare
        prompt = prompt_in(context, qwen, "?", images=images, max_tokens=20)
        assert sides(prompt) == expected
        assert prompt.media[1].digest == whole.media[1].digest != prompt.media[0].digest


@pytest.mark.parametrize("max_tokens", [None, 4096])
def test_an_answer_of_unknown_length_gets_an_eighth_of_the_context(qwen, max_tokens):
    prompt = prompt_in(4096, qwen, "?", images=[picture(800, 800)], max_tokens=max_tokens)
    assert sides(prompt) == [59]  # 60 * 60 is past 4096 - 512


@pytest.mark.parametrize("family", ["idefics3", "gemma4"])
def test_every_processor_with_a_choice_of_sizes_shrinks(tiny_vlm, tmp_path, family):
    folder = tiny_vlm if family == "idefics3" else write_package(tiny_vlm, tmp_path / "it", family)
    options = {"images": [picture(90, 90)] * 2, "max_tokens": 5}
    whole = len(prompt_in(9999, folder, "?", **options).input_ids)
    assert len(prompt_in(whole + 5, folder, "?", **options).input_ids) == whole
    assert whole // 4 < len(prompt_in(whole + 4, folder, "?", **options).input_ids) < whole


@pytest.mark.parametrize("limit", [{"max_context": 256}, {"kv_pages": 8}])
def test_the_engines_limits_count_and_the_caller_is_told(qwen, limit, caplog):
    with greenroom.load(qwen, in_process=True, threads=1, **limit) as pipe:
        result = pipe.generate("?", images=[picture(160, 160)], max_tokens=20, ignore_eos=True)
        with pytest.raises(InputError, match="holds 256"):
            pipe.generate("x" * 256, images=[picture(160, 160)])
    assert (result.input_ids.count(IMAGE), len(result.tokens)) == (14**2, 20)
    assert "shrunk from 402 to 198 tokens" in caplog.text
