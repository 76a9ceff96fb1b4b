"""Clients that stall or trickle give up their places."""

import asyncio
import socket
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import pytest

from greenroom.pipeline.results import Piece
from greenroom.protocols.endpoints import CHAT
from greenroom.serve.http import pace
from support.http_server import HELLO, serving
from support.pipelines import eventually


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(pace, "MAX_SILENT_SECONDS", 0.2)


def test_a_body_that_stalls(coder, impatient):
    with coder.connection(b"{", length=2) as connection:
        assert connection.recv(99).startswith(b"HTTP/1.1 408")


def test_a_body_that_trickles(coder, impatient):
    coder.responses.clear()
    with coder.connection(b"{", length=10**6) as connection:
        eventually(lambda: connection.send(b" ") and (CHAT, 408) in coder.responses, seconds=20)


@pytest.mark.parametrize("stream", [False, True])
def test_readers_that_stall(coder, impatient, monkeypatch, stream):
    real = coder.model.driver.serve

    async def more_than_sockets_hold(*arguments):
        yield Piece(text="la " * 4_000_000)
        async for piece in real(*arguments):
            yield piece

    with serving(coder.model, max_queue=2) as server, ExitStack() as stack:
        with monkeypatch.context() as patch:
            patch.setattr(coder.model.driver, "serve", more_than_sockets_hold)
            body = {"messages": HELLO, "max_tokens": 2, "stream": stream}
            for _ in range(2):
                stack.enter_context(server.connection(body))
            eventually(lambda: server.responses == [(CHAT, 408)] * 2, seconds=20)
        assert server.chat().choices
        eventually(coder.model.is_idle)


@pytest.mark.parametrize(("bytes_a_second", "is_cut_off"), [(8000, True), (8200, False)])
def test_a_slow_reader_gets_all_unless_it_trickles(monkeypatch, bytes_a_second, is_cut_off):
    clock, body, read = SimpleNamespace(now=0), bytes(range(256)) * 100_000, []
    monkeypatch.setattr(pace, "time", SimpleNamespace(monotonic=lambda: clock.now))

    async def send(message):
        read.append(message["body"])
        clock.now += len(message["body"]) / bytes_a_second
        await asyncio.sleep(0)

    with suppress(TimeoutError):
        asyncio.run(pace.Patience().deliver({"body": body}, send))
    assert (b"".join(read) != body) == is_cut_off


@pytest.mark.skipif(not hasattr(socket, "TCP_USER_TIMEOUT"), reason="needs Linux")
def test_a_connection_that_nobody_reads_is_dropped(impatient):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        pace.stall_limiter()(SimpleNamespace(servers=[SimpleNamespace(sockets=[listener])]))
        with socket.create_connection(listener.getsockname()), listener.accept()[0] as ours:
            ours.settimeout(20)
            with pytest.raises(TimeoutError, match="Connection timed out"):
                ours.sendall(bytes(50 << 20))
