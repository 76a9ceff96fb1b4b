"""The Python API: `load`, and the pipeline that it returns."""

import atexit
import os
import threading
from collections.abc import AsyncGenerator, Generator, Iterable, Mapping
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Any, Self, Unpack, overload

from greenroom.actors.driver.host import Host
from greenroom.actors.driver.transcriber import Transcriber
from greenroom.actors.replicas.local import local_driver
from greenroom.opening import open_package
from greenroom.pipeline.errors import InputError
from greenroom.pipeline.options import (
    Backend,
    Device,
    EngineOptions,
    KvPrecision,
    Precision,
    Speculation,
)
from greenroom.pipeline.package.spec import PipelineSpec
from greenroom.pipeline.prompt.media.audio.source import AudioSource, Sound
from greenroom.pipeline.prompt.media.preprocessor import Preprocessor
from greenroom.pipeline.request import Conversation, RequestOptions
from greenroom.pipeline.results import Piece, Result
from greenroom.pipeline.speech.options import SpeechOptions, TranscriptionOptions
from greenroom.pipeline.speech.transcript import Transcript, TranscriptPiece

if TYPE_CHECKING:
    from greenroom.cluster.actors import Actors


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


class Pipeline:
    """A running model, from `load`. Any threads and event loops may call it at once."""

    def __init__(
        self, spec: PipelineSpec, options: EngineOptions, preprocessor: Preprocessor | None = None
    ) -> None:
        self._closing = threading.Lock()
        self._options = options
        self._preprocessor = preprocessor
        with ExitStack() as stack:
            self._actors = None if options.in_process else _start_actors(spec, options, stack)
            self._driver = (
                self._actors.driver(preprocessor=preprocessor)
                if self._actors
                else local_driver(spec, options, preprocessor=preprocessor)
            )
            self._transcriber = Transcriber(self._driver)
            self._host = stack.enter_context(closing(Host(self._driver)))
            self._resources = stack.pop_all()
        atexit.register(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop the actors, and the embedded Ray if no other pipeline uses it."""
        if self._host.is_forked:
            return
        with self._closing:
            resources = self._resources.pop_all()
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
        return _results(self._host.stream(self._unwatched(prompt, {**options, "n": n})), n)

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
        pieces = self._host.astream(self._unwatched(prompt, {**options, "n": n}))
        return _results([piece async for piece in pieces], n)

    def stream(
        self,
        prompt: Conversation | None = None,
        *,
        n: int | None = None,
        **options: Unpack[RequestOptions],
    ) -> Generator[Piece]:
        """The answer as it comes. Closing the stream cancels the request."""
        return self._host.stream(self._driver.stream(prompt, {**options, "n": n}))

    def astream(
        self,
        prompt: Conversation | None = None,
        *,
        n: int | None = None,
        **options: Unpack[RequestOptions],
    ) -> AsyncGenerator[Piece]:
        return self._host.astream(self._driver.stream(prompt, {**options, "n": n}))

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
        [result] = [piece.result async for piece in self._host.astream(pieces) if piece.result]
        return result

    def stream_transcript(
        self, audio: AudioSource | Sound, **options: Unpack[TranscriptionOptions]
    ) -> Generator[TranscriptPiece]:
        """The segments as they come. Closing the stream ends the work."""
        return self._host.stream(self._transcriber.stream(audio, SpeechOptions.of(options)))

    def _unwatched(
        self, prompt: Conversation | None, options: Mapping[str, Any]
    ) -> AsyncGenerator[Piece]:
        """Each message takes time from the decoder, and this caller wants only the last."""
        if options.get("prompt_logprobs") is not None:
            raise InputError("prompt_logprobs come on an answer's first piece, so use `stream`")
        return self._driver.stream(prompt, options, flush_seconds=1)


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


def _results(pieces: Iterable[Piece], n: int | None) -> Result | list[Result]:
    results = {piece.index: piece.result for piece in pieces if piece.result}
    return results[0] if n is None else [results[index] for index in range(len(results))]
