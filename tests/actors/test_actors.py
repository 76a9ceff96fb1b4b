"""Actors on one real Ray, alone and as a pipeline, against plain ONNX Runtime."""

import asyncio
import logging
from contextlib import aclosing

import numpy as np
import pytest
import ray

from greenroom import InputError, UnavailableError, load
from greenroom.actors import wire
from greenroom.actors.driver.replica import Parcel
from greenroom.actors.relay import hearing_warnings, send_warnings
from greenroom.cluster.actors import started_actors
from greenroom.cluster.connection import connected
from greenroom.kernels.weights import progress
from greenroom.pipeline.decode.sampling.settings import Sampling
from greenroom.pipeline.errors import ReplicaLostError
from greenroom.pipeline.options import EngineOptions
from greenroom.pipeline.package.reader import read_package
from support import plain_ort, toy_graphs
from support.checkpoints import TOKEN_IDS
from support.pipelines import stats

PIXELS = np.random.default_rng(0).normal(size=(1, 3, 32, 32)).astype(np.float32)
PROMPT = [10, *[TOKEN_IDS["<image>"]] * 4, 20]


@pytest.fixture(scope="module")
def guarded_ray():
    with connected():
        yield


@pytest.fixture(scope="module")
def actors(guarded_ray, tiny_vlm):
    options = EngineOptions(device="cpu", precision="f32", route_steps=True)
    with started_actors(read_package(tiny_vlm), options) as started:
        replicas = {name: replica for name, [replica] in started.replicas.items()}
        ray.get([replica.handle.open.remote(b"") for replica in replicas.values()])
        yield replicas


@pytest.fixture(scope="module")
def features(tiny_vlm):
    session = plain_ort.open_session(tiny_vlm / "vision_encoder.onnx")
    return session.run(None, {"pixel_values": PIXELS})[0]


@pytest.fixture(scope="module")
def embed(tiny_vlm, features):
    session = plain_ort.open_session(tiny_vlm / "embedding.onnx")
    return lambda ids: session.run(
        None, {"input_ids": np.array([ids]), "image_features": features}
    )[0]


def start(decoder, embeddings, **sampling):
    message = {
        "id": 7,
        "request": "seven",
        "tokens": PROMPT,
        "generated": [],
        "positions": None,
        "flush_seconds": None,
        "prompt_parcels": 1,
        "content_hashes": [],
        "adapter": None,
        "sampling": Sampling(**sampling).model_dump(),
    }
    return aclosing(decoder.generate(message, [Parcel.of({"embedding.inputs_embeds": embeddings})]))


async def test_the_vision_actor_leaves_its_features_in_the_object_store(actors, features):
    pixels = Parcel.of({"vision_encoder.pixel_values": PIXELS})
    parcel = await actors["vision_encoder"].run({"tokens": []}, [pixels])
    assert isinstance(parcel.content, ray.ObjectRef)
    found = wire.unpack(await parcel.content)["vision_encoder.image_features"]
    np.testing.assert_allclose(found, features, atol=1e-5)


async def test_the_embedding_actor_merges_features_bit_for_bit(actors, features, embed):
    inputs = [Parcel.of({"vision_encoder.image_features": features})]
    parcel = await actors["embedding"].run({"tokens": PROMPT}, inputs)
    found = wire.unpack(await parcel.content)["embedding.inputs_embeds"]
    assert found.tobytes() == embed(PROMPT).tobytes()


async def test_the_decoder_actor_decodes_from_supplied_embeddings(actors, embed, tiny_vlm):
    decoder, tokens, captured = actors["decoder"], [], 0
    async with start(decoder, embed(PROMPT), max_tokens=4) as updates:
        async for update in updates:
            tokens += update["tokens"]
            captured += update["captured_steps"]
            rows = Parcel.of({"embedding.inputs_embeds": embed(update["tokens"])})
            await decoder.call("supply", {"id": 7}, [rows])
    assert tokens == plain_ort.greedy(tiny_vlm, PROMPT, 4, {"vision_encoder.pixel_values": PIXELS})
    assert captured == 3


async def test_leaving_a_stream_frees_its_pages(actors, embed):
    decoder = actors["decoder"]
    async with start(decoder, embed(PROMPT)) as updates:
        await anext(updates)
        assert (await decoder.call("stats", {}))["pages_held"] == 1
    async with asyncio.timeout(60):
        while (await decoder.call("stats", {}))["pages_held"]:
            await asyncio.sleep(0.01)


async def test_an_actors_error_arrives_as_itself(actors, embed):
    with pytest.raises(
        InputError, match=r"^decoder.inputs_embeds is \[1, 2, 64\], but there are 6"
    ):
        async with start(actors["decoder"], embed([1, 2])) as updates:
            await anext(updates)


async def test_a_dead_actor_is_an_error_and_not_a_hang(actors, embed):
    """It ends the decoder, so it is the last to use these actors."""
    decoder = actors["decoder"]
    async with asyncio.timeout(60), start(decoder, embed(PROMPT)) as updates:
        await anext(updates)
        ray.kill(decoder.handle)
        with pytest.raises(ReplicaLostError, match="decoder-0 actor is gone"):
            await anext(updates)
        with pytest.raises(UnavailableError, match="decoder-0 actor is gone") as caught:
            await decoder.open()
    assert not isinstance(caught.value, ReplicaLostError)  # so nobody waits for it to come back


def test_a_pipeline_of_them_gives_plain_onnx_runtimes_tokens(guarded_ray, tiny_vlm):
    tensors = {"vision_encoder.pixel_values": PIXELS}
    with load(tiny_vlm, device="cpu", precision="f32") as pipe:
        result = pipe.generate(input_ids=PROMPT, tensors=tensors, max_tokens=40)
        assert stats(pipe, "embedding")["runs"] == 1
    assert result.tokens == plain_ort.greedy(tiny_vlm, PROMPT, 40, tensors)
    assert (result.backend, result.captured_steps, result.eager_steps) == ("native", 39, 0)


def test_a_declined_decoder_says_why_once(guarded_ray, tmp_path, caplog):
    load(toy_graphs.forgetful(tmp_path / "p"), device="cpu").close()
    [warning] = [r.getMessage() for r in caplog.records if r.name.startswith("greenroom")]
    assert warning.startswith("decoder runs on ort: node 'winner' (Mod)")


def test_each_warning_is_heard_once_even_from_a_process_that_dies(guarded_ray, caplog):
    @ray.remote(num_cpus=0)
    class Replica:
        def log(self, level, *lines):
            send_warnings()
            for line in lines:
                logging.getLogger("greenroom.somewhere").log(level, line)

    first, second = Replica.remote(), Replica.remote()
    burst = [f"row {number}" for number in range(200)]
    with hearing_warnings(), hearing_warnings():
        ray.get(first.log.remote(logging.WARNING, "both say so", "again", "again", "caf\udce9"))
        ray.get(first.log.remote(logging.INFO, "no warning"))
        ray.get(second.log.remote(logging.ERROR, "both say so", *burst))
        ray.kill(second)
    assert caplog.messages == ["both say so", "again", "again", "caf\\udce9", *burst]


def test_an_actors_progress_reaches_the_callers_bar(guarded_ray, monkeypatch):
    @ray.remote(num_cpus=0)
    class Replica:
        def pack(self):
            send_warnings()
            list(progress.tracked("weights", [np.zeros(7, np.uint8)], 7))

    shown, replica = [], Replica.remote()
    monkeypatch.setattr(progress.bar, "show", lambda *report: shown.append(report))
    with hearing_warnings():
        ray.get(replica.pack.remote())
    assert (shown[0], shown[-1]) == (("weights", 0, 7), ("weights", 7, 7))
