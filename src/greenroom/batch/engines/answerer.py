"""Answering rows through a driver. Whatever goes wrong with a row becomes its error."""

import asyncio
import time
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import aclosing
from copy import deepcopy
from dataclasses import replace
from pathlib import PurePath
from typing import Any

from greenroom.actors.driver.driver import Driver
from greenroom.actors.driver.host import Host
from greenroom.actors.driver.transcriber import Transcriber
from greenroom.batch import bodies
from greenroom.batch.outcome import Outcome
from greenroom.batch.read.folder import KINDS
from greenroom.batch.read.media import load_image, load_sound, load_video
from greenroom.batch.rows import ADAPTER, Question, files_named, without_videos
from greenroom.batch.task import Task, transcribes
from greenroom.batch.write.columns import parse_answer
from greenroom.pipeline.errors import GreenroomError, InputError, one_line
from greenroom.pipeline.prompt.media.image.source import MAX_IMAGE_BYTES
from greenroom.pipeline.request import Request, build_request
from greenroom.pipeline.speech.transcript import described
from greenroom.protocols.service import Service

# For each decoder: a full step of 64, and as many again to take the places that come free.
ROWS_IN_FLIGHT = 128
FLUSH_SECONDS = 2.0  # nobody reads along, and each message from a decoder costs it time
_RETRY_SECONDS = (1, 5)


class Answerer:
    """Opens its driver, on a thread of its own. Any threads may `submit` rows at once."""

    def __init__(self, driver: Driver, task: Task) -> None:
        self._driver = driver
        self._task = task
        self._columns = task.columns
        self._transcriber = Transcriber(driver) if transcribes(driver.spec) else None
        self._service = Service(driver, None, self._fetch)
        self._places = asyncio.Semaphore(ROWS_IN_FLIGHT)
        self._host = Host(driver)
        self._sees_video = driver.builder.takes_video()

    def close(self) -> None:
        self._host.close()

    def submit(self, cells: Mapping[str, Any]) -> Future[Outcome]:
        return self._host.submit(self._persist, cells)

    async def _persist(self, cells: Mapping[str, Any]) -> Outcome:
        async with self._places:
            started, outcome = time.time(), await self._attempt(cells)
            for seconds in _RETRY_SECONDS:
                if outcome.is_outage:
                    await asyncio.sleep(seconds)
                    outcome = await self._attempt(cells)
        return replace(outcome, started=started)

    async def _attempt(self, cells: Mapping[str, Any]) -> Outcome:
        try:
            if "body" in cells:
                return await self._respond(cells["url"], cells["body"])
            if self._transcriber:
                return await self._transcribe(self._transcriber, Question.of(without_videos(cells)))
            adapter = cells.get(ADAPTER) if self._driver.spec.adapter_names else None
            return await self._generate(self._question(cells), adapter)
        except GreenroomError as error:
            return Outcome(error=str(error), is_outage=error.retryable)
        except Exception as error:
            return Outcome(error=f"{type(error).__name__}: {one_line(error)}")

    def _question(self, cells: Mapping[str, Any]) -> Question:
        """To a model that sees no video, that column may be a title, or where a picture is from.

        If a file in it is all that the row has to ask about, it is kept, and so refused.
        """
        if self._sees_video:
            return Question.of(cells)
        rest = Question.of(without_videos(cells))
        is_about_one = any(
            KINDS.get(PurePath(n).suffix.lower()) == "video" for n in files_named(cells)
        )
        return Question.of(cells) if is_about_one and not (rest.images or rest.audio) else rest

    async def _generate(self, question: Question, adapter: str | None) -> Outcome:
        options = self._task.options | ({ADAPTER: adapter} if adapter else {})
        async with aclosing(self._driver.serve(lambda: self._request(question, options))) as pieces:
            [result] = [piece.result async for piece in pieces if piece.result]
        tokens = len(result.tokens)
        outcome = Outcome(
            text=result.text,
            reasoning=result.reasoning,
            finish_reason=result.finish_reason,
            tokens=tokens,
        )
        if self._task.schema is None:
            return outcome
        try:
            value = parse_answer(result.text, result.finish_reason)
            if self._task.is_typed:
                self._columns.check_types(value)
        except InputError as error:
            return replace(outcome, error=str(error))
        return replace(outcome, value=value)

    def _request(self, question: Question, options: dict[str, Any]) -> Request:
        task, base, page = self._task, self._task.base, question.page
        if question.conversation is None and not (
            question.images or question.videos or question.audio
        ):
            kinds = ["prompt"] * (not task.prompt) + ["video"] * self._sees_video + ["image"]
            raise InputError(f"the row has no {', '.join(kinds)} or audio")
        question = replace(question, conversation=deepcopy(question.conversation or task.prompt))
        for part in question.parts("image"):
            part["image"] = load_image(part["image"], base, page)
        for part in question.parts("video"):
            part["video"] = load_video(part["video"], base)
        for part in question.parts("audio"):
            part["audio"] = load_sound(part["audio"], base)
        media = {
            "images": [load_image(cell, base, page) for cell in question.images],
            "videos": [load_video(cell, base) for cell in question.videos],
            "audio": [load_sound(cell, base) for cell in question.audio],
        }
        driver = self._driver
        return build_request(driver.spec, driver.builder, question.conversation, options | media)

    async def _transcribe(self, transcriber: Transcriber, question: Question) -> Outcome:
        if question.images or len(question.audio) != 1:
            raise InputError("this model transcribes, so a row needs one recording and no image")
        options = self._task.speech(question.conversation)
        sound = await asyncio.to_thread(load_sound, question.audio[0], self._task.base)
        async with aclosing(transcriber.stream(sound, options)) as pieces:
            [result] = [piece.result async for piece in pieces if piece.result]
        outcome = Outcome(text=result.text.strip(), finish_reason="stop", tokens=len(result.tokens))
        segments = [described(segment, with_tokens=False) for segment in result.segments]
        return replace(outcome, segments=segments) if options.is_timed else outcome

    async def _respond(self, url: str, body: dict[str, Any]) -> Outcome:
        body = bodies.completed(url, body, self._task, self._driver.spec.adapter_names)
        return bodies.outcome_of(body, *await self._service.respond(url, body))

    async def _fetch(self, url: str) -> bytes:
        return await asyncio.to_thread(lambda: self._task.base.find(url).read(MAX_IMAGE_BYTES))
