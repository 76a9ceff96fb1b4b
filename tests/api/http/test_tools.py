"""Tools, from the request to the prompt and from the answer to the client."""

import json

import jsonschema
import openai
import pytest
from openai.types.chat import ChatCompletion

from support.http_server import HELLO, IDS, NAME

CITY = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/city"}},
    "required": ["city"],
    "$defs": {"city": {"enum": ["Zürich", "東京"]}},
}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": CITY}}
CLOCK = {"type": "function", "function": {"name": "clock"}}
STRICT = {"type": "function", "function": WEATHER["function"] | {"strict": True}}
TOOLS = {"tools": [WEATHER, CLOCK], "max_tokens": 300}
TWO_CALLS = [
    "Let me see.\n",
    *("<tool_call>", '\n{"name": "weather", "arguments": {"city": "東京"}}\n', "</tool_call>"),
    *("\n", "<tool_call>", '{"name": "clock", "arguments": {}}', "</tool_call>"),
]


def calls_of(choice):
    functions = [call.function for call in choice.message.tool_calls or []]
    return [(function.name, json.loads(function.arguments)) for function in functions]


def test_calls_are_parted_from_the_text_streamed_or_not(coder):
    with coder.model.saying(*TWO_CALLS):
        whole = coder.chat(**TOOLS)
        with coder.openai.chat.completions.stream(model=NAME, messages=HELLO, **TOOLS) as stream:
            streamed = stream.get_final_completion()
    ChatCompletion.model_validate(whole.to_dict())
    for [choice] in (whole.choices, streamed.choices):
        assert (choice.message.content, choice.finish_reason) == ("Let me see.", "tool_calls")
        assert calls_of(choice) == [("weather", {"city": "東京"}), ("clock", {})]
        assert len({call.id for call in choice.message.tool_calls}) == 2


def test_without_parallel_calls_there_is_one(coder):
    with coder.model.saying(*TWO_CALLS):
        [choice] = coder.chat(parallel_tool_calls=False, **TOOLS).choices
    assert calls_of(choice) == [("weather", {"city": "東京"})]


def test_a_call_that_is_cut_off_is_not_made(coder):
    with coder.model.saying(*TWO_CALLS):
        [choice] = coder.chat(**TOOLS | {"max_tokens": 30}).choices
    assert (choice.message.tool_calls, choice.finish_reason) == (None, "length")


def test_with_the_choice_none_the_model_is_not_told_of_the_tools(coder):
    coder.chat(tools=[WEATHER], tool_choice="none")
    assert "weather" not in coder.last_prompt()


@pytest.mark.parametrize("server", ["coder", "vlm"])
def test_calls_and_their_results_come_back_into_the_prompt(request, server):
    server, named = request.getfixturevalue(server), {"name": "weather"}
    forced = server.chat(
        tools=[WEATHER], tool_choice={"type": "function", "function": named}, max_tokens=99
    )
    message = forced.choices[0].message
    [(_, arguments)] = calls_of(forced.choices[0])
    assert message.content is None
    jsonschema.validate(arguments, CITY)

    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "3 °C"}
    server.chat([*HELLO, message, result], tools=[CLOCK], max_tokens=1)
    call = json.dumps(named | {"arguments": arguments}, ensure_ascii=False)
    assert all(text in server.last_prompt() for text in ('{"name": "clock"}', call, "3 °C"))


def test_a_required_call_is_one_of_the_tools(coder):
    settings = {"n": 12, "seed": 0, "temperature": 2, "parallel_tool_calls": False}
    answer = coder.chat(tool_choice="required", **settings, **TOOLS)
    assert {choice.finish_reason for choice in answer.choices} == {"tool_calls"}
    calls = [call for choice in answer.choices for call in calls_of(choice)]
    assert len(calls) == 12
    for name, arguments in calls:
        jsonschema.validate(arguments, CITY if name == "weather" else {"const": {}})


def test_only_allowed_tools_are_called(coder):
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [CLOCK]}}
    [choice] = coder.chat(tool_choice=allowed, parallel_tool_calls=False, **TOOLS).choices
    assert calls_of(choice) == [("clock", {})]


def test_a_strict_tool_is_held_to_its_schema_if_the_model_chooses_to_call(coder):
    def answer(bias):
        biases = {str(IDS["<tool_call>"]): bias}
        settings = {"tools": [STRICT], "parallel_tool_calls": False, "max_tokens": 99}
        return coder.chat(logit_bias=biases, **settings).choices[0]

    [(_, arguments)] = calls_of(answer(100))
    jsonschema.validate(arguments, CITY)
    assert answer(-100).message.content
    assert not calls_of(answer(-100))


def test_with_a_response_format_the_model_calls_or_answers_in_it(coder):
    def answer(bias):
        wanted = {"type": "json_schema", "json_schema": {"name": "it", "schema": {"const": [1]}}}
        settings = {"response_format": wanted, "parallel_tool_calls": False, **TOOLS}
        return coder.chat(logit_bias={str(IDS["<tool_call>"]): bias}, **settings).choices[0]

    assert len(calls_of(answer(100))) == 1
    assert answer(-100).message.content == "[1]"


@pytest.mark.parametrize(
    ("parameters", "problem"),
    [
        ({"tool_choice": "required"}, "there are no tools"),
        ({"tools": [WEATHER], "tool_choice": CLOCK}, "clock is not among the tools"),
        ({"tools": [CLOCK, CLOCK]}, "the same name"),
        ({"tools": [{"type": "custom", "custom": {"name": "x"}}]}, r"tools\[0\]"),
        ({"tools": [{"type": "function", "function": {"name": 'a" | "b'}}]}, "function.name"),
        ({"tools": [CLOCK], "extra_body": {"regex": "a"}}, "under a regex"),
    ],
)
def test_what_cannot_be_called_is_refused(coder, parameters, problem):
    with pytest.raises(openai.BadRequestError, match=problem):
        coder.chat(**parameters)
