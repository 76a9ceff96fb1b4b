"""The Python API: `load`, and the pipeline that it returns."""

import asyncio
import atexit
import os
import queue
import sys
import threading
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, aclosing, closing, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypeAlias, TypeVar, Unpack, overload

from greenroom.actors.driver.event_loop import EventLoop
from greenroom.actors.driver.transcriber import Transcriber
from greenroom.actors.replicas.local import local_driver
from greenroom.pipeline.errors import GreenroomError, InputError, ModelError
from greenroom.pipeline.options import (
    Backend,
    Device,
    EngineOptions,
    KvPrecision,
    Precision,
    Speculation,
)
from greenroom.pipeline.package.adapter import UNNAMED
from greenroom.pipeline.package.drafts import with_draft
from greenroom.pipeline.package.reader import read_package
from greenroom.pipeline.package.spec import PipelineSpec
from greenroom.pipeline.prompt.builder import PromptBuilder
from greenroom.pipeline.prompt.media.preprocessor import Preprocessor
from greenroom.pipeline.prompt.media.sounds import AudioSource, Sound
from greenroom.pipeline.prompt.room import Room, is_too_long
from greenroom.pipeline.request import Conversation, RequestOptions, build_request
from greenroom.pipeline.results import Piece, Result
from greenroom.pipeline.speech.options import SpeechOptions, TranscriptionOptions
from greenroom.pipeline.speech.transcript import Transcript, TranscriptPiece
from greenroom.pipeline.store.store import is_adapter, is_stored, locate, locate_adapter

if TYPE_CHECKING:
    from greenroom.cluster.actors import Actors

T = TypeVar("T")
Delivery: TypeAlias = T | BaseException | None  # None ends a stream


def load(
    model: str | os.PathLike[str],
    *,
    backend: Backend | None = None,
    device: Device | None = None,
    precision: Precision | None = None,
    kv_precision: KvPrecision | None = None,
    capture: bool | None = None,
    route_steps: bool | None = None,
    in_process: bool | None = None,
    threads: int | None = None,
    address: str | None = None,
    revision: str | None = None,
    variant: str | None = None,
    max_context: int | None = None,
    kv_pages: int | None = None,
    prefill_chunk: int | None = None,
    cache: bool | None = None,
    speculate: Speculation | None = None,
    draft: str | os.PathLike[str] | None = None,
    adapters: Mapping[str, str | os.PathLike[str]] | None = None,
    stages: int | None = None,
    decoders: int | None = None,
    encoders: int | None = None,
    stuck_seconds: float | None = None,
    config: str | os.PathLike[str] | None = None,
    preprocessor: Preprocessor | None = None,
) -> "Pipeline":
    """Start a model, given its Hugging Face name or its folder, pulling it if need be.

    An option left at None takes its value from the `config` file, or else its default.
    """
    given = {name: value for name, value in locals().items() if name in EngineOptions.model_fields}
    options = EngineOptions.resolve(config, **given)
    if preprocessor is not None and not callable(preprocessor):
        raise InputError("preprocessor must be a function")
    return Pipeline(open_package(model, options), options, preprocessor)


def open_package(model: str | os.PathLike[str], options: EngineOptions) -> PipelineSpec:
    shows_progress = sys.stderr is not None and sys.stderr.isatty()
    find = partial(locate, variant=options.variant, progress=shows_progress)
    adapters = {name: locate_adapter(source) for name, source in options.adapters.items()}
    if is_adapter(folder := find(model, options.revision)):
        from greenroom.pipeline.adapters.loading import base_of

        adapters[UNNAMED], folder = folder, base_of(folder, find)
    try:
        spec = read_package(folder, options.variant)
    except ModelError as error:
        if is_stored(folder):
            raise ModelError(f"{error}; `greenroom pull` converts the model again") from None
        raise
    if unknown := sorted(options.components.keys() - spec.components.keys()):
        known = ", ".join(spec.components)
        raise InputError(f"the config names the component {unknown[0]!r}; there are: {known}")
    if adapters:
        from greenroom.pipeline.adapters.loading import with_adapters

        if options.for_component(spec.decoder_name).backend == "ort":
            raise InputError("adapters need the native back end, and the backend is ort")
        spec = with_adapters(spec, adapters)
    if options.draft:
        return with_draft(spec, open_package(options.draft, EngineOptions()))
    return spec


def check_request(
    spec: PipelineSpec,
    options: EngineOptions,
    prompt: Conversation | None,
    given: Mapping[str, Any],
) -> None:
    """Raise what can be known to be wrong with a request before any actor starts."""
    builder, context = PromptBuilder(spec), min(spec.context, options.max_context or spec.context)
    builder.room = Room(context, context)
    builder.room.check(len(build_request(spec, builder, prompt, given).prompt.input_ids))


def leaves_room(pipe: "Pipeline", prompt: Conversation, given: Mapping[str, Any]) -> bool:
    """Whether a whole answer is likely to fit after the prompt."""
    spec, builder = pipe._driver.spec, pipe._driver.builder
    try:
        request = build_request(spec, builder, prompt, given)
    except InputError as error:
        if is_too_long(error):
            return False
        raise
    answer = builder.room.for_answer(request.choices[0].max_tokens)
    return len(request.prompt.input_ids) + answer <= builder.room.tokens


class Pipeline:
    """A running model, from `load`. Any threads and event loops may call it at once."""

    def __init__(
        self, spec: PipelineSpec, options: EngineOptions, preprocessor: Preprocessor | None = None
    ) -> None:
        self._lock = threading.Lock()
        self._is_closed = False
        self._process = os.getpid()
        self._options = options
        self._preprocessor = preprocessor
        with ExitStack() as stack:
            self._actors = None if options.in_process else _start_actors(spec, options, stack)
            self._loop = stack.enter_context(closing(EventLoop()))
            self._driver = (
                self._actors.driver(preprocessor=preprocessor)
                if self._actors
                else local_driver(spec, options, preprocessor=preprocessor)
            )
            self._transcriber = Transcriber(self._driver)
            stack.callback(lambda: self._loop.run(self._driver.close()))
            stack.callback(self._loop.cancel_all)
            self._loop.run(self._driver.open())
            self._resources = stack.pop_all()
        atexit.register(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop the actors, and the embedded Ray if no other pipeline uses it."""
        if os.getpid() != self._process:
            return
        with self._lock:
            self._is_closed, resources = True, self._resources.pop_all()
        atexit.unregister(self.close)
        resources.close()

    @overload
    def generate(
        self,
        prompt: Conversation | None = None,
        *,
        n: None = None,
        **options: Unpack[RequestOptions],
    ) -> Result: ...

    @overload
    def generate(
        self, prompt: Conversation | None = None, *, n: int, **options: Unpack[RequestOptions]
    ) -> list[Result]: ...

    def generate(
        self,
        prompt: Conversation | None = None,
        *,
        n: int | None = None,
        **options: Unpack[RequestOptions],
    ) -> Result | list[Result]:
        """Answer a text, a list of chat messages, or `input_ids`. With `n`, a list of n answers."""
        return _results(self._relay(self._unwatched(prompt, {**options, "n": n})), n)

    @overload
    async def agenerate(
        self,
        prompt: Conversation | None = None,
        *,
        n: None = None,
        **options: Unpack[RequestOptions],
    ) -> Result: ...

    @overload
    async def agenerate(
        self, prompt: Conversation | None = None, *, n: int, **options: Unpack[RequestOptions]
    ) -> list[Result]: ...

    async def agenerate(
        self,
        prompt: Conversation | None = None,
        *,
        n: int | None = None,
        **options: Unpack[RequestOptions],
    ) -> Result | list[Result]:
        pieces = self._arelay(self._unwatched(prompt, {**options, "n": n}))
        return _results([piece async for piece in pieces], n)

    def stream(
        self,
        prompt: Conversation | None = None,
        *,
        n: int | None = None,
        **options: Unpack[RequestOptions],
    ) -> Generator[Piece]:
        """The answer as it comes. Closing the stream cancels the request."""
        return self._relay(self._driver.stream(prompt, {**options, "n": n}))

    def astream(
        self,
        prompt: Conversation | None = None,
        *,
        n: int | None = None,
        **options: Unpack[RequestOptions],
    ) -> AsyncGenerator[Piece]:
        return self._arelay(self._driver.stream(prompt, {**options, "n": n}))

    def transcribe(self, audio: AudioSource, **options: Unpack[TranscriptionOptions]) -> Transcript:
        """What is said in a recording of any length. Without a `language`, it is detected.

        `timestamps` divides a short recording into timed segments, as a long one always is.
        `word_timestamps` gives each segment its `words`, and `subtitles` its `cues`.
        """
        pieces = self.stream_transcript(audio, **options)
        [result] = [piece.result for piece in pieces if piece.result]
        return result

    async def atranscribe(
        self, audio: AudioSource, **options: Unpack[TranscriptionOptions]
    ) -> Transcript:
        pieces = self._transcriber.stream(audio, SpeechOptions.of(options))
        [result] = [piece.result async for piece in self._arelay(pieces) if piece.result]
        return result

    def stream_transcript(
        self, audio: AudioSource | Sound, **options: Unpack[TranscriptionOptions]
    ) -> Generator[TranscriptPiece]:
        """The segments as they come. Closing the stream ends the work."""
        return self._relay(self._transcriber.stream(audio, SpeechOptions.of(options)))

    def _unwatched(
        self, prompt: Conversation | None, options: Mapping[str, Any]
    ) -> AsyncGenerator[Piece]:
        """Each message takes time from the decoder, and this caller wants only the last."""
        return self._driver.stream(prompt, options, flush_seconds=1)

    def _relay(self, pieces: AsyncGenerator[T]) -> Generator[T]:
        """From the driver's event loop to the caller's thread."""
        inbox: queue.SimpleQueue[Delivery[T]] = queue.SimpleQueue()
        request = self._start(pieces, inbox.put)
        try:
            while piece := _opened(inbox.get()):
                yield piece
        finally:
            request.cancel()
            del request  # see `_opened`

    async def _arelay(self, pieces: AsyncGenerator[T]) -> AsyncGenerator[T]:
        """From the driver's event loop to the caller's."""
        inbox: asyncio.Queue[Delivery[T]] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def deliver(delivery: Delivery[T]) -> None:
            with suppress(RuntimeError):  # the caller's loop has closed
                loop.call_soon_threadsafe(inbox.put_nowait, delivery)

        request = self._start(pieces, deliver)
        try:
            while piece := _opened(await inbox.get()):
                yield piece
        finally:
            request.cancel()
            del request  # see `_opened`

    def _start(
        self, pieces: AsyncGenerator[T], deliver: Callable[[Delivery[T]], None]
    ) -> Future[None]:
        async def pump() -> None:
            async with aclosing(pieces):
                async for piece in pieces:
                    deliver(piece)

        def finish(request: Future[None]) -> None:
            closed = GreenroomError("the pipeline was closed")
            deliver(closed if request.cancelled() else request.exception())

        if os.getpid() != self._process:  # a fork has none of the threads, so it would hang
            raise GreenroomError("a pipeline cannot be used after a fork; load one in the child")
        with self._lock:
            if self._is_closed:
                raise GreenroomError("the pipeline is closed")
            request = self._loop.submit(pump())
        request.add_done_callback(finish)
        return request


def _start_actors(spec: PipelineSpec, options: EngineOptions, stack: ExitStack) -> "Actors":
    try:
        from greenroom.cluster.actors import started_actors
        from greenroom.cluster.connection import connected
    except ModuleNotFoundError as error:
        raise InputError(
            f"{error.name} is not installed; install it, or use --in-process"
        ) from None
    stack.enter_context(connected(options.address))
    return stack.enter_context(started_actors(spec, options))


def _opened(delivery: Delivery[T]) -> T | None:
    try:
        if isinstance(delivery, BaseException):
            raise delivery
        return delivery
    finally:
        del delivery  # a frame that holds its own error is a cycle, which would keep the prompt


def _results(pieces: Iterable[Piece], n: int | None) -> Result | list[Result]:
    results = {piece.index: piece.result for piece in pieces if piece.result}
    return results[0] if n is None else [results[index] for index in range(len(results))]
