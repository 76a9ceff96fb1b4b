"""One client's requests leave nothing in the caches that another can find."""

import httpx2
import pytest

from greenroom.protocols.endpoints import CHAT, COMPLETIONS, MESSAGES, RESPONSES
from support import recordings
from support.http_server import NAME, app_over, asking, image_part, png
from support.pipelines import noise, token_ids

OTHERS = [
    {"peer": "192.0.2.8"},
    {"headers": {"x-forwarded-for": "192.0.2.7"}},
    {"headers": {"authorization": "Bearer other"}},
    {"headers": {"x-api-key": "another"}},
    *({name: "other"} for name in ("user", "safety_identifier", "prompt_cache_key", "cache_salt")),
]


@pytest.fixture(scope="module")
def apps(vlm):
    """By whether they share."""
    return [app_over(vlm.model.driver, allow_anyone=True, share_cache=s) for s in (0, 1)]


@pytest.fixture
def found(vlm, apps):
    """The tokens and the pictures that a request finds cached. No socket is used."""

    async def post(path, *, shares=False, peer="192.0.2.7", headers=None, **body):
        encodings = vlm.model.driver.encodings
        transport, hits = (
            httpx2.ASGITransport(apps[shares], client=peer and (peer, 1)),
            encodings.hits,
        )
        async with httpx2.AsyncClient(transport=transport, base_url="http://it") as client:
            body["max_output_tokens" if path == RESPONSES else "max_tokens"] = 1
            response = await client.post(path, json=body, headers=headers)
        usage = response.json()["usage"]
        details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
        cached = details["cached_tokens"] if details else usage["cache_read_input_tokens"]
        return cached, encodings.hits - hits

    return lambda *path, **given: vlm.model.run(post(*path, **given))


def test_a_prefix_is_found_only_by_its_sender(found):
    prompt = token_ids(1, 70)
    for expected in (0, 64):
        for sender in [{}, *OTHERS]:
            assert found(COMPLETIONS, prompt=prompt, **sender) == (expected, 0), sender


@pytest.mark.parametrize(("path", "key"), [(MESSAGES, "messages"), (RESPONSES, "input")])
def test_in_every_protocol(found, path, key):
    body = {key: [{"role": "user", "content": path * 6}]}
    senders = [{}, {"peer": "192.0.2.8"}, {"metadata": {"user_id": "other"}}, {}]
    assert [found(path, **body, **sender)[0] > 0 for sender in senders] == [False] * 3 + [True]


def test_so_is_a_picture(found):
    messages = asking(image_part(png(noise(40))))
    for sender in [{}, *OTHERS]:
        assert found(CHAT, messages=messages, **sender) == (0, 0), sender
    assert all(found(CHAT, messages=messages))


def test_and_a_recording(whisper):
    def misses(user):
        before, english = (
            whisper.model.driver.encodings.misses,
            recordings.REFERENCES / "english.wav",
        )
        whisper.openai.audio.transcriptions.create(
            model=NAME, file=english, language="en", extra_body={"user": user}
        )
        return whisper.model.driver.encodings.misses - before

    assert [misses("one"), misses("other"), misses("one")] == [1, 1, 0]


def test_a_client_of_unknown_address_must_name_itself(found):
    senders = [{}, {}, {"user": "me"}, {"user": "me"}]
    counts = [found(COMPLETIONS, prompt=token_ids(2, 70), peer=None, **s)[0] for s in senders]
    assert counts == [0, 0, 0, 64]


def test_an_operator_may_let_all_share(found):
    prompt = token_ids(3, 70)
    counts = [found(COMPLETIONS, prompt=prompt, shares=True, **s)[0] for s in [{}, *OTHERS]]
    assert counts == [0] + [64] * len(OTHERS)
