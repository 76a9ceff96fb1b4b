"""The HTTP application under uvicorn on loopback, over a pipeline in this process."""

import asyncio
import base64
import io
import json
import shutil
import socket
import threading
from contextlib import aclosing, contextmanager
from dataclasses import replace
from functools import cached_property

import anthropic
import httpx2
import openai
import uvicorn
from PIL import Image

from greenroom.actors.replicas.local import local_driver
from greenroom.opening import open_package
from greenroom.pipeline.convert import convert
from greenroom.pipeline.options import EngineOptions
from greenroom.serve.config import ModelConfig
from greenroom.serve.http.catalog import Catalog
from greenroom.serve.http.routes import create_app
from greenroom.serve.settings import HttpSettings
from support.checkpoints import LLAMA_TEMPLATE, SPECIAL_TOKENS, TOKEN_IDS, write_llama
from support.pipelines import eventually

NAME = "org/tiny"
HELLO = [{"role": "user", "content": "Hello"}]

# These take the places of the tiny tokenizer's last special tokens.
_EXTRAS = [
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "<|fim_prefix|>",
    "<|fim_suffix|>",
    "<|fim_middle|>",
]
_REPLACED = dict(zip(_EXTRAS, SPECIAL_TOKENS[-len(_EXTRAS) :], strict=True))
IDS = TOKEN_IDS | {extra: TOKEN_IDS[spare] for extra, spare in _REPLACED.items()}

_TOOL_TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function | tojson }}{% endfor %}"
    "{% for turn in messages %}{% for call in turn.tool_calls %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}{% endfor %}"
) + LLAMA_TEMPLATE


# Thinking is on unless it is turned off, and then the prompt closes the thought, as Qwen3's does.
_THINKING_TEMPLATE = (
    "{{ reasoning_effort }}{% for turn in messages %}{{ turn.reasoning_content }}{% endfor %}"
    f"{_TOOL_TEMPLATE}"
    "{{ '<think>\n\n</think>\n\n' if add_generation_prompt and enable_thinking is false }}"
)


def write_thinker(coder, folder):
    shutil.copytree(coder, folder, dirs_exist_ok=True)
    (folder / "chat_template.jinja").write_text(_THINKING_TEMPLATE)
    return folder


def write_coder(folder):
    """A package with a long context, a template for tools, and fill-in-the-middle tokens."""
    checkpoint = write_llama(folder / "checkpoint", max_position_embeddings=100_000)
    tokenizer, settings = checkpoint / "tokenizer.json", checkpoint / "tokenizer_config.json"
    for extra, spare in _REPLACED.items():
        tokenizer.write_text(tokenizer.read_text().replace(spare, extra))
    config = json.loads(settings.read_text()) | {"chat_template": _TOOL_TEMPLATE}
    settings.write_text(json.dumps(config))
    convert(checkpoint, folder / "coder", "coder")
    return folder / "coder"


class Model:
    """An open driver on a thread of its own, which tells what it was asked."""

    def __init__(self, package, **engine):
        self.package = package
        self.requests = []
        self.abandoned = 0  # streams that were closed before their end
        self._script = None
        self.loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self._thread.start()
        options = EngineOptions(device="cpu", precision="f32", threads=1, **engine)
        self.driver = local_driver(open_package(package, options), options)
        self.run(self.driver.open())
        self._serve, self.driver.serve = self.driver.serve, self._watched

    def run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result(timeout=120)

    def close(self):
        self.run(self.driver.close())
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join()
        self.loop.close()

    def decoder_state(self):
        [member] = self.driver.pools["decoder"].members
        return self.run(member.check())

    def is_idle(self):
        state = self.decoder_state()
        return state["running"] == state["waiting"] == state["pages_held"] == 0

    @contextmanager
    def saying(self, *parts):
        """Holds every answer to these texts and special tokens."""
        rules = (f"<[{IDS[p]}]>" if len(p) > 4 and p in IDS else json.dumps(p) for p in parts)
        self._script = f'start: {" ".join(rules)}\n%llguidance {{"no_forcing": true}}'
        try:
            yield
        finally:
            self._script = None

    async def _watched(self, prepare, *arguments, **options):
        def prepare_and_note():
            self.requests.append(request := prepare())
            script = {"grammar": self._script} if self._script else {}
            return replace(request, choices=[c.model_copy(update=script) for c in request.choices])

        try:
            async with aclosing(self._serve(prepare_and_note, *arguments, **options)) as pieces:
                async for piece in pieces:
                    yield piece
        except (GeneratorExit, asyncio.CancelledError):
            self.abandoned += 1
            raise


class Server:
    def __init__(self, model, port, key):
        self.model = model
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        self.responses = []  # the route and the status of each
        self.http = httpx2.Client(base_url=self.url, timeout=120, trust_env=False)
        self.openai = openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=key or "none", max_retries=0, http_client=self.http
        )

    @cached_property
    def anthropic(self):
        key = self.openai.api_key
        return anthropic.Anthropic(
            base_url=self.url, api_key=key, max_retries=0, http_client=self.http
        )

    def last_prompt(self):
        ids = self.model.requests[-1].prompt.input_ids
        return self.model.driver.builder.tokenizer.compiled.decode(ids, skip_special_tokens=False)

    def chat(self, messages=HELLO, **parameters):
        parameters = {"max_tokens": 8, "temperature": 0} | parameters
        return self.openai.chat.completions.create(model=NAME, messages=messages, **parameters)

    def complete(self, prompt, **parameters):
        parameters = {"temperature": 0} | parameters
        return self.openai.completions.create(model=NAME, prompt=prompt, **parameters)

    @contextmanager
    def connection(self, body, path="/v1/chat/completions", length=None):
        """A request whose client reads nothing, and hangs up at the end."""
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        size = length or len(content)
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {size}\r\n\r\n"
        with socket.create_connection(("127.0.0.1", self.port), timeout=120) as connection:
            connection.sendall(head.encode() + content)
            yield connection


def app_over(driver, *, health=None, metrics=None, on_response=None, max_queue=512, **settings):
    """The application of one open driver, which clients call NAME."""
    config = ModelConfig(model=NAME, served_name=NAME, max_queue=max_queue, engine=driver._options)
    settings = HttpSettings(**settings)
    catalog = Catalog([config], settings)
    catalog.only.serve(driver)
    return create_app(catalog, settings, health=health, metrics=metrics, on_response=on_response)


@contextmanager
def serving(model, **settings):
    with socket.socket(proto=socket.IPPROTO_TCP) as listener:  # or asyncio leaves Nagle on
        listener.bind(("127.0.0.1", 0))
        server = Server(model, listener.getsockname()[1], settings.get("api_key"))
        app = app_over(
            model.driver,
            on_response=lambda route, status, _: server.responses.append((route, status)),
            **settings,
        )
        config = uvicorn.Config(app, log_config=None, ws="none", timeout_graceful_shutdown=30)
        running = uvicorn.Server(config)
        done = asyncio.run_coroutine_threadsafe(running.serve([listener]), model.loop)
        eventually(lambda: running.started)
        try:
            with server.http:
                yield server
        finally:
            running.should_exit = True
            done.result(timeout=120)


def png(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


def image_part(source, **more):
    """Of a file's bytes, or of a URL."""
    if isinstance(source, bytes):
        source = f"data:image/png;base64,{base64.b64encode(source).decode()}"
    return {"type": "image_url", "image_url": {"url": source, **more}}


def asking(*parts):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "What is it?"}]}]
