"""One request and its answer, in any protocol."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import dataclass

from greenroom.actors.driver.driver import Driver
from greenroom.actors.driver.trace import Trace
from greenroom.pipeline.errors import InputError
from greenroom.pipeline.prompt.builder import PromptBuilder
from greenroom.pipeline.prompt.messages import Message
from greenroom.pipeline.prompt.text.tokenizer import Tokenizer
from greenroom.pipeline.request import Request, build_request
from greenroom.protocols.errors import ApiError, Json

# Gets each URL that is not a data: one, and raises InputError to refuse it.
MediaLoader = Callable[[str], Awaitable[bytes]]


@dataclass(frozen=True)
class Context:
    driver: Driver
    model: str
    trace: Trace
    load_media: MediaLoader | None
    heavy_turns: asyncio.Semaphore  # for the preparing that may take gigabytes

    @property
    def adapter(self) -> str | None:
        """Clients ask for one as they would for a model."""
        return self.model if self.model in self.driver.spec.adapter_names else None

    @property
    def builder(self) -> PromptBuilder:
        return self.driver.builder.for_adapter(self.driver.spec.adapter(self.adapter))

    @property
    def tokenizer(self) -> Tokenizer:
        if (tokenizer := self.driver.builder.tokenizer) is None:
            raise InputError("this package has no tokenizer, so it takes and gives only token ids")
        return tokenizer

    def request(
        self, messages: list[Message] | None, options: Json, *, only_counts: bool = False
    ) -> Request:
        """Every protocol's way to the pipeline."""
        driver, options = self.driver, options | {"adapter": self.adapter}
        return build_request(
            driver.spec, driver.builder, messages, options, only_counts=only_counts
        )


class Exchange(ABC):
    """To be read once: as `chunks` if it `streams`, or else as a `whole`."""

    streams = False
    names_events = False  # each chunk goes out under its `type`, and no [DONE] follows the last

    @abstractmethod
    async def whole(self) -> Json | str: ...

    def chunks(self) -> AsyncGenerator[Json]:
        raise NotImplementedError

    def failure(self, error: ApiError) -> Json:
        """The last chunk of a stream that has failed."""
        return error.body
