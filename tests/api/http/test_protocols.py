"""Chat completions, Responses and Messages: one request inside, and the same answer in each."""

import base64
import json

import anthropic
import openai
import pytest
from anthropic.types import Message
from openai.types.responses import Response

from greenroom.pipeline.errors import UnavailableError
from greenroom.pipeline.prompt.text.template import ChatTemplate
from greenroom.protocols.chat.turn import Turn
from greenroom.protocols.endpoints import ENDPOINTS, MESSAGES, RESPONSES
from support.http_server import HELLO, IDS, NAME, asking, image_part, png, serving
from support.pipelines import noise

CITY = {"type": "object", "properties": {"city": {"enum": ["東京"]}}, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "Now.", "parameters": CITY}
CHAT_TOOLS = [{"type": "function", "function": FUNCTION}]
RESPONSE_TOOLS = [{"type": "function", **FUNCTION}]
MESSAGE_TOOLS = [{"name": "weather", "description": "Now.", "input_schema": CITY}]
ARGUMENTS = '{"city": "東京"}'
THOUGHT = ["<think>", "\nHm.\n", "</think>"]
CALL = ["<tool_call>", f'{{"name": "weather", "arguments": {ARGUMENTS}}}', "</tool_call>"]
SAID = [*THOUGHT, "\n\nWait.", *CALL]
# It opens a thought, thinks "hhh" until a budget or the penalty ends that.
THINKING = {
    "logit_bias": {str(IDS["<think>"]): 100, str(ord("h")): 90, str(IDS["</think>"]): 70},
    "frequency_penalty": 2,
}


def respond(server, input="Hello", **parameters):
    parameters = {"model": NAME, "input": input, "max_output_tokens": 200} | parameters
    return server.openai.responses.create(**parameters)


def message(server, messages=HELLO, **parameters):
    parameters = {"model": NAME, "messages": messages, "max_tokens": 200} | parameters
    return server.anthropic.messages.create(**parameters)


def image_block(picture):
    source = {
        "type": "base64",
        "media_type": "image/png",
        "data": base64.b64encode(picture).decode(),
    }
    return {"type": "image", "source": source}


@pytest.fixture(scope="module")
def round_trip(thinker):
    """The prompt of a chat that has had a call answered, which each protocol must make too."""
    call = {"id": "1", "function": {"name": "weather", "arguments": ARGUMENTS}}
    said = {"role": "assistant", "content": "Wait.", "reasoning": "Hm.", "tool_calls": [call]}
    result = {"role": "tool", "tool_call_id": "1", "content": "3 °C"}
    chat = [{"role": "system", "content": "Be brief."}, *HELLO, said, result]
    thinker.chat(chat, tools=CHAT_TOOLS, max_tokens=1)
    prompt = thinker.last_prompt()
    assert all(text in prompt for text in ("Be brief.", "Now.", "Hm.", "Wait.", ARGUMENTS, "3 °C"))
    return prompt


def test_a_round_trip_in_chat_completions(thinker, round_trip):
    chat = [{"role": "system", "content": "Be brief."}, *HELLO]
    asked = {"model": NAME, "messages": chat, "tools": CHAT_TOOLS}
    with thinker.model.saying(*SAID):
        whole = thinker.openai.chat.completions.create(**asked)
        with thinker.openai.chat.completions.stream(**asked) as stream:
            streamed = stream.get_final_completion()
    assert whole.usage.completion_tokens_details.reasoning_tokens == len("\nHm.\n") + 2
    for said in (whole.choices[0].message, streamed.choices[0].message):
        assert (said.reasoning, said.reasoning_content, said.content) == ("Hm.", "Hm.", "Wait.")
        result = {"role": "tool", "tool_call_id": said.tool_calls[0].id, "content": "3 °C"}
        thinker.chat([*chat, said.to_dict(), result], tools=CHAT_TOOLS, max_tokens=1)
        assert thinker.last_prompt() == round_trip


def test_a_round_trip_in_responses(thinker, round_trip):
    asked = {"model": NAME, "instructions": "Be brief.", "tools": RESPONSE_TOOLS}
    with thinker.model.saying(*SAID):
        whole = respond(thinker, **asked)
        with thinker.openai.responses.stream(input="Hello", **asked) as stream:
            events = list(stream)
            streamed = stream.get_final_response()
    Response.model_validate(whole.to_dict())
    assert [event.sequence_number for event in events] == list(range(len(events)))
    contents = ("reasoning_text", "output_text", "function_call_arguments")
    deltas = ["".join(e.delta for e in events if e.type == f"response.{c}.delta") for c in contents]
    assert deltas == ["Hm.", "Wait.", ARGUMENTS]
    for response in (whole, streamed):
        thought, _, call = response.output
        assert (thought.content[0].text, response.output_text) == ("Hm.", "Wait.")
        result = {"type": "function_call_output", "call_id": call.call_id, "output": "3 °C"}
        items = [*HELLO, *(item.to_dict() for item in response.output), result]
        usage = respond(thinker, items, max_output_tokens=1, **asked).usage
        assert thinker.last_prompt() == round_trip
    counted = thinker.openai.responses.input_tokens.count(input=items, **asked)
    assert counted.input_tokens == usage.input_tokens


def test_a_round_trip_in_messages(thinker, round_trip):
    system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    asked = {"model": NAME, "system": system, "tools": MESSAGE_TOOLS}
    with thinker.model.saying(*SAID):
        whole = message(thinker, **asked)
        with thinker.anthropic.messages.stream(messages=HELLO, max_tokens=200, **asked) as stream:
            streamed = stream.get_final_message()
    Message.model_validate(whole.to_dict())
    for said in (whole, streamed):
        thought, text, call = said.content
        assert (thought.thinking, text.text, call.input) == ("Hm.", "Wait.", {"city": "東京"})
        assert said.stop_reason == "tool_use"
        result = {"type": "tool_result", "tool_use_id": call.id, "content": "3 °C"}
        turns = [
            {"role": "assistant", "content": said.content},
            {"role": "user", "content": [result]},
        ]
        usage = message(thinker, [*HELLO, *turns], max_tokens=1, **asked).usage
        assert thinker.last_prompt() == round_trip
    counted = thinker.anthropic.messages.count_tokens(messages=[*HELLO, *turns], **asked)
    assert usage.cache_read_input_tokens > 0
    assert counted.input_tokens == usage.input_tokens + usage.cache_read_input_tokens


def test_a_picture_gets_the_same_answer_in_each(vlm):
    picture = png(noise(40))
    chat = vlm.chat(asking(part := image_part(picture)))
    parts = [
        {"type": "input_image", "image_url": part["image_url"]["url"], "detail": "auto"},
        {"type": "input_text", "text": "What is it?"},
    ]
    response = respond(vlm, [{"role": "user", "content": parts}], max_output_tokens=8)
    asked = asking(image_block(picture))
    said = message(vlm, asked, max_tokens=8)
    assert response.output_text == said.content[0].text == chat.choices[0].message.content
    assert (response.status, said.stop_reason) == ("incomplete", "max_tokens")
    counted = vlm.anthropic.messages.count_tokens(model=NAME, messages=asked)
    assert counted.input_tokens == response.usage.input_tokens == chat.usage.prompt_tokens


def test_a_tools_result_may_be_a_picture(vlm):
    call = {"type": "tool_use", "id": "1", "name": "camera", "input": {}}
    shown = [image_block(png(noise(40)))]
    result = {"type": "tool_result", "tool_use_id": "1", "content": shown, "is_error": True}
    message(vlm, [*HELLO, {"role": "assistant", "content": [call]}, *_user(result)], max_tokens=1)
    assert len(vlm.model.requests[-1].prompt.media) == 1
    assert "<tool_response>\nError: " in vlm.last_prompt()


def test_a_schema_and_a_forced_tool_bind_only_what_follows_the_thinking(thinker):
    wanted = {"type": "json_schema", "name": "it", "schema": CITY | {"additionalProperties": False}}
    response = respond(thinker, text={"format": wanted}, extra_body=THINKING)
    assert response.output[0].content[0].text.startswith("hhh")
    assert response.output_text == ARGUMENTS

    thought, call = message(
        thinker,
        tools=MESSAGE_TOOLS,
        tool_choice={"type": "tool", "name": "weather"},
        thinking={"type": "enabled", "budget_tokens": 3},
        extra_body=THINKING,
    ).content
    assert (thought.thinking, call.input) == ("hhh", {"city": "東京"})


@pytest.mark.parametrize(
    "ask",
    [
        lambda server: server.chat(reasoning_effort="none"),
        lambda server: server.chat(extra_body={"chat_template_kwargs": {"enable_thinking": False}}),
        lambda server: respond(server, reasoning={"effort": "none"}, max_output_tokens=1),
        lambda server: message(server, thinking={"type": "disabled"}, max_tokens=1),
    ],
)
def test_any_model_may_be_told_not_to_think(thinker, vlm, ask):
    ask(vlm)
    ask(thinker)
    assert thinker.last_prompt().endswith("</think>\n\n")


def test_an_effort_reaches_the_template_and_fails_no_model(thinker, vlm):
    thinker.chat(reasoning_effort="low")
    assert thinker.last_prompt().startswith("low<|im_start|>")
    plain = vlm.chat().choices[0].message.content
    assert respond(vlm, reasoning={"effort": "low"}, max_output_tokens=8).output_text == plain
    asked = {
        "thinking": {"type": "enabled", "budget_tokens": 3},
        "output_config": {"effort": "low"},
    }
    assert message(vlm, max_tokens=8, **asked).content[0].text == plain


def test_an_omitted_thought_comes_back_in_its_signature(thinker):
    asked = {
        "model": NAME,
        "max_tokens": 99,
        "thinking": {"type": "adaptive", "display": "omitted"},
    }
    with thinker.model.saying(*THOUGHT, "Yes."):
        whole = message(thinker, **asked)
        with thinker.anthropic.messages.stream(messages=HELLO, **asked) as stream:
            assert stream.get_final_message().content[0].signature == whole.content[0].signature
    assert whole.content[0].thinking == ""
    message(
        thinker, [*HELLO, {"role": "assistant", "content": whole.content}, *HELLO], max_tokens=1
    )
    assert thinker.last_prompt().startswith("Hm.")


def test_claude_codes_billing_block_is_no_part_of_the_prompt(thinker):
    texts = ["x-anthropic-billing-header: cc_version=2.1; cch=fa690;", "Be brief."]
    message(thinker, system=[{"type": "text", "text": text} for text in texts], max_tokens=1)
    assert thinker.last_prompt().startswith("<|im_start|>system\nBe brief.<|im_end|>")


def test_a_deferred_tool_is_offered_once_the_conversation_names_it(thinker):
    def offered(*later):
        message(thinker, [*HELLO, *later], tools=tools, max_tokens=1)
        return "Now." in thinker.last_prompt()

    def changed(kind):
        change = {"type": kind, "tool": {"type": "tool_reference", "name": "weather"}}
        return {"role": "system", "content": [change]}

    tools = [MESSAGE_TOOLS[0] | {"defer_loading": True}]
    reference = {"type": "tool_reference", "tool_name": "weather"}
    [found] = _user({"type": "tool_result", "tool_use_id": "1", "content": [reference]})
    assert offered(found)
    assert offered(changed("tool_addition"))
    assert not offered()
    assert not offered(found, changed("tool_removal"))


def test_a_function_of_a_namespace_is_called_within_it(thinker):
    tools = [{"type": "namespace", "name": "sky", "description": "Above.", "tools": RESPONSE_TOOLS}]
    with thinker.model.saying(*(part.replace("weather", "sky.weather") for part in CALL)):
        [call] = respond(thinker, tools=tools).output
    assert (call.namespace, call.name, call.arguments) == ("sky", "weather", ARGUMENTS)
    respond(thinker, [*HELLO, call.to_dict()], tools=tools, max_output_tokens=1)
    assert thinker.last_prompt().count('"sky.weather"') == 2
    assert r"Above.\n\nNow." in thinker.last_prompt()


def test_a_call_that_was_cut_off_goes_back_as_an_object(thinker):
    call = {"type": "function_call", "call_id": "1", "name": "weather", "arguments": '{"ci'}
    respond(thinker, [*HELLO, call], max_output_tokens=1)
    assert r'"arguments": {"arguments": "{\"ci"}' in thinker.last_prompt()


@pytest.mark.parametrize(
    ("later", "role"), [("{{ raise_exception('no') }}", "user"), ("", "user"), (None, "system")]
)
def test_a_later_system_message_is_neither_refused_nor_dropped(thinker, monkeypatch, later, role):
    turn = "[{{ m.role }} {{ m.content }}]"
    choice = (
        f"{{% if m.role == 'system' and not loop.first %}}{later}{{% else %}}{turn}{{% endif %}}"
    )
    source = f"{{% for m in messages %}}{turn if later is None else choice}{{% endfor %}}"
    monkeypatch.setattr(thinker.model.driver.builder.templates, "default", ChatTemplate(source, {}))
    chat = [*HELLO, {"role": "assistant", "content": "Hi"}, {"role": "system", "content": "Stop."}]
    message(thinker, chat, system="Go.", max_tokens=1)
    assert thinker.last_prompt() == f"[system Go.][user Hello][assistant Hi][{role} Stop.]"


def test_an_empty_message_of_the_user_continues_nothing(thinker):
    message(thinker, [*HELLO, {"role": "assistant", "content": "Hi"}, *_user()], max_tokens=1)
    assert thinker.last_prompt().endswith("user\n<|im_end|>\n<|im_start|>assistant\n")


def test_messages_go_on_from_an_assistants_and_name_their_stop_sequence(thinker):
    chat = [*HELLO, {"role": "user", "content": "you"}, {"role": "assistant", "content": "It is"}]
    with thinker.model.saying(" so. Or not"):
        said = message(thinker, chat, stop_sequences=["!", "."])
    assert thinker.last_prompt().endswith("Hello\n\nyou<|im_end|>\n<|im_start|>assistant\nIt is")
    assert (said.content[0].text, said.stop_reason, said.stop_sequence) == (
        " so",
        "stop_sequence",
        ".",
    )


def test_but_not_from_a_call(thinker):
    call = {"type": "tool_use", "id": "1", "name": "weather", "input": {}}
    with pytest.raises(anthropic.BadRequestError, match="must end with a text"):
        message(thinker, [*HELLO, {"role": "assistant", "content": [call]}])


def test_a_prompt_past_the_context_is_counted_but_not_answered(vlm):
    def count(size, *parts):
        chat = _user(*parts, {"type": "text", "text": "a" * size})
        return vlm.anthropic.messages.count_tokens(model=NAME, messages=chat).input_tokens

    assert count(70_001) - count(1) == 70_000
    assert count(70_001, image_block(png(noise(40)))) > count(70_001)
    with pytest.raises(anthropic.BadRequestError, match="at least"):
        count(600_000)
    with pytest.raises(
        anthropic.BadRequestError, match=r"prompt is too long: .* the context holds"
    ):
        message(vlm, [{"role": "user", "content": "a" * 70_000}])


def _user(*parts):
    return [{"role": "user", "content": list(parts)}]


@pytest.mark.parametrize(
    ("path", "body", "problem"),
    [
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id: nothing is stored"),
        (RESPONSES, {"background": True}, "background: this parameter"),
        (RESPONSES, {"truncation": "auto"}, "truncation: this parameter"),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "tools[0]: Input tag 'web_search'"),
        (
            RESPONSES,
            {"tools": [{"type": "namespace", "name": "a", "tools": RESPONSE_TOOLS * 100}] * 2},
            "tools: there are 200 functions",
        ),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "1"}]}, "input[0]: "),
        (RESPONSES, {"input": [{"type": "function_call"}]}, "input[0].call_id is required"),
        (RESPONSES, {"input": _user({"type": "input_file"})}, "input[0].content[0]: "),
        (RESPONSES, {"text": {"format": {"type": "json_schema"}}}, "text.format.schema: "),
        (
            RESPONSES,
            {"input": _user({"type": "input_image", "image_url": "file:///cat.png"})},
            "input[0].content[0]: ",
        ),
        (MESSAGES, {"max_tokens": None}, "max_tokens is required"),
        (
            MESSAGES,
            {
                "messages": [*HELLO, {"role": "assistant", "content": "{"}],
                "output_config": {"format": {"type": "json_schema", "schema": CITY}},
            },
            "output_config.format: it cannot bind",
        ),
        (MESSAGES, {"container": "c"}, "container: this parameter"),
        (MESSAGES, {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools[0].type: "),
        (MESSAGES, {"tool_choice": {"type": "tool"}}, "tool_choice.name: "),
        (
            MESSAGES,
            {"messages": _user({"type": "text", "text": 1})},
            "messages[0].content[0].text: ",
        ),
        (MESSAGES, {"messages": _user({"type": "thinking"})}, "messages[0].content[0]: a message"),
        (MESSAGES, {"messages": _user(*[{}] * 1000) * 33}, "messages: there are 33,000 parts"),
        (
            MESSAGES,
            {"messages": _user({"type": "image", "source": {"type": "base64", "data": "!"}})},
            "messages[0].content[0]: its base64",
        ),
    ],
)
def test_what_would_not_be_used_is_refused_by_name(vlm, path, body, problem):
    least = {"input": "?"} if path == RESPONSES else {"messages": HELLO, "max_tokens": 1}
    response = vlm.http.post(path, json=least | body)
    assert response.status_code == 400
    assert response.json()["error"]["message"].startswith(problem)
    assert response.json().get("type") == ("error" if path == MESSAGES else None)


def test_a_failure_in_a_stream_is_raised_by_each_client(thinker, monkeypatch):
    take = Turn.take

    def fail_at_the_end(turn, piece):
        if piece.result:
            raise UnavailableError("it broke")
        return take(turn, piece)

    monkeypatch.setattr(Turn, "take", fail_at_the_end)
    with thinker.model.saying("Hello"):
        with pytest.raises(openai.APIError, match="it broke"):
            list(events := respond(thinker, stream=True))
        with pytest.raises(anthropic.APIStatusError, match="overloaded_error"):
            list(blocks := message(thinker, stream=True))
    assert events.response.status_code == blocks.response.status_code == 200


def test_every_route_needs_the_key_in_either_header(thinker):
    with serving(thinker.model, api_key="secret") as server:
        assert message(server, max_tokens=1).usage.output_tokens == 1
        with pytest.raises(anthropic.AuthenticationError) as refusal:
            server.anthropic.with_options(api_key="other").models.list()
        assert refusal.value.body["error"]["type"] == "authentication_error"
        assert {server.http.post(url, json={}).status_code for url in ENDPOINTS} == {401}
        assert server.http.get("/tokenizer_info").status_code == 401


def test_an_unknown_route_lists_the_known_ones(vlm):
    for response in (vlm.http.post("/v1/embeddings"), vlm.http.get(MESSAGES)):
        problem = json.dumps(response.json())
        assert all(f"POST {url}" in problem for url in ENDPOINTS)
        assert "GET /v1/models" in problem
