"""Half a character in a JSON body stands for U+FFFD."""

import asyncio
import json
import random

from starlette.requests import Request

from greenroom.protocols.endpoints import CHAT
from greenroom.serve.http import bodies

PIECES = [
    r"\ud83d",
    r"\uDBFF",
    r"\ude00",
    r"\uDC00",
    r"\\",
    r"\n",
    r"\ud7ff",
    "ud83d",
    "ude00",
    "é",
]


def read(body):
    async def receive():
        return {"type": "http.request", "body": body}

    return asyncio.run(bodies.read_json(Request({"type": "http"}, receive)))


def test_any_string_is_read_as_a_utf16_decoder_would():
    draw = random.Random(0)
    for _ in range(500):
        text = f'"{"".join(draw.choices(PIECES, k=draw.randrange(7)))}"'
        clean = json.loads(text).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        assert read(f"{{{text}: [{text}]}}".encode()) == {clean: [clean]}, text


def test_a_message_that_javascript_has_cut_is_answered(coder):
    for content in ("Good morning \ud83d", "Good morning \ufffd"):
        body = json.dumps({"messages": [{"role": "user", "content": content}], "max_tokens": 1})
        assert coder.http.post(CHAT, content=body).status_code == 200
    cut, clean = coder.model.requests[-2:]
    assert cut.prompt.input_ids == clean.prompt.input_ids


def test_their_number_is_limited(coder):
    body = json.dumps({"user": "\ud83d" * (bodies.MAX_HALF_CHARACTERS + 1)})
    assert coder.http.post(CHAT, content=body).status_code == 413
