"""gpt-oss's harmony: what an answer shows, and what grammars make of it."""

import pytest

from greenroom.pipeline.package.reader import read_package
from greenroom.pipeline.request import build_request
from greenroom.protocols.chat.tools import ToolUse
from greenroom.protocols.openai.chat_body import ChatBody
from support.vocabularies import allows, with_tokens

TOKENS = [f"<|{name}|>" for name in ("start", "end", "message", "channel", "constrain", "call")]
TEMPLATE = (
    "{% for t in tools or [] %}{{ t.function.name }}{% endfor %}{% for m in messages %}"
    "<|start|>{{ m.role }}{{ '<|channel|>final' if m.role == 'assistant' }}"
    "<|message|>{{ m.content }}<|end|>{% endfor %}<|start|>assistant"
)
NEXT = "<|end|><|start|>assistant"
THOUGHT = f"<|channel|>analysis<|message|>Hm, stop.{NEXT}"
FINAL = "<|channel|>final<|message|>"
CALL = '<|channel|>commentary to=functions.get-time <|constrain|>json<|message|>{"city": "é"}'
ADDRESSED = ' to=functions.get-time<|channel|>commentary json<|message|>{"city": "é"}'
CITY = {"properties": {"city": {"type": "string"}}}
TOOL = {"type": "function", "function": {"name": "get-time", "parameters": CITY, "strict": True}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("harmony")


@pytest.fixture(scope="module")
def builder(tiny_llama, folder):
    return with_tokens(tiny_llama, folder, TOKENS, TEMPLATE)


@pytest.fixture(scope="module")
def spec(builder, folder):
    return read_package(folder / "package")


@pytest.fixture(scope="module")
def tool_use(builder):
    body = ChatBody(model="m", messages=[{"role": "user", "content": "?"}], tools=[TOOL])
    return ToolUse(body.request().toolbox, {}, builder.templates, builder.tokenizer)


def shown(builder, request, answer):
    text, shown = request.detokenizer(builder.tokenizer), ""
    for token in builder.tokenizer.encode(answer, as_text=False):
        shown += "" if text.has_stopped else text.push(token)
    return shown + text.finish()


@pytest.mark.parametrize(
    ("answer", "options", "expected"),
    [
        (f"{THOUGHT}{FINAL} to=é", {}, " to=é"),
        (f"{THOUGHT}{FINAL}Go, stop.", {"stop": "stop"}, "Go, "),
        (f"{THOUGHT}<|channel|>commentary<|message|>First.{NEXT}{FINAL}Yes.", {}, "First.\n\nYes."),
        (f"{THOUGHT}<|channel|>fin", {}, ""),
        ("No header.", {}, "No header."),
        (" t", {}, " t"),
        (f"{THOUGHT}{FINAL}Yes.", {"keep_special_tokens": True}, f"{THOUGHT}{FINAL}Yes."),
    ],
)
def test_the_text_is_what_is_meant_for_the_user(spec, builder, answer, options, expected):
    assert shown(builder, build_request(spec, builder, "?", options), answer) == expected


def test_the_analysis_is_the_thinking(spec, builder):
    text = build_request(spec, builder, "?", {}).detokenizer(builder.tokenizer)
    for token in builder.tokenizer.encode(f"{THOUGHT}{THOUGHT}{FINAL}Yes.", as_text=False):
        text.push(token)
    assert text.take_thoughts() == "Hm, stop.\n\nHm, stop."


@pytest.mark.parametrize(
    ("options", "answer", "is_allowed"),
    [
        ({"regex": "[0-9]"}, f"{THOUGHT}{FINAL}1", True),
        ({"regex": "[0-9]"}, f"{FINAL}1", True),
        ({"regex": "[0-9]"}, f"{THOUGHT}{FINAL}x", False),
        ({"json_schema": {"const": 1, "title": "<|channel|>"}}, FINAL, True),
        ({"thinking_budget": 9}, THOUGHT + CALL, True),
        ({"thinking_budget": 9}, THOUGHT + ADDRESSED, True),
        ({"thinking_budget": 8}, THOUGHT, False),
        ({"template_options": {"enable_thinking": False}}, THOUGHT, False),
        ({"template_options": {"enable_thinking": False}}, f"{FINAL}Yes.", True),
    ],
)
def test_a_constraint_binds_only_the_final_channel(spec, builder, options, answer, is_allowed):
    assert allows(spec, builder, build_request(spec, builder, "?", options), answer) == is_allowed


def test_a_completion_has_no_channels(spec, builder):
    assert "Hm" in shown(builder, build_request(spec, builder, None, {"input_ids": [1]}), THOUGHT)


@pytest.mark.parametrize("call", [CALL, ADDRESSED, f"{CALL}<|call|>"])
def test_a_message_to_a_function_is_a_call(spec, builder, tool_use, call):
    request = build_request(spec, builder, "?", tool_use.options())
    [found] = tool_use.reader().read(shown(builder, request, THOUGHT + call), is_last=True)
    assert (found.name, found.arguments) == ("get-time", {"city": "é"})


@pytest.mark.parametrize(
    ("answer", "is_allowed"),
    [
        (THOUGHT + CALL, True),
        (ADDRESSED, True),
        (f"{THOUGHT}{FINAL}Any text.", True),
        (CALL.replace("city", "town"), False),
        (CALL.replace("get-time", "other"), False),
    ],
)
def test_a_strict_tool_is_held_to_its_schema(spec, builder, tool_use, answer, is_allowed):
    request = build_request(spec, builder, "?", tool_use.options())
    assert (
        request.prompt.input_ids
        == build_request(spec, builder, "?", {"tools": [TOOL]}).prompt.input_ids
    )
    assert allows(spec, builder, request, answer) == is_allowed
