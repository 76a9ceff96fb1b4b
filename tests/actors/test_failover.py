"""The retry path, on replicas in this process that die when told to."""

import asyncio
import itertools
import random
import threading
from contextlib import aclosing, asynccontextmanager

import numpy as np
import pytest
from PIL import Image

from greenroom import GreenroomError, UnavailableError
from greenroom.actors.driver import pool
from greenroom.actors.driver.driver import Driver
from greenroom.actors.driver.trace import Trace
from greenroom.actors.driver.transcriber import Transcriber
from greenroom.actors.replicas.local import LocalReplica
from greenroom.opening import open_package
from greenroom.pipeline.convert import convert
from greenroom.pipeline.decode import loop, scheduler
from greenroom.pipeline.errors import ReplicaLostError, TensorsLostError
from greenroom.pipeline.options import EngineOptions
from greenroom.pipeline.package.reader import read_package
from greenroom.pipeline.speech.options import SpeechOptions
from support import plain_ort, toy_graphs
from support.adapters import ASKED, recorded, write_adapters
from support.families import RECIPES
from support.pipelines import noise, token_ids
from support.real_models import package_or_skip
from support.recipes import ANSWER_TOKENS, MEDIA, read_record
from support.recordings import clip, silence


class Mortal(LocalReplica):
    """`kills(message)` is asked before each run and each update."""

    kills = staticmethod(lambda message: False)
    deaths = 0

    def _die_if_told(self, message):
        if self.kills(message):
            self.deaths += 1
            self._actor._worker.shutdown(wait=False)
            if thread := getattr(self._actor, "_thread", None):
                thread.close()
            self.replace()
            raise ReplicaLostError(f"{self.name} died")

    async def run(self, message, parcels):
        self._die_if_told(message)
        return await super().run(message, parcels)

    async def generate(self, message, parcels):
        async with aclosing(super().generate(message, parcels)) as updates:
            async for update in updates:
                self._die_if_told(message)
                yield update


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(pool, "CHECK_SECONDS", 0.02)
    monkeypatch.setattr(loop, "FLUSH_SECONDS", 0)  # an update for each token


@asynccontextmanager
async def driving(folder, copies=2, **options):
    """Without speculation, each token is one message."""
    usual = {"in_process": True, "device": "cpu", "precision": "f32", "speculate": "off"}
    options = EngineOptions(**usual | options)
    spec = open_package(folder, options)
    replicas = {n: [Mortal(spec, n, options, i) for i in range(copies)] for n in spec.components}
    driver = Driver(spec, replicas, options)
    try:
        async with asyncio.timeout(120):
            await driver.open()
            yield driver, replicas
    finally:
        await driver.close()


def kill_at(replicas, *calls):
    """Counted over all of them."""
    countdown = iter(range(1, 10**9))
    for replica in replicas:
        replica.kills = lambda message: next(countdown) in calls


async def ask(driver, prompt=None, trace=None, **options):
    """Each answer's tokens, text and logprobs, as they were streamed."""
    pieces = [piece async for piece in driver.stream(prompt, options, trace)]
    answers = []
    for index in range(options.get("n", 1)):
        own = [piece for piece in pieces if piece.index == index]
        tokens = [token for piece in own for token in piece.tokens]
        text = "".join(piece.text for piece in own)
        assert (own[-1].result.tokens, own[-1].result.text) == (tokens, text)
        scores = [entry["logprob"] for p in own for entry in p.prompt_logprobs + p.logprobs]
        answers.append((tokens, text, scores))
    return answers


SETTINGS = [
    {"temperature": 0},
    {"temperature": 1, "seed": 5, "n": 3},
    {"temperature": 1, "seed": 6, "top_k": 9, "frequency_penalty": 1, "repetition_penalty": 1.3},
    {"temperature": 1, "seed": 7, "regex": "([a-f]{5}é[0-9]{5}){9}"},
    {"temperature": 0, "logprobs": 1, "prompt_logprobs": 0},
]


@pytest.mark.parametrize(
    ("copies", "options"), [(2, {}), (1, {}), (2, {"route_steps": True})], ids=str
)
async def test_an_answer_is_the_same_wherever_its_decoder_dies(tiny_vlm, copies, options):
    chance = random.Random(copies)
    async with driving(tiny_vlm, copies, **options) as (driver, replicas):
        for settings in SETTINGS:
            request = {"images": [noise(0)], "max_tokens": 50, "ignore_eos": True} | settings
            expected, trace = await ask(driver, "what", **request), Trace()
            kill_at(replicas["decoder"], *chance.sample(range(1, 50), 2))
            assert await ask(driver, "what", trace, **request) == expected
            assert trace.failovers == 2


async def test_an_answer_keeps_its_adapter_on_another_decoder(tiny_llama, tmp_path):
    modules, answers = recorded("llama").values()
    async with driving(tiny_llama, adapters=write_adapters(tmp_path, modules)) as (
        driver,
        replicas,
    ):
        for name, expected in answers.items():
            kill_at(replicas["decoder"], 3)
            [(tokens, *_)] = await ask(
                driver, None, trace := Trace(), adapter=name or None, **ASKED
            )
            assert (tokens, trace.failovers) == (expected["tokens"], 1)


async def test_an_answer_with_drafts_is_the_same_though_its_decoder_dies(tiny_llama):
    request = {"regex": "(the heir: [0-9]{2}, ){20}", "temperature": 1, "seed": 1, "logprobs": 1}
    async with driving(tiny_llama) as (driver, _):
        expected, trace = await ask(driver, "what", **request), Trace()
    async with driving(tiny_llama, speculate="auto") as (driver, replicas):
        kill_at(replicas["decoder"], 3, 6)  # no message has more than 16 tokens
        assert await ask(driver, "what", trace, **request) == expected
    assert trace.failovers == 2


@pytest.mark.parametrize("options", [{"backend": "ort"}, {"backend": "native"}], ids=str)
async def test_a_resumed_answer_is_that_of_plain_onnx_runtime(tiny_vlm, options):
    prompt = token_ids(0, 40)
    async with driving(tiny_vlm, **options) as (driver, replicas):
        kill_at(replicas["decoder"], 7, 30)
        [(tokens, _, _)] = await ask(driver, input_ids=prompt, max_tokens=40, ignore_eos=True)
    assert tokens == plain_ort.greedy(tiny_vlm, prompt, 40)


@pytest.mark.parametrize("options", [{}, {"route_steps": True}, {"backend": "ort"}], ids=str)
async def test_bidirectional_pictures_are_resumed_with_transformers_tokens(tmp_path, options):
    recipe, record, package = RECIPES["gemma3"], read_record("gemma3"), tmp_path / "package"
    convert(recipe.write(tmp_path / "checkpoint", record), package, "gemma3")
    question, expected = recipe.questions[-1], record["answers"][-1]
    images = [MEDIA / path for path in question["images"]]
    squares = [Image.open(p).convert("RGB").resize((40, 40), Image.BILINEAR) for p in images]
    pixels = {"vision_encoder.pixel_values": np.array(squares).transpose(0, 3, 1, 2) / 127.5 - 1}
    requests = [
        {"prompt": question["prompt"], "images": images},
        {"input_ids": expected["input_ids"], "tensors": pixels},
    ]
    async with driving(package, prefill_chunk=16, **options) as (driver, replicas):
        for request in requests:
            kill_at(replicas["decoder"], 4)
            trace, settings = Trace(), {"max_tokens": ANSWER_TOKENS, "ignore_eos": True}
            [(tokens, _, _)] = await ask(driver, trace=trace, **request, **settings)
            assert (tokens, trace.failovers) == (expected["tokens"], 1)


async def test_recurrent_state_is_computed_again(tmp_path):
    prompt = list(range(1, 9))
    async with driving(toy_graphs.hybrid(tmp_path / "p")) as (driver, replicas):
        kill_at(replicas["decoder"], 5)
        [(tokens, _, _)] = await ask(driver, input_ids=prompt, max_tokens=12)
    assert tokens == toy_graphs.answer(prompt, 12, lambda ids: 2 * sum(ids) + 11 * (len(ids) - 1))


async def test_an_answer_that_becomes_long_goes_on_from_either_side(tmp_path):
    record = read_record(name := "phi3-longrope")
    convert(RECIPES[name].write(tmp_path / "checkpoint", record), tmp_path / "package", name)
    crossing = record["answers"][1]
    request = {"input_ids": crossing["input_ids"], "max_tokens": len(crossing["tokens"])}
    async with driving(tmp_path / "package") as (driver, replicas):
        for update in range(5, 10):
            kill_at(replicas["decoder"], update)
            [(tokens, _, _)] = await ask(driver, **request, temperature=0)
            assert tokens == crossing["tokens"]
        assert sum(replica.deaths for replica in replicas["decoder"]) == 5


async def test_a_seed_that_nobody_gave_is_kept(tiny_llama):
    async with driving(tiny_llama) as (driver, replicas):
        seeds = []
        for replica in replicas["decoder"]:
            replica.kills = lambda m: seeds.append(m["sampling"]["seed"]) or len(seeds) == 4
        await ask(driver, "hi", temperature=1, max_tokens=9, ignore_eos=True)
    assert len(set(seeds)) == 1 < len(seeds) - 4


@pytest.mark.parametrize("component", ["vision_encoder", "embedding"])
async def test_another_component_may_die_too(tiny_vlm, component):
    request = {"images": [noise(1), noise(2)], "max_tokens": 9, "temperature": 0}
    async with driving(tiny_vlm, cache=False) as (driver, replicas):
        expected = await ask(driver, "what", **request)
        kill_at(replicas[component], 2)
        assert (
            await asyncio.gather(*(ask(driver, "what", **request) for _ in "ab")) == [expected] * 2
        )
        assert sum(replica.deaths for replica in replicas[component]) == 1


async def test_windows_spread_over_replicas_and_read_the_same_whichever_dies():
    async def transcribe(trace=None):
        pieces = Transcriber(driver).stream(recording, SpeechOptions(), trace=trace)
        return [segment async for piece in pieces for segment in piece.segments]

    recording = np.concatenate([np.append(clip() / n, silence(5)) for n in (1, 2, 3)])
    package = package_or_skip("openai/whisper-tiny")
    async with driving(package, cache=False) as (driver, replicas):
        expected, trace = await transcribe(), Trace()
        runs = [(await member.check())["runs"] for member in driver.pools["encoder"].members]
        assert sorted(runs) == [1, 2]  # and the question of the language took none of its own
        for name, own in replicas.items():
            kill_at(own, 40 if name == "decoder" else 2)
        assert await transcribe(trace) == expected != []
    assert trace.failovers >= len(replicas)


async def test_features_that_were_lost_are_encoded_again(tiny_vlm):
    def lose_once(message):
        del embedding.kills
        raise TensorsLostError("gone")

    request = {"images": [noise(1)], "max_tokens": 9, "temperature": 0}
    async with driving(tiny_vlm, 1) as (driver, replicas):
        [embedding], [encoder] = replicas["embedding"], driver.pools["vision_encoder"].members
        expected, runs = await ask(driver, "what", **request), (await encoder.check())["runs"]
        embedding.kills = lose_once
        assert await ask(driver, "what", **request) == expected
        assert (await encoder.check())["runs"] == 2 * runs


@pytest.mark.parametrize("copies", [1, 2])
async def test_a_request_that_keeps_killing_replicas_fails_alone(tiny_llama, copies):
    innocents = [{"input_ids": [1, i], "max_tokens": 200, "ignore_eos": True} for i in range(6)]
    async with driving(tiny_llama, copies) as (driver, replicas):
        expected = [await ask(driver, **request) for request in innocents]
        for replica in replicas["decoder"]:
            replica.kills = lambda message: message["tokens"] == [13]
        requests = [ask(driver, **request) for request in [{"input_ids": [13]}, *innocents]]
        failure, *answers = await asyncio.gather(*requests, return_exceptions=True)
        assert sum(replica.deaths for replica in replicas["decoder"]) == 3
    assert answers == expected
    assert isinstance(failure, GreenroomError)
    assert not failure.retryable
    assert "3 replicas in a row" in str(failure)


@pytest.mark.parametrize("component", ["decoder", "vision_encoder"])
async def test_a_stuck_replica_is_replaced(tiny_vlm, component, caplog):
    request, freed = {"images": [noise(1)], "max_tokens": 9, "temperature": 0}, threading.Event()
    async with driving(tiny_vlm, 1, cache=False, stuck_seconds=3) as (driver, replicas):
        expected, actor = await ask(driver, "what", **request), replicas[component][0]._actor
        if component == "decoder":
            actor._thread._loop.decoder.step = lambda chunks: freed.wait()
        else:
            actor._session.run = lambda feeds: freed.wait()
        try:
            assert await ask(driver, "what", **request) == expected
        finally:
            freed.set()
    assert f"{component}-0 has been stuck for 3 s" in caplog.text


@pytest.mark.parametrize("component", ["decoder", "vision_encoder"])
async def test_a_replica_that_fails_every_request_is_replaced(tiny_vlm, component):
    def fault(_):
        raise RuntimeError("an illegal address")

    request = {"images": [noise(1)], "max_tokens": 9, "temperature": 0}
    async with driving(tiny_vlm, 1, cache=False) as (driver, replicas):
        expected, actor = await ask(driver, "what", **request), replicas[component][0]._actor
        if component == "decoder":
            actor._thread._loop.decoder.step = fault
        else:
            actor._session.run = fault
        with pytest.raises(GreenroomError, match="an illegal address"):
            await ask(driver, "what", **request)
        assert await ask(driver, "what", **request) == expected


async def test_a_resumed_answer_is_not_refused_by_a_full_queue(tiny_llama, monkeypatch):
    def fill_the_queues(message):
        if is_dying := next(updates) == 3:
            monkeypatch.setattr(scheduler, "MAX_QUEUED", 0)
        return is_dying

    updates = itertools.count()
    async with driving(tiny_llama) as (driver, replicas):
        for replica in replicas["decoder"]:
            replica.kills = fill_the_queues
        [(tokens, _, _)] = await ask(driver, input_ids=[1, 2], max_tokens=9, ignore_eos=True)
    assert scheduler.MAX_QUEUED == 0
    assert tokens == plain_ort.greedy(tiny_llama, [1, 2], 9)


async def test_a_replica_with_another_fingerprint_is_never_used(tiny_llama):
    async with driving(tiny_llama, 1) as (driver, replicas):
        [decoder], spec = replicas["decoder"], driver.spec
        other = EngineOptions(in_process=True, device="cpu", precision="auto")
        decoder._new_actor = LocalReplica(spec, "decoder", other, 0)._new_actor
        kill_at([decoder], 3)
        with pytest.raises(UnavailableError, match="other weights or another precision"):
            await ask(driver, "hi", max_tokens=9, ignore_eos=True)


async def test_a_set_that_changes_is_followed_through_an_update(tiny_llama):
    spec, options = read_package(tiny_llama), EngineOptions(in_process=True, precision="f32")
    old = LocalReplica(spec, "decoder", EngineOptions(in_process=True), 0)
    running = {old}
    driver = Driver(spec, {"decoder": running}, options)
    opening = asyncio.create_task(driver.open())
    async with asyncio.timeout(120):
        while not driver.pools["decoder"]._problems:
            await asyncio.sleep(0.01)
        running ^= {old, LocalReplica(spec, "decoder", options, 1)}
        await opening
        [(tokens, _, _)] = await ask(driver, input_ids=[1, 2], max_tokens=3)
    await asyncio.gather(driver.close(), old.release())
    assert tokens == plain_ort.greedy(tiny_llama, [1, 2], 3)


async def test_requests_do_not_wait_for_ever(tiny_llama, monkeypatch):
    monkeypatch.setattr(pool, "PATIENCE_SECONDS", 0.1)
    async with driving(tiny_llama, 1) as (driver, replicas):
        replicas["decoder"][0].open = asyncio.Event().wait
        kill_at(replicas["decoder"], 1)
        with pytest.raises(UnavailableError, match="there is no decoder to use"):
            await ask(driver, "hi", max_tokens=9)
