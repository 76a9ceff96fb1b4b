"""The key, pages on other origins, and the media that a request may name."""

import gzip
import threading
from contextlib import contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import httpx2
import openai
import pytest

from greenroom import InputError
from greenroom.protocols.endpoints import CHAT
from greenroom.serve.http import fetcher
from support.http_server import HELLO, app_over, asking, image_part, png, serving
from support.pipelines import PICTURES, noise

PICTURE = png(noise(0))
BODY = {"messages": HELLO, "max_tokens": 1}


async def metrics():
    return b"answers 1\n"


async def starting():
    return False, {"status": "starting"}


def test_a_key_guards_all_but_the_page_and_health(vlm):
    with serving(vlm.model, api_key="sesame", metrics=metrics, health=starting) as server:
        assert server.chat().choices
        with pytest.raises(openai.AuthenticationError) as refusal:
            server.openai.with_options(api_key="sesam").models.list()
        assert refusal.value.code == "invalid_api_key"
        assert server.http.post(CHAT, json=BODY).headers["www-authenticate"] == "Bearer"

        statuses = {"/": 200, "/page/page.js": 200, "/health": 503, "/openapi.json": 200}
        statuses |= dict.fromkeys(["/metrics", "/v1/models", "/%76%31/models", "/other"], 401)
        assert {path: server.http.get(path).status_code for path in statuses} == statuses
        scraped = server.http.get("/metrics", headers={"authorization": "bearer sesame"})
        assert scraped.text == "answers 1\n"


def test_the_page_can_be_turned_off(vlm):
    with serving(vlm.model, page=False) as server:
        assert {server.http.get(path).status_code for path in ("/", "/page/page.js")} == {404}


def test_a_requests_id_comes_back_if_it_is_tame(vlm):
    def sent_back(given):
        return vlm.http.get("/v1/models", headers={"x-request-id": given}).headers["x-request-id"]

    assert sent_back("job-7.a_b") == "job-7.a_b"
    assert sent_back("a b").isalnum()


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"origin": "https://elsewhere.test"}, 403),
        ({"origin": "null"}, 403),
        ({"origin": "http://localhost:1", "host": "localhost:2"}, 403),
        ({"origin": "http://rebound.test", "host": "rebound.test"}, 403),
        ({"host": "localhost.rebound.test"}, 403),
        ({"origin": "http://localhost:2", "host": "localhost:2"}, 200),
        ({"host": "[::1]:8000"}, 200),
        ({"origin": "https://proxy.test", "sec-fetch-site": "same-origin"}, 200),
    ],
)
def test_only_the_servers_own_page_may_call(vlm, headers, status):
    response = vlm.http.post(CHAT, json=BODY, headers=headers)
    assert response.status_code == status
    assert "access-control-allow-origin" not in response.headers


@pytest.mark.parametrize(
    "setting",
    [{"allow_anyone": True}, {"api_key": "k"}, {"allowed_origins": ["https://named.test"]}],
)
def test_a_server_that_is_meant_for_others_answers_to_its_name(vlm, setting):
    with serving(vlm.model, **setting) as server:
        assert server.chat(extra_headers={"host": "named.test"}).choices


def status_for(model, peer, path, *, at="192.0.2.1", headers=None, **settings):
    """Of a request with `Host: localhost` from `peer` to our address `at`. No socket is used."""
    app = app_over(model.driver, **settings)

    async def get():
        transport = httpx2.ASGITransport(app, client=peer and (peer, 1))
        async with httpx2.AsyncClient(transport=transport) as client:
            given = {"host": "localhost"} | (headers or {})
            return (await client.get(f"http://{at}{path}", headers=given)).status_code

    return model.run(get())


@pytest.mark.parametrize("peer", ["192.0.2.7", "2001:db8::7", "::ffff:192.0.2.7", None])
def test_another_machine_needs_a_key_or_an_open_server_but_may_probe(vlm, peer):
    status = partial(status_for, vlm.model, peer)
    assert status("/v1/models") == status("/") == 403
    assert status("/health", headers={"host": "192.0.2.1:8000"}) == 200
    assert status("/v1/models", allow_anyone=True) == 200
    assert status("/v1/models", api_key="k", headers={"authorization": "Bearer k"}) == 200


@pytest.mark.parametrize("peer", ["127.0.0.1", "127.8.8.8", "::1", "::ffff:127.0.0.1"])
def test_loopback_is_served_unless_a_header_from_the_network_claims_it(vlm, peer):
    status, claim = partial(status_for, vlm.model, peer, "/v1/models"), {"x-forwarded-for": peer}
    assert [status(), status(headers=claim, at="[::1]"), status(headers=claim)] == [200, 200, 403]


def test_a_proxy_on_loopback_does_not_make_its_clients_local(vlm):
    response = vlm.http.get("/v1/models", headers={"x-forwarded-for": "127.0.0.1, 192.0.2.7"})
    assert response.json()["error"]["code"] == "address_not_allowed"


def test_an_allowed_origin_may_call_and_read_errors(vlm):
    origin = {"origin": "http://app.test:3000"}
    with serving(vlm.model, allowed_origins=["http://App.test:3000/"], api_key="k") as server:
        asks = {
            "access-control-request-method": "POST",
            "access-control-request-headers": "authorization",
        }
        responses = [
            server.http.options(CHAT, headers=origin | asks),
            server.http.post(CHAT, json=BODY, headers=origin | {"authorization": "Bearer k"}),
            server.http.post(CHAT, json=BODY, headers=origin),
        ]
    assert [response.status_code for response in responses] == [200, 200, 401]
    assert {r.headers["access-control-allow-origin"] for r in responses} == {origin["origin"]}


class _Files(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        _, kind, rest = f"{self.path}/".split("/", 2)
        status, headers, body = {
            "picture": (200, {}, PICTURE),
            "to": (302, {"location": unquote(rest[:-1])}, b""),
            "loop": (307, {"location": "/loop"}, b""),
            "packed": (200, {"content-encoding": "gzip"}, gzip.compress(bytes(99_999))),
            "short": (200, {"content-length": "9999"}, b"1"),
        }.get(kind, (404, {}, b"private"))
        self.send_response(status)
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def file_server():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Files) as server:
        server.asked, server.host = [], f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture(scope="module")
def hosts(vlm):
    """A server, a host that it may fetch from, and one that it may not."""
    with (
        file_server() as listed,
        file_server() as other,
        serving(vlm.model, media_hosts=[listed.host]) as server,
    ):
        yield server, listed, other


def test_by_default_nothing_is_fetched(vlm, hosts):
    _, _, other = hosts
    with pytest.raises(openai.BadRequestError, match="--media-host"):
        vlm.chat(asking(image_part(f"http://{other.host}/picture")))
    assert not other.asked


@pytest.mark.parametrize("path", ["/picture", "/to/%2Fpicture"])
def test_a_picture_on_a_listed_host_is_seen(hosts, path):
    server, listed, _ = hosts
    server.chat(asking(image_part(PICTURE)))
    server.chat(asking(image_part(f"http://{listed.host}{path}")))
    sent, fetched = server.model.requests[-2:]
    assert sent.prompt.content_hashes() == fetched.prompt.content_hashes()


@pytest.mark.parametrize(
    ("url", "problem"),
    [
        ("{file}", "no files are read"),
        ("file://{file}", "no files are read"),
        ("http://{listed}/to/file://{file}", "no files are read"),
        ("http://{other}/picture", "fetches nothing from"),
        ("http://{listed}@{other}/picture", "fetches nothing from"),
        ("http://{other}#@{listed}/picture", "fetches nothing from"),
        ("http://{listed}/to/http://{other}/picture", "fetches nothing from"),
        ("http://{listed}/loop", "redirects more than 5 times"),
        ("http://{listed}/missing", "status 404"),
        ("http://{listed}/packed", "larger than the limit"),
        ("http://{listed}/short", "could not be fetched"),
        ("http://[{listed}", "not valid"),
    ],
)
def test_no_file_and_no_other_host_is_reached(hosts, monkeypatch, url, problem):
    server, listed, other = hosts
    monkeypatch.setattr(fetcher, "MAX_FETCHED_BYTES", 50_000)
    url = url.format(file=PICTURES / "invoice.png", listed=listed.host, other=other.host)
    with pytest.raises(openai.BadRequestError, match=problem):
        server.chat(asking(image_part(url)))
    assert not other.asked


def test_a_wildcard_covers_subdomains_only():
    check = fetcher.Fetcher(["*.cdn.test", "one.test:443"]).checked
    for url in ("https://a.cdn.test/x", "http://A.b.CDN.test:81", "https://one.test"):
        check(fetcher.URL(url))
    for url in ("https://cdn.test", "https://acdn.test", "https://a.cdn.test.x", "http://one.test"):
        with pytest.raises(InputError, match="fetches nothing"):
            check(fetcher.URL(url))
