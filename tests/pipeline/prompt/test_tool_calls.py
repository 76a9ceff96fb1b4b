"""Tool calls as each family's template writes them."""

import json
import re
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher, LLTokenizer

from greenroom.pipeline.decode.sampling.grammar import compile_constraint
from greenroom.pipeline.prompt.tools.calls import CallReader
from greenroom.pipeline.prompt.tools.dialects import BARE, TAGGED, dialect_of
from greenroom.pipeline.prompt.tools.grammar import calls_or_answer
from greenroom.pipeline.prompt.tools.notations import ToolCall
from greenroom.pipeline.results import Piece
from greenroom.protocols.chat.turn import Turn

_PROPERTIES = {
    "zip": {"type": "string"},
    "days": {"type": "array"},
    "hot": {"anyOf": [{"type": "boolean"}, {"type": "null"}]},
}
SCHEMAS = {"weather": {"properties": _PROPERTIES}, "clock": {"properties": {}}}
ARGUMENTS = {"zip": "8001", "days": [1, {"é": "a,b:"}], "hot": True}
CALLS = [ToolCall("weather", ARGUMENTS), ToolCall("clock", {})]

_JSON = json.dumps(ARGUMENTS, ensure_ascii=False)
_WEATHER, _CLOCK = f'{{"name": "weather", "arguments": {_JSON}}}', '{"name": "clock"}'
_XML = (
    "<tool_call>\n<function=weather>\n<parameter=zip>\n8001\n</parameter>\n"
    '<parameter=days>\n[1, {"é": "a,b:"}]\n</parameter>\n<parameter=hot>\nTrue\n</parameter>\n'
    "</function>\n</tool_call>\n<tool_call>\n<function=clock>\n</function>\n</tool_call>"
)
_GEMMA = (
    '<|tool_call>call:weather{zip:<|"|>8001<|"|>,days:[1,{é:<|"|>a,b:<|"|>}],hot:true}'
    "<tool_call|><|tool_call>call:clock{}<tool_call|>"
)
WRITTEN = {
    "hermes": f"<tool_call>\n{_WEATHER}\n</tool_call>\n<tool_call>\n{_CLOCK}\n</tool_call>\n",
    "unclosed": f"<tool_call>{_WEATHER}</tool_call><tool_call>{_CLOCK}",
    "a tagged list": f"<tool_call>[{_WEATHER}, {_CLOCK}]</tool_call>",
    "xml": _XML,
    "llama": f' {{"name": "weather", "parameters": {_JSON}}}; {_CLOCK}',
    "mistral": f"[TOOL_CALLS] [{_WEATHER}, {_CLOCK}]",
    "newer mistral": f"[TOOL_CALLS]weather[ARGS]{_JSON}[TOOL_CALLS]clock[CALL_ID]a1[ARGS]{{}}",
    "granite": f"<|tool_call|>[{_WEATHER}, {_CLOCK}]",
    "gemma": _GEMMA,
    "lfm2": "<|tool_call_start|>[weather(zip='8001', days=[1, {\"é\": 'a,b:'}], hot=true), clock()]"
    "<|tool_call_end|>",
}


def read(dialect, pieces):
    reader = CallReader(dialect, SCHEMAS)
    parts = [*(p for piece in pieces for p in reader.read(piece)), *reader.read("", is_last=True)]
    calls = [part for part in parts if isinstance(part, ToolCall)]
    return "".join(part for part in parts if isinstance(part, str)), calls


@pytest.mark.parametrize("family", WRITTEN)
def test_each_dialect_is_read_whole_and_a_character_at_a_time(family):
    written = WRITTEN[family]
    dialect = dialect_of(written)
    assert read(dialect, [written]) == read(dialect, written) == ("", CALLS)
    if dialect.opening:
        assert read(dialect, f"Wait.\n\n{written}") == ("Wait.", CALLS)


def streamed(written, ending="stop", size=1, **options):
    """The blocks of a stream, and the growths of the first, fed `size` characters at a time."""
    reader = CallReader(dialect_of(written), SCHEMAS, **options)
    turn = Turn(SimpleNamespace(reader=lambda: reader, new_id=lambda: "id"), shows_drafts=True)
    *texts, last = (written[at : at + size] for at in range(0, len(written), size))
    result = SimpleNamespace(finish_reason=ending)
    pieces = [*(Piece(text=text) for text in texts), Piece(text=last, result=result)]
    events = [event for piece in pieces for event in turn.take(piece)]
    assert re.fullmatch("(og*c)*", "".join(event.kind[0] for event in events))
    blocks = [(block.name, block.text, block.is_whole) for block in turn.blocks]
    return blocks, [e.text for e in events if e.kind == "grow" and e.block is turn.blocks[0]]


@pytest.mark.parametrize("family", WRITTEN)
def test_arguments_stream_as_they_come(family):
    written = WRITTEN[family].replace("8001", "80 <01} é")
    arguments = json.dumps(ARGUMENTS | {"zip": "80 <01} é"}, ensure_ascii=False)
    blocks, growths = streamed(written)
    assert blocks == [("weather", arguments, True), ("clock", "{}", True)]
    assert {"0", "1", "}"} <= set(growths)
    assert streamed(written, parallel=False)[0] == blocks[:1]


@pytest.mark.parametrize("family", WRITTEN)
def test_a_call_that_is_cut_off_in_a_stream_stays_unfinished(family):
    for size in (1, 7, 999):
        blocks, _ = streamed(WRITTEN[family].partition("01")[0], "length", size)
        assert blocks == [("weather", '{"zip": "80', False)]


@pytest.mark.parametrize("ending", ["stop", "length"])
def test_a_call_that_goes_wrong_in_a_stream_is_also_given_as_text(ending):
    written = '<tool_call>{"name": "weather", "arguments": {"zip": "1" oops}}</tool_call> Sorry'
    assert streamed(written, ending)[0] == [("weather", '{"zip": "1', False), ("", written, True)]


def test_blocks_are_in_the_order_of_writing_however_the_pieces_fall():
    call = f"<tool_call>{_CLOCK}</tool_call>"
    expected = [("", "A", True), ("clock", "{}", True), ("", "B", True), ("clock", "{}", True)]
    for size in range(1, 130, 4):
        assert streamed(f"A{call}B{call}", size=size)[0] == expected, size


@pytest.mark.parametrize(
    "text",
    [
        "a < b, and <tool \n",
        "<tool_call>words</tool_call> more",
        '<tool_call>{"name": "unknown"}</tool_call>',
        '<tool_call>{"name": "clock", "arguments": {"x": NaN}}</tool_call>',
        '<tool_call>{"name": "clock", "arguments": {"x": "\\ud800"}}</tool_call>',
        '<tool_call>{"name": "clock", "argu',
        "<tool_call>" + "[" * 5000,
        '{"name": "Ada"}',
        f"Write {_CLOCK}",
    ],
    ids=lambda text: text[:40],
)
def test_what_only_looks_like_a_call_stays_text(text):
    assert read(TAGGED, text) == read(BARE, text) == (text, [])


PYTHONIC = dialect_of("", ["<|tool_call_start|>"])


def test_pythonic_calls_may_have_names_and_strings_that_python_has_not():
    text = "[get-time(from='a\nb=c(', to=(-1.5e-3, None), s=\"it's true\")]"
    arguments = {"from": "a\nb=c(", "to": [-0.0015, None], "s": "it's true"}
    assert PYTHONIC.parse(text, {"get-time": {}}) == [ToolCall("get-time", arguments)]


@pytest.mark.parametrize(
    "text",
    ["clock(1)", "clock(x=y)", "clock(x=clock())", "clock(x={1})", "clock(**{})", "[]", "(" * 999],
    ids=lambda text: text[:20],
)
def test_pythonic_calls_have_only_named_literals(text):
    assert PYTHONIC.parse(text, SCHEMAS) is None


def test_gemmas_null_is_read_as_its_template_prints_it():
    found = dialect_of(_GEMMA).parse('call:weather{hot:None,zip:<|"|>,None,<|"|>}', SCHEMAS)
    assert found == [ToolCall("weather", {"hot": None, "zip": ",None,"})]


def test_a_closing_in_a_string_closes_nothing():
    call = '<tool_call>{"name": "weather", "arguments": {"zip": "</tool_call>"}}</tool_call>'
    assert read(TAGGED, call) == ("", [ToolCall("weather", {"zip": "</tool_call>"})])


def test_text_is_not_held_back():
    assert CallReader(TAGGED, SCHEMAS).read("It is <b> <to") == ["It is <b>"]
    assert CallReader(BARE, SCHEMAS).read('{"city": ') == ['{"city": ']


_FRAGMENTS = ["<tool_call>", "</tool_call>", "[TOOL_CALLS]", _CLOCK, "<", "{", " ", "\n", "so"]


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.lists(st.sampled_from(_FRAGMENTS)).map("".join), st.integers(1, 20))
def test_the_cuts_between_pieces_change_nothing(text, size):
    pieces = [text[at : at + size] for at in range(0, len(text), size)]
    for dialect in (TAGGED, BARE, dialect_of("[TOOL_CALLS]")):
        whole = read(dialect, [text])
        assert read(dialect, pieces) == whole
        assert whole[1] or whole[0] == text


_CALL = '{"name": "clock", "arguments": {}}'
_ADDED = {"<tool_call>": 270, "</tool_call>": 271}


@pytest.mark.parametrize(
    ("dialect", "added", "parts", "is_allowed"),
    [
        (TAGGED, {}, ["Just <words>."], True),
        (
            TAGGED,
            {},
            [f"So <tool_call>\n{_CALL}\n</tool_call>\n<tool_call>{_CALL}</tool_call>"],
            True,
        ),
        (TAGGED, {}, ["So <tool_call>words"], False),
        (TAGGED, _ADDED, ["Hm.", 270, _CALL, 271], True),
        (TAGGED, _ADDED, [270, _CALL.replace("{}", '{"x": 1}'), 271], False),
        (TAGGED, _ADDED, ["Spelt out: <tool_call>"], False),
        (BARE, {}, [" Just {words}."], True),
        (BARE, {}, [_CALL.replace("arguments", "parameters")], True),
        (BARE, {}, ['{"name": "unknown"}'], False),
    ],
)
def test_a_strict_grammar_allows_any_text_and_only_right_calls(
    tiny_llama, dialect, added, parts, is_allowed
):
    grammar = calls_or_answer(SCHEMAS, None, dialect, added, parallel=True)
    tokenizer = LLTokenizer((tiny_llama / "tokenizer.json").read_text())
    matcher = LLMatcher(tokenizer, compile_constraint(None, None, grammar), log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    tokens = [t for part in parts for t in ([part] if isinstance(part, int) else part.encode())]
    assert (matcher.consume_tokens(tokens) and matcher.is_accepting()) == is_allowed
