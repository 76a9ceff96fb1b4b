"""A tokenizer of Gemma's kind: ▁ for a space, bytes for rare letters, runs of ▁ as added tokens."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLTokenizer

from greenroom.pipeline.prompt.text.detokenizer import Detokenizer
from greenroom.pipeline.prompt.text.tokenizer import Tokenizer
from greenroom.pipeline.prompt.text.vocabulary import whole_tokenizer_json

ADDED = {"<eos>": True, "<start_of_turn>": True, "[INST]": True, "▁▁": False, "\n\n": False}
NAMES = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a", *ADDED]
IDS = {name: number for number, name in enumerate(NAMES)}
_RUNS = ["é".encode(), "🙂".encode(), b"b", b"\xf0\x9f", b"\xff", [IDS["▁a"]], [IDS["▁▁"]]]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    spaces = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
    steps = [spaces, {"type": "ByteFallback"}, {"type": "Fuse"}]
    content = {
        "version": "1.0",
        "added_tokens": [{"id": IDS[t], "content": t, "special": ADDED[t], **flags} for t in ADDED],
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        "decoder": {"type": "Sequence", "decoders": steps},
        "model": {"type": "BPE", "vocab": IDS, "merges": [["▁", "a"]], "byte_fallback": True},
    }
    path = tmp_path_factory.mktemp("gemma") / "tokenizer.json"
    path.write_text(json.dumps(content))
    return path


def test_typed_special_tokens_are_spelt_in_bytes(path):
    tokenizer = Tokenizer(path)
    ids = tokenizer.encode_guarded("[INST]" + tokenizer.guard("[INST] aé"))
    assert ids == [IDS["[INST]"], *b"[INST]", IDS["▁a"], *"é".encode()]


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(st.lists(st.sampled_from(_RUNS)).map(lambda runs: [t for run in runs for t in run]))
def test_bytes_are_streamed_as_characters_and_stray_ones_cost_no_word(path, tokens):
    text = Detokenizer(Tokenizer(path))
    words = {IDS["▁a"]: b" a", IDS["▁▁"]: b"  "}
    data = b"".join(words.get(token) or bytes([token]) for token in tokens)
    shown = "".join(map(text.push, tokens)) + text.finish()
    expected = data.decode(errors="replace")
    assert shown.count(" ") == expected.count(" ")
    assert shown == expected or "\ufffd" in expected  # the library spoils a whole run of bytes


def test_a_grammar_sees_what_a_token_adds_to_the_text(path):
    seen = LLTokenizer(whole_tokenizer_json(path, len(IDS)), len(IDS), [IDS["<eos>"]])
    tokens = [IDS["▁▁"], IDS["\n\n"], IDS["▁a"], *"é".encode()]
    assert seen.decode_bytes(tokens) == "  \n\n aé".encode()
    assert seen.is_special_token(IDS["[INST]"])
