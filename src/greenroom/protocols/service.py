"""A model behind every endpoint, for any door that has a URL and a body."""

import asyncio
import time
from typing import cast

from greenroom.actors.driver.driver import Driver
from greenroom.actors.driver.trace import Trace
from greenroom.actors.driver.transcriber import Transcriber
from greenroom.pipeline.options import usable_cores
from greenroom.protocols.allocator import return_large_blocks
from greenroom.protocols.endpoints import CHAT, COMPLETIONS, ENDPOINTS
from greenroom.protocols.errors import ApiError, Json
from greenroom.protocols.exchange import Context, Exchange, MediaLoader
from greenroom.protocols.openai.transcriptions import UPLOADS, Transcription, TranscriptionBody
from greenroom.protocols.parameters import unsupported


class Service:
    """Lives on the event loop of its open driver. `name` is for requests that give none."""

    def __init__(
        self, driver: Driver, name: str | None, load_media: MediaLoader | None = None
    ) -> None:
        return_large_blocks()
        self._driver = driver
        self._name = name
        self._load_media = load_media
        self._transcriber = Transcriber(driver)
        self._created = int(time.time())
        # Fewer than the event loop has threads, so that pictures never keep a text waiting.
        self._heavy_turns = asyncio.Semaphore(min(16, max(2, usable_cores() // 2)))

    async def respond(self, url: str, body: object, trace: Trace | None = None) -> tuple[int, Json]:
        """The status and the body of the whole answer, or of the error."""
        try:
            if url not in (CHAT, COMPLETIONS):
                raise ApiError(404, f"the URL must be {CHAT} or {COMPLETIONS}", code="unknown_url")
            exchange = self.begin(url, body, trace or Trace())
            if exchange.streams:
                raise unsupported("stream", "here, it")
            return 200, cast(Json, await exchange.whole())
        except Exception as error:
            refusal = ApiError.of(error)
            return refusal.status, refusal.body

    def begin(self, url: str, body: object, trace: Trace) -> Exchange:
        """At one of the `ENDPOINTS`."""
        endpoint = ENDPOINTS[url]
        given = endpoint.body.read(body)
        if given.stream and not endpoint.can_stream:
            raise unsupported("stream", "here, it")
        return endpoint.exchange(self._context(given.model, trace), given)

    def transcription(self, url: str, form: object, trace: Trace) -> Transcription:
        """At one of the `UPLOADS`."""
        return Transcription(self._transcriber, TranscriptionBody.read(form), UPLOADS[url], trace)

    def model(self, name: str | None = None) -> Json:
        modalities = {component.modality for component in self._driver.spec.order}
        modalities |= {"video"} if self._driver.builder.takes_video() else set()
        takes_text = self._driver.builder.templates.default is not None or "audio" not in modalities
        return {
            "id": self._named(name),
            "object": "model",
            "created": self._created,
            "owned_by": "greenroom",
            "max_model_len": self._driver.builder.room.tokens,
            "input_modalities": ["text"] * takes_text + sorted(filter(None, modalities)),
        }

    def tokenizer_info(self, name: str | None) -> Json:
        """As vLLM gives it."""
        templates = self._context(name, Trace()).builder.templates
        return {**templates.tokens, "chat_template": templates.default and templates.default.source}

    def _context(self, name: str | None, trace: Trace) -> Context:
        return Context(self._driver, self._named(name), trace, self._load_media, self._heavy_turns)

    def _named(self, asked: str | None) -> str:
        return asked or self._name or self._driver.spec.folder.name
