"""Bad requests get OpenAI's errors, and the limits hold."""

import codecs
import http.client
import json
import struct
import zlib
from contextlib import ExitStack

import openai
import pytest
from pydantic import ValidationError

from greenroom import GreenroomError, UnavailableError
from greenroom.pipeline.results import Piece
from greenroom.protocols.endpoints import CHAT
from greenroom.protocols.openai.transcriptions import TRANSCRIPTIONS
from greenroom.serve.http import gate
from greenroom.serve.settings import HttpSettings
from support.http_server import HELLO, asking, image_part, png, serving
from support.pipelines import eventually, noise

PICTURE = png(noise(0))
ENDLESS = {"messages": HELLO, "ignore_eos": True}


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {"type": "null"}


def wanting(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def claiming(side):
    """A small file whose header has this width and height."""
    header = b"IHDR" + struct.pack(">II", side, side) + PICTURE[24:29]
    return image_part(PICTURE[:12] + header + struct.pack(">I", zlib.crc32(header)) + PICTURE[33:])


def reply_on(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response.status, json.load(response)["error"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("given", "param", "code"),
    [
        ({"messages": None}, "messages", "missing_required_parameter"),
        ({"messages": []}, "messages", "invalid_value"),
        ({"messages": [{"role": "wizard", "content": ""}]}, "messages[0].role", "invalid_value"),
        ({"messages": [{"role": "user"}]}, "messages[0].content", "invalid_value"),
        ({"messages": asking({"type": "file"})}, "messages[0].content[0]", "invalid_value"),
        (
            {"messages": asking({"type": "text", "text": 1})},
            "messages[0].content[0].text",
            "invalid_value",
        ),
        ({"messages": [{"role": "user", "content": "x" * 600}]}, None, "context_length_exceeded"),
        ({"temperature": -1}, "temperature", "invalid_value"),
        ({"max_tokens": "9"}, "max_tokens", "invalid_value"),
        ({"max_tokens": 0}, "max_tokens", "invalid_value"),
        ({"n": 129}, "n", "invalid_value"),
        ({"stop": ["a", ""]}, "stop[1]", "invalid_value"),
        ({"top_logprobs": 2}, "top_logprobs", "invalid_value"),
        ({"logit_bias": {"9999": 1}}, None, None),
        ({"reasoning_effort": "some"}, "reasoning_effort", "invalid_value"),
        ({"modalities": ["text", "audio"]}, "modalities", "unsupported_parameter"),
        ({"functions": [{"name": "f"}]}, "functions", "unsupported_parameter"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"required": ["a"]}}},
            "response_format.json_schema.required",
            "invalid_value",
        ),
        (
            {"response_format": {"type": "json_object", "schema": {}}},
            "response_format.schema",
            "invalid_value",
        ),
        ({"temprature": 1}, "temprature", "unsupported_parameter"),
        ({"tensors": {"a": [1]}}, "tensors", "unsupported_parameter"),
        (
            {"response_format": {"type": "json_schema"}},
            "response_format.json_schema",
            "invalid_value",
        ),
        (wanting({"type": "colour"}), None, None),
    ],
)
def test_a_bad_parameter_is_named(vlm, given, param, code, stream):
    response = vlm.http.post(CHAT, json={"messages": HELLO, "stream": stream} | given)
    error = response.json()["error"]
    assert (response.status_code, error["type"]) == (400, "invalid_request_error")
    assert (error["param"], error["code"]) == (param, code)
    assert (param or "") in error["message"]


def test_parts_are_counted_over_all_messages(vlm):
    messages = asking(*[{"type": "text", "text": ""}] * 999) * 33
    error = vlm.http.post(CHAT, json={"messages": messages}).json()["error"]
    assert error["param"] == "messages"
    assert error["message"].endswith("33,000 parts and tool calls; the limit is 32,768")


def test_what_cannot_change_the_answer_is_let_through(vlm):
    harmless = {"user": "me", "metadata": {"a": "b"}, "store": False, "modalities": ["text"]}
    nulls = dict.fromkeys(["reasoning_effort", "stop", "n", "tools", "logit_bias", "audio"])
    assert vlm.chat(**harmless, **nulls).choices == vlm.chat().choices


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b"\xff", b'{"temperature": NaN}', b'{"user": "\\ud800", ', b"[" * 9999],
)
def test_a_body_that_is_no_json_object(vlm, body):
    response = vlm.http.post(CHAT, content=body)
    assert response.status_code == 400
    assert "JSON" in response.json()["error"]["message"]


def test_a_body_may_have_a_byte_order_mark_and_any_type(vlm):
    body = codecs.BOM_UTF8 + json.dumps({"messages": HELLO, "max_tokens": 1}).encode()
    form = {"content-type": "application/x-www-form-urlencoded"}
    assert vlm.http.post(CHAT, content=body, headers=form).status_code == 200


@pytest.mark.parametrize(
    "kind", ["application/json", "multipart/form-data", "multipart/form-data; boundary=x"]
)
def test_a_body_that_is_no_form(vlm, kind):
    response = vlm.http.post(TRANSCRIPTIONS, content=b"{}", headers={"content-type": kind})
    assert (response.status_code, list(response.json())) == (400, ["error"])


def test_an_unknown_url_or_method(vlm):
    assert vlm.http.post("/v1/embeddings").json()["error"]["code"] == "unknown_url"
    response = vlm.http.get(CHAT)
    assert (response.status_code, response.headers["allow"]) == (405, "POST")
    eventually(lambda: vlm.responses[-2:] == [("other", 404), (CHAT, 405)])


@pytest.mark.parametrize(
    ("parts", "problem"),
    [
        ([image_part(b"words")], "not an image"),
        ([image_part(PICTURE[:200])], "damaged"),
        ([image_part("data:image/png;base64,é!")], "base64 is not valid"),
        ([image_part("data:image/svg+xml,<svg/>")], "must be in base64"),
        ([claiming(50_000)], "limit of 170,000,000 pixels"),
        ([claiming(9_000)] * 13, "1,000,000,000 pixels in all"),
        ([image_part(PICTURE)] * 65, "65 images; the limit is 64"),
        ([{"type": "input_audio", "input_audio": {"data": ""}}], "takes no audio"),
    ],
)
def test_bad_media(vlm, parts, problem):
    with pytest.raises(openai.BadRequestError, match=problem):
        vlm.chat(asking(*parts))


@pytest.mark.parametrize("server", ["coder", "vlm"])
def test_a_schema_that_is_too_deep(request, server):
    tools = [{"type": "function", "function": {"name": "f", "parameters": nested(70)}}]
    for given in (wanting(nested(70)), {"tools": tools}):
        with pytest.raises(openai.BadRequestError, match="nested more than 64 deep"):
            request.getfixturevalue(server).chat(**given)


def test_a_large_body_is_refused_before_it_is_sent(vlm):
    with vlm.connection(b"", length=gate.MAX_BODY_BYTES + 1) as connection:
        status, error = reply_on(connection)
    assert (status, error["code"]) == (413, "request_too_large")


def test_so_is_one_of_unknown_length_and_one_of_too_many_values(vlm, monkeypatch):
    assert vlm.http.post(CHAT, content=b"[" + b"{}," * 600_000 + b"1]").status_code == 413
    monkeypatch.setattr(gate, "MAX_BODY_BYTES", 1000)
    assert vlm.http.post(CHAT, content=iter([b" " * 600] * 2)).status_code == 413


def test_the_bodies_under_way_are_bounded_together(coder, monkeypatch):
    monkeypatch.setattr(gate, "MAX_HELD_BYTES", 3000)
    large = {"user": "x" * 2000}
    with coder.connection(ENDLESS | large | {"stream": True}) as connection:
        connection.recv(1)
        with pytest.raises(openai.RateLimitError):
            coder.chat(**large)
    eventually(lambda: coder.responses[-1] == (CHAT, 499))
    coder.chat(**large)


def test_past_the_queues_limit_requests_get_429_unread(coder):
    with serving(coder.model, max_queue=2) as server:
        with ExitStack() as stack:
            for _ in range(2):
                stack.enter_context(server.connection(ENDLESS | {"stream": True})).recv(1)
            flood = [stack.enter_context(server.connection(b"", length=99)) for _ in range(20)]
            assert {reply_on(connection)[0] for connection in flood} == {429}
            with pytest.raises(openai.RateLimitError) as refusal:
                server.chat()
            assert refusal.value.response.headers["retry-after"] == "1"
            assert server.http.get("/health").status_code == 200
        eventually(lambda: server.responses.count((CHAT, 499)) == 2)
        assert server.chat().choices


@pytest.mark.parametrize(
    ("error", "status", "retry"),
    [
        (UnavailableError("no decoder"), 503, None),
        (GreenroomError("it kills decoders"), 500, "false"),
        (KeyError("Hello"), 500, "false"),
    ],
)
def test_a_failure_reaches_the_client_and_no_prompt_the_log(
    coder, monkeypatch, caplog, error, status, retry
):
    async def failing(*_, **__):
        yield Piece(text="So")
        raise error

    monkeypatch.setattr(coder.model.driver, "serve", failing)
    with pytest.raises(openai.InternalServerError) as failure:
        coder.chat()
    assert failure.value.status_code == status
    assert failure.value.response.headers.get("x-should-retry") == retry

    chunks = coder.chat(stream=True)
    assert [next(chunks).choices[0].delta.content for _ in range(2)] == ["", "So"]
    with pytest.raises(openai.APIError) as failure:
        next(chunks)
    assert failure.value.type == "server_error"
    eventually(lambda: coder.responses[-2:] == [(CHAT, status)] * 2)
    assert "Hello" not in caplog.text


@pytest.mark.parametrize(
    "setting",
    [
        {"api_key": ""},
        {"media_hosts": ["https://example.com/"]},
        {"media_hosts": ["*"]},
        {"media_hosts": ["example.com:99999"]},
        {"allowed_origins": ["example.com"]},
        {"host": ""},
    ],
)
def test_a_setting_that_cannot_be_meant(setting):
    with pytest.raises(ValidationError, match=next(iter(setting))):
        HttpSettings(**setting)
