"""Start servers, and use them with OpenAI's client."""

import base64
import json
import os
import re
import subprocess
from contextlib import contextmanager
from pathlib import Path

import httpx2
import openai


@contextmanager
def serving(*arguments, **environment):
    command = ["greenroom", "serve", *arguments, "--port", "0", "--in-process"]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, env=os.environ | environment, **output) as server:
        try:
            url = next(m[0] for line in server.stdout if (m := re.search(r"http://\S+", line)))
            key = {"Authorization": "Bearer secret"}
            with httpx2.Client(base_url=url, headers=key, timeout=120) as http:
                yield openai.OpenAI(base_url=f"{url}/v1", api_key="secret"), http
        finally:
            server.terminate()
    assert server.returncode == 0


def encoded(name):
    return base64.b64encode(Path(name).read_bytes()).decode()


HELLO = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": "Hello"}]


def chat(client):
    create = client.chat.completions.create
    url = f"data:image/png;base64,{encoded('cat.png')}"
    parts = [
        {"type": "image_url", "image_url": {"url": url, "detail": "low"}},
        {"type": "input_audio", "input_audio": {"data": encoded("talk.wav"), "format": "wav"}},
        {"type": "audio_url", "audio_url": {"url": f"data:audio/wav;base64,{encoded('talk.wav')}"}},
        {"type": "text", "text": "What is this?"},
    ]
    messages = [{"role": "user", "content": parts}]
    extra = {"regex": "A cat", "max_pixels": 4096}
    messages.append(create(model="helper", messages=messages, extra_body=extra).choices[0].message)
    assert messages[-1].content == "A cat"

    messages.append({"role": "user", "content": "Sure?"})
    extra = {"grammar": 'start: "Yes"', "max_pixels": 4096}
    more = {"stream": True, "stream_options": {"include_usage": True, "include_stages": True}}
    chunks = list(create(model="helper", messages=messages, extra_body=extra, **more))
    assert "".join(c.delta.content or "" for chunk in chunks for c in chunk.choices) == "Yes"
    assert chunks[-1].usage.prompt_tokens_details.cached_tokens > 0
    assert any("decode" in chunk.to_dict().get("stages", {}) for chunk in chunks)

    raw = client.chat.completions.with_raw_response.create(
        model="helper",
        messages=HELLO,
        max_completion_tokens=3,
        temperature=0.8,
        top_p=0.9,
        n=2,
        seed=1,
        stop=["THE END"],
        logit_bias={"65": 100},
        presence_penalty=0.1,
        frequency_penalty=0.1,
        logprobs=True,
        top_logprobs=2,
        user="me",
        metadata={"team": "ours"},
        store=False,
        service_tier="auto",
        safety_identifier="me",
        prompt_cache_key="ours",
        prediction={"type": "content", "content": "AAA"},
        extra_body={"top_k": 9, "min_p": 0.01, "repetition_penalty": 1.1, "ignore_eos": True},
        extra_headers={"X-Request-Id": "mine-1"},
    )
    assert raw.headers["X-Request-Id"] == "mine-1" and "decode" in raw.headers["Server-Timing"]
    answer = raw.parse()
    assert [choice.message.content for choice in answer.choices] == ["AAA", "AAA"]
    assert len(answer.choices[0].logprobs.content[0].top_logprobs) == 2
    assert answer.system_fingerprint


def json_and_tools(client):
    create = client.chat.completions.create
    schema = {"type": "object", "properties": {"city": {"const": "Oslo"}}, "required": ["city"]}
    schema["additionalProperties"] = False
    form = {"type": "json_schema", "json_schema": {"name": "place", "schema": schema}}
    [choice] = create(model="helper", messages=HELLO, response_format=form).choices
    assert json.loads(choice.message.content) == {"city": "Oslo"}
    form = {"type": "json_object"}
    [choice] = create(model="helper", messages=HELLO, response_format=form, max_tokens=1).choices
    assert choice.message.content.startswith("{")

    tools = [{"type": "function", "function": {"name": "go", "parameters": schema, "strict": True}}]
    named = {"type": "function", "function": {"name": "go"}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named]}}
    offer = {"model": "helper", "messages": HELLO[1:], "tools": tools, "parallel_tool_calls": False}
    for forced in ("required", named, allowed):
        [call] = create(**offer, tool_choice=forced).choices[0].message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == ("go", {"city": "Oslo"})
    assert not create(**offer, tool_choice="none", max_tokens=2).choices[0].message.tool_calls


def complete(client):
    create = client.completions.create
    scored = create(model="helper", prompt=["abc", "xyz"], max_tokens=0, echo=True, logprobs=1)
    assert [choice.text for choice in scored.choices] == ["abc", "xyz"]
    assert scored.choices[0].logprobs.token_logprobs[-1] < 0
    forced = {"logit_bias": {"65": 100}, "extra_body": {"stop_token_ids": [65]}}
    [choice] = create(model="helper", prompt=[3, 7], best_of=1, **forced).choices
    assert (choice.text, choice.finish_reason) == ("", "stop")


def refusal(response):
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return response.status_code, error["code"]


def operate(http):
    route, ask = "/v1/chat/completions", {"messages": HELLO, "max_tokens": 1}
    fruit, long = {"fruit": 1}, {"messages": [{"role": "user", "content": "x" * 2000}]}
    assert refusal(http.post(route, json=ask | {"top_p": 7})) == (400, "invalid_value")
    assert refusal(http.post(route, json={})) == (400, "missing_required_parameter")
    assert refusal(http.post(route, json=ask | fruit)) == (400, "unsupported_parameter")
    assert refusal(http.post(route, json=long)) == (400, "context_length_exceeded")
    assert refusal(http.post(route, json=ask | {"model": "other"})) == (404, "model_not_found")
    assert refusal(http.get("/v1/nothing")) == (404, "unknown_url")
    stranger, elsewhere = {"Authorization": "Bearer no"}, {"Origin": "https://other.example"}
    assert refusal(http.get("/metrics", headers=stranger)) == (401, "invalid_api_key")
    assert refusal(http.post(route, json=ask, headers=elsewhere)) == (403, "origin_not_allowed")
    assert http.post(route, json=ask, headers={"Origin": "https://app.example"}).is_success

    health = http.get("/health").json()
    assert (health["status"], health["replicas"]["decoder"]) == ("ready", 1)
    assert route in http.get("/openapi.json").json()["paths"]
    assert "<html" in http.get("/").text
    metrics = http.get("/metrics").text
    for name in (
        *("time_to_first_token_seconds", "time_between_tokens_seconds", "stage_seconds_total"),
        *("requests_total", "requests_under_way", "sequences", "kv_pages", "preemptions_total"),
        *("prompt_tokens_total", "cached_tokens_total", "generated_tokens_total", "media_total"),
        *("decode_steps_total", "replica_ready", "replicas_lost_total", "failovers_total"),
    ):
        assert f"# TYPE greenroom_{name} " in metrics, name


Path("serve.yaml").write_text("""
served_name: helper
host: 127.0.0.1
media_hosts: ["*.example.com"]
allowed_origins: [https://app.example]
max_queue: 16
drain_seconds: 5
precision: f32
""")
with serving("omni", "--config", "serve.yaml", GREENROOM_API_KEY="secret") as (client, http):
    [model] = client.models.list()
    assert {"image", "audio"} < set(client.models.retrieve(model.id).input_modalities)
    chat(client)
    json_and_tools(client)
    complete(client)
    operate(http)

flags = ["--served-name", "ear", "--api-key", "secret", "--host", "127.0.0.1", "--no-page"]
flags += ["--media-host", "example.com", "--allow-origin", "https://app.example"]
with serving("listener", *flags, "--max-queue", "4", "--drain-seconds", "5") as (client, http):
    create, talk = client.audio.transcriptions.create, {"model": "ear", "file": Path("talk.wav")}
    assert create(**talk, language="en", temperature=0).text == "Hi"
    assert create(**talk, response_format="text").strip() == "Hi"
    assert " --> " in create(**talk, response_format="srt")
    assert create(**talk, response_format="vtt").startswith("WEBVTT")
    timed = create(**talk, response_format="verbose_json", timestamp_granularities=["segment"])
    assert timed.language == "en" and timed.segments[-1].end <= timed.duration
    *deltas, done = create(**talk, stream=True)
    assert "".join(event.delta for event in deltas) == done.text == "Hi"
    assert http.get("/").status_code == 404
