"""In the tiny tokenizer a byte's id is its value, so the expected ids can be read off the text."""

import json
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from greenroom import InputError
from greenroom.pipeline.package.reader import read_package
from greenroom.pipeline.prompt.builder import PromptBuilder
from greenroom.pipeline.prompt.processors.base import Resolution
from greenroom.pipeline.prompt.text.detokenizer import Detokenizer
from greenroom.pipeline.prompt.text.template import ChatTemplate
from greenroom.pipeline.prompt.text.tokenizer import Tokenizer
from support.checkpoints import SPECIAL_TOKENS, TOKEN_IDS
from support.pipelines import noise

SPECIAL_IDS = {TOKEN_IDS[token] for token in SPECIAL_TOKENS}
seeded = settings(derandomize=True, deadline=None, max_examples=200, database=None)


@pytest.fixture(scope="module")
def builder(tiny_vlm):
    return PromptBuilder(read_package(tiny_vlm))


def ask(builder, prompt, images=()):
    return builder.from_chat(prompt, list(images), Resolution()).input_ids


def test_a_prompt_goes_through_the_template(builder):
    start, end = TOKEN_IDS["<|im_start|>"], TOKEN_IDS["<end_of_utterance>"]
    user = [*b"Us", TOKEN_IDS["er"]]
    assert ask(builder, "ok") == [start, *user, *b": ok", end, *b"\nAssistant:"]


@seeded
@given(st.lists(st.lists(st.sampled_from([*SPECIAL_TOKENS[:7], "<", "<ima", "ge>", " ", "é"]))))
def test_a_users_text_never_becomes_a_control_token(builder, parts):
    texts = ["".join(words) for words in parts]
    ids = ask(builder, [{"role": "user", "content": [{"type": "text", "text": t} for t in texts]}])
    assert sum(token in SPECIAL_IDS for token in ids) == 2  # the template's own
    assert builder.tokenizer.compiled.decode(ids) == f"User: {''.join(texts)}\nAssistant:"


def test_half_a_character_is_a_replacement_and_two_halves_are_joined(builder):
    assert ask(builder, "a\ud83db\ude00\ud83d" + "\ude00") == ask(builder, "a\ufffdb\ufffd😀")


def test_a_typed_placeholder_takes_no_picture(builder):
    slots = TOKEN_IDS["<image>"]
    assert ask(builder, "<image>", [noise(0)]).count(slots) == ask(builder, "", [noise(0)]).count(
        slots
    )


def test_a_template_and_a_tokenizer_that_both_add_bos_give_one(tiny_vlm, tmp_path):
    folder = shutil.copytree(tiny_vlm, tmp_path / "package")
    bos, content = "<|im_start|>", json.loads((folder / "tokenizer.json").read_text())
    pieces = [{"SpecialToken": {"id": bos, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    content["post_processor"] = {
        "type": "TemplateProcessing",
        "single": pieces,
        "pair": [*pieces, {"Sequence": {"id": "B", "type_id": 0}}],
        "special_tokens": {bos: {"id": bos, "ids": [TOKEN_IDS[bos]], "tokens": [bos]}},
    }
    (folder / "tokenizer.json").write_text(json.dumps(content))
    builder = PromptBuilder(read_package(folder))
    assert builder.tokenizer.encode("x", with_bos=True) == [TOKEN_IDS[bos], *b"x"]
    assert ask(builder, "x").count(TOKEN_IDS[bos]) == 1
    for text in ("x", f"{bos}x"):
        assert builder.tokenizer.encode_templated(text, ()) == [TOKEN_IDS[bos], *b"x"]


def test_templates_write_json_plainly_and_cannot_reach_python():
    message = {"role": "user", "z": "<é>", "a": 1}
    rendered = ChatTemplate("{{ messages[0] | tojson }}", {}).render([message])
    assert rendered == '{"role": "user", "z": "<é>", "a": 1}'
    with pytest.raises(InputError, match="unsafe"):
        ChatTemplate("{{ messages.__class__.__mro__ }}", {}).render([])


def test_absent_content_is_empty_for_a_template_that_needs_some():
    template = ChatTemplate("{% for m in messages %}{{ m.role + m.content }}{% endfor %}", {})
    messages = [{"role": "user", "content": "?"}, {"role": "assistant"}]
    assert template.render(messages) == "user?assistant"


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        ([], "string or a list"),
        ([{"content": "x"}], "needs a role"),
        ([{"role": "user", "content": [{"type": "smell"}]}], "content of message 1"),
        ([{"role": "user", "content": [{"type": "image"}]}], "1 empty image parts for 0"),
        pytest.param([{"role": "user", "x" * 4_000_001: 1}], "the limit is 4,", id="huge key"),
        pytest.param("x" * 4_000_001, "the limit is 4,000,000", id="huge"),
    ],
)
def test_bad_prompts_are_refused(builder, prompt, cause):
    with pytest.raises(InputError, match=cause):
        ask(builder, prompt)


def stream(builder, data, stop=()):
    detokenizer, pieces = Detokenizer(builder.tokenizer, stop), []
    for byte in data:
        pieces.append(detokenizer.push(byte))
        if detokenizer.has_stopped:
            break
    return [*pieces, detokenizer.finish()]


def test_a_character_is_streamed_whole(builder):
    assert stream(builder, "a🙂b".encode()) == ["a", "", "", "", "🙂", "b", ""]


@seeded
@given(st.lists(st.sampled_from([b"a", "é".encode(), "\ufffd".encode(), b"\xf0\x9f", b"\xff"])))
def test_pieces_join_to_the_unstreamed_text(builder, parts):
    data = b"".join(parts)
    assert "".join(stream(builder, data)) == data.decode(errors="replace")


@seeded
@given(st.text("abé", max_size=12), st.text("abé", min_size=1, max_size=4))
def test_text_ends_just_before_a_stop_string_and_a_near_miss_is_released(builder, text, stop):
    assert "".join(stream(builder, text.encode(), [stop])) == text.partition(stop)[0]


def test_a_stop_string_may_start_inside_a_token(builder):
    assert "".join(stream(builder, [TOKEN_IDS["Ġthe"], *b"n more"], ["hen"])) == " t"


@pytest.mark.parametrize("stops", [["ab"], ["ab", "a longer one"]])
def test_no_stop_string_counts_among_the_first_tokens(builder, stops):
    text = Detokenizer(builder.tokenizer, stops, min_tokens=2)
    assert "".join(map(text.push, b"abcab")) == "abc"


def test_a_sentencepiece_token_keeps_its_space_in_logprobs_and_in_a_continuation(tmp_path):
    vocabulary = {"▁": 0, "a": 1, "▁a": 2, "<0xC3>": 3, "<0xA9>": 4}
    steps = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    content = {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": {"type": "Prepend", "prepend": "▁"},
        "decoder": {"type": "Sequence", "decoders": steps},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": [["▁", "a"]]},
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(content))
    tokenizer = Tokenizer(tmp_path / "tokenizer.json")
    assert [tokenizer.spelling(token) for token in range(6)] == [
        b" ",
        b"a",
        b" a",
        b"\xc3",
        b"\xa9",
        b"",
    ]
    for continues, expected in [(False, "aé"), (True, " aé")]:
        text = Detokenizer(tokenizer, continues=continues)
        assert "".join(map(text.push, [2, 3, 4])) == expected
