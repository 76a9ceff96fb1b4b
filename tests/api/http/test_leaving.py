"""Clients that hang up, and slow work beside a stream. Events order these, never the clock."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from unittest.mock import AsyncMock

import pytest
from ray.exceptions import TaskCancelledError

from greenroom.pipeline.prompt.media.image.source import Picture
from greenroom.pipeline.prompt.processors.idefics3 import Idefics3Tiling
from greenroom.protocols.endpoints import CHAT, COMPLETIONS
from support.http_server import HELLO, app_over, asking, image_part, png
from support.pipelines import eventually, noise

ENDLESS = {"messages": HELLO, "ignore_eos": True}


def hold(monkeypatch, owner, method):
    """Calls are counted, and wait for the event."""
    calls, go_on, real = [], threading.Event(), getattr(owner, method)

    def held(*arguments, **options):
        calls.append(arguments)
        assert go_on.wait(60)
        return real(*arguments, **options)

    monkeypatch.setattr(owner, method, held)
    return calls, go_on


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "body", "prompts"),
    [
        (CHAT, ENDLESS | {"n": 2}, 1),
        (COMPLETIONS, {"prompt": ["a", "b"], "max_tokens": 99_000, "ignore_eos": True}, 2),
    ],
)
def test_an_answer_stops_when_its_client_leaves(coder, path, body, prompts, stream):
    model, before = coder.model, coder.model.abandoned
    coder.responses.clear()
    with coder.connection(body | {"stream": stream}, path):
        eventually(lambda: model.decoder_state()["running"] == 2)
    eventually(lambda: (path, 499) in coder.responses)
    assert model.abandoned == before + prompts
    eventually(model.is_idle)


def test_so_does_one_that_still_waits_for_the_decoder(coder):
    state = coder.model.decoder_state
    with coder.connection(ENDLESS | {"n": 64}):
        eventually(lambda: state()["running"] == 64)
        with coder.connection(ENDLESS | {"stream": True}):
            eventually(lambda: state()["waiting"] == 1)
        eventually(lambda: state()["waiting"] == 0)
        assert state()["running"] == 64
    eventually(coder.model.is_idle)


def test_no_more_tiles_are_encoded_for_a_client_that_left(vlm, monkeypatch):
    tiles, go_on = hold(monkeypatch, Idefics3Tiling, "_pixels")
    vlm.responses.clear()
    with vlm.connection({"messages": asking(image_part(png(noise(20))))}):
        eventually(lambda: tiles)
    eventually(lambda: (CHAT, 499) in vlm.responses)
    go_on.set()
    vlm.chat(asking(image_part(png(noise(21)))))
    assert len(tiles) == 1 + 5


def test_no_more_pictures_are_decoded_for_it(vlm, monkeypatch):
    decoding, go_on = hold(monkeypatch, Picture, "decode")
    vlm.responses.clear()
    with vlm.connection({"messages": asking(*(image_part(png(noise(n, 9, 9))) for n in range(9)))}):
        eventually(lambda: decoding)
    eventually(lambda: (CHAT, 499) in vlm.responses)
    go_on.set()
    vlm.chat(asking(image_part(png(noise(22)))))
    assert len({picture.digest for [picture] in decoding}) == 1 + 1


def test_a_client_that_leaves_in_its_body_is_no_error(vlm, caplog):
    vlm.responses.clear()
    with vlm.connection(b"{", length=99):
        pass
    eventually(lambda: (CHAT, 499) in vlm.responses)
    assert not caplog.records


def test_nor_is_one_whose_leaving_ray_serve_raises(vlm):
    statuses = []
    app = app_over(vlm.model.driver, on_response=lambda _, s, __: statuses.append(s))
    scope = {"type": "http", "method": "POST", "path": CHAT, "query_string": b"", "headers": []}
    receive = AsyncMock(side_effect=TaskCancelledError())
    vlm.model.run(app(scope | {"client": ("127.0.0.1", 1)}, receive, AsyncMock()))
    assert statuses == [499]


def test_text_is_answered_while_more_pictures_are_decoded_than_there_are_threads(vlm, monkeypatch):
    decoding, go_on = hold(monkeypatch, Picture, "decode")
    pictures = [asking(image_part(png(noise(100 + n)), detail="low")) for n in range(40)]
    with ThreadPoolExecutor(len(pictures)) as clients, ExitStack() as stack:
        stack.callback(go_on.set)
        answers = clients.map(vlm.chat, pictures)
        eventually(lambda: len(decoding) >= 2)
        for _ in range(5):
            assert list(vlm.chat(stream=True))[-1].choices[0].finish_reason
    assert len(list(answers)) == len(pictures)
