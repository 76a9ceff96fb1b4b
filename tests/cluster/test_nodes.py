"""Plain actors on two nodes. Ray's GPUs are only a count, so the actors fall back to the CPU."""

import asyncio
import os
import shutil
import signal
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import replace
from functools import partial

import psutil
import pytest
import ray

from greenroom import UnavailableError, load
from greenroom.actors.driver.replica import Parcel
from greenroom.actors.driver.routing import Prefixes
from greenroom.actors.driver.trace import Trace
from greenroom.cluster import sharing
from greenroom.cluster.actors import started_actors
from greenroom.cluster.nodes import working_nodes
from greenroom.cluster.package import SharedPackage
from greenroom.kernels.cuda import probe
from greenroom.pipeline.adapters.loading import with_adapters
from greenroom.pipeline.convert import convert
from greenroom.pipeline.errors import TensorsLostError
from greenroom.pipeline.options import EngineOptions
from greenroom.pipeline.package.reader import read_package
from greenroom.pipeline.store.export import export
from greenroom.pipeline.store.store import locate
from support import plain_ort
from support.adapters import WEIGHTS, recorded, write_adapters
from support.checkpoints import write_llama
from support.clusters import live_actors, local_cluster
from support.damage import flip_a_bit
from support.pipelines import eventually, noise

# Each step crosses actors, which makes an answer slow enough to be interrupted.
OPTIONS = EngineOptions(precision="f32", route_steps=True, decoders=2, encoders=1, stuck_seconds=6)
REQUEST = {"images": [noise(0)], "max_tokens": 30, "ignore_eos": True, "temperature": 1, "seed": 1}


@pytest.fixture(scope="module")
def cluster():
    with local_cluster(gpus=(2, 2)) as cluster, pytest.MonkeyPatch.context() as patch:
        patch.setattr(sharing, "find_spec", lambda name: True)  # whether or not CuPy is here
        yield cluster


@pytest.fixture(scope="module")
def actors(cluster, tiny_vlm):
    options = OPTIONS.model_copy(update={"device": "cpu"})
    with started_actors(read_package(tiny_vlm), options) as actors:
        yield actors


def whereabouts(replica):
    def look(_):
        context = ray.get_runtime_context()
        return context.get_node_id(), os.getenv("CUDA_VISIBLE_DEVICES"), os.getpid()

    return ray.get(replica.handle.__ray_call__.remote(look))


@asynccontextmanager
async def driving(actors):
    async with asyncio.timeout(180):
        driver = actors.driver()
        await driver.open()
        try:
            yield driver
        finally:
            await driver.close()


async def answer(driver, disturb=None, trace=None):
    """`disturb` gets the replica that is decoding, after five tokens."""
    tokens = []
    async with aclosing(driver.stream("what", REQUEST, trace)) as pieces:
        async for piece in pieces:
            tokens += piece.tokens
            if disturb and len(tokens) == 5:
                [busy] = [member for member in driver.pools["decoder"].members if member.load]
                disturb(busy._replica)
    return tokens


async def until_all_are_back(driver):
    while len(driver.pools["decoder"].members) < 2:
        await asyncio.sleep(0.05)


def test_filling_the_cluster_puts_a_decoder_and_an_encoder_on_each_gpu(cluster, tiny_vlm):
    with started_actors(read_package(tiny_vlm), EngineOptions(), fill_cluster=True) as actors:
        found = {
            name: sorted(whereabouts(replica)[:2] for replica in replicas)
            for name, replicas in actors.replicas.items()
        }
    every_gpu = sorted((node, gpu) for node in cluster.nodes for gpu in "01")
    assert found["decoder"] == found["vision_encoder"] == every_gpu
    assert not found["embedding"][0][1]


def test_a_worker_on_another_node_drives_the_same_actors(cluster, actors, tiny_vlm):
    @ray.remote(label_selector={"ray.io/node-id": cluster.nodes[1]})
    def work(actors):
        async def generate():
            driver = actors.driver()
            await driver.open()
            options = {"input_ids": [1, 2], "max_tokens": 5}
            pieces = [piece async for piece in driver.stream(None, options)]
            await driver.close()
            return pieces[-1].result

        return asyncio.run(generate())

    result = ray.get(work.remote(actors))
    assert result.tokens == plain_ort.greedy(tiny_vlm, [1, 2], 5)
    assert result.fingerprint == actors.fingerprint


def test_a_node_that_lacks_the_model_copies_it(cluster, tiny_vlm, greenroom_home, tmp_path):
    package = SharedPackage.of(read_package(tiny_vlm))
    unseen = replace(package, spec=replace(package.spec, files=[tmp_path / "not-on-this-node"]))
    copy = unseen.find()
    assert copy.folder.is_relative_to(greenroom_home)
    assert {path.name: path.read_bytes() for path in copy.folder.iterdir()} == {
        path.name: path.read_bytes() for path in tiny_vlm.iterdir()
    }
    with pytest.raises(UnavailableError, match="has changed"):
        replace(package, weights="of another time").find()


def test_a_node_that_lacks_an_adapter_copies_it(cluster, tiny_llama, greenroom_home, tmp_path):
    folder = write_adapters(tmp_path, recorded("llama")["modules"])["whole"]
    package = SharedPackage.of(with_adapters(read_package(tiny_llama), {"a": folder}))

    def found(**changes):
        adapters = (replace(package.spec.adapters[0], **changes),)
        return replace(package, spec=replace(package.spec, adapters=adapters)).find().adapters[0]

    assert found().folder == folder
    copy = found(folder=tmp_path / "not-on-this-node").folder
    assert copy.is_relative_to(greenroom_home)
    assert (copy / WEIGHTS).read_bytes() == (folder / WEIGHTS).read_bytes()
    with pytest.raises(UnavailableError, match="has changed"):
        found(digest="of another time")

    shutil.rmtree(copy)
    served = replace(package, pull=pytest.fail)
    first = served.find().adapters
    (folder / WEIGHTS).write_text("trained again")
    assert served.find().adapters == first


def test_a_copy_has_all_of_a_package_and_is_made_again_if_damaged(cluster, tmp_path, generators):
    checkpoint = write_llama(tmp_path / "checkpoint")
    (checkpoint / "additional_chat_templates").mkdir()
    (checkpoint / "additional_chat_templates/tool_use.jinja").write_text("tools")
    original = export(locate(checkpoint), tmp_path / "models/cpu")
    package = SharedPackage.of(read_package(locate(original.parent, variant="cpu"), "cpu"))
    unseen = replace(package, spec=replace(package.spec, files=[tmp_path / "not-on-this-node"]))
    for name in ("weights.data", "additional_chat_templates/tool_use.jinja"):
        flip_a_bit(unseen.find().folder / name, next(generators(1)))
        assert (unseen.find().folder / name).read_bytes() == (original / name).read_bytes()


async def test_a_frozen_decoder_costs_no_token_and_comes_back(actors):
    def disturb(replica):
        victims.append(psutil.Process(whereabouts(replica)[2]))
        victims[0].suspend()

    victims, trace = [], Trace()
    async with driving(actors) as driver:
        try:
            assert await answer(driver) == await answer(driver, disturb, trace)
            await until_all_are_back(driver)
        finally:
            with suppress(psutil.NoSuchProcess):
                victims[0].kill()
    assert trace.failovers == 1


def test_a_worker_that_has_seen_all_the_cards_is_given_to_no_actor(cluster, monkeypatch):
    monkeypatch.setattr(probe, "card_sizes", lambda: [os.getpid()] * 3)
    cards = [node.cards for node in working_nodes(with_cards=True)]
    assert [len(own) for own in cards] == [2, 2]
    eventually(lambda: not any(psutil.pid_exists(own[0]) for own in cards))


async def test_a_lost_stage_changes_no_text_and_all_stages_come_back(cluster, tmp_path):
    """Three stages need three GPUs, and so both nodes."""
    convert(write_llama(tmp_path / "checkpoint", num_hidden_layers=3), tmp_path / "package", "")
    options = EngineOptions(stages=3, stuck_seconds=6, speculate="off")
    requests = [REQUEST | {"images": None, "seed": seed, "max_tokens": 120} for seed in range(10)]
    with load(tmp_path / "package", in_process=True, device="cpu") as whole:
        expected = [whole.generate("what", **request).tokens for request in requests]

    async def stream(driver, request, trace, has_begun):
        tokens = []
        async for piece in driver.stream("what", request, trace):
            tokens += piece.tokens
            has_begun.set()
        return tokens

    with started_actors(read_package(tmp_path / "package"), options) as actors:
        async with driving(actors) as driver:
            for victim, fate in enumerate((signal.SIGKILL, signal.SIGSTOP)):
                stages, traces, has_begun = live_actors("Stage"), [], asyncio.Event()
                nodes = {whereabouts(actors.replicas["decoder"][0])[0]}
                assert nodes | {stage["Address"]["NodeID"] for stage in stages} == {*cluster.nodes}
                traces += (Trace() for _ in requests)
                streams = map(partial(stream, driver, has_begun=has_begun), requests, traces)
                answers = asyncio.gather(*streams)
                await has_begun.wait()
                processes = [psutil.Process(stage["Pid"]) for stage in stages]
                processes[victim].send_signal(fate)
                assert await answers == expected
                assert {trace.failovers for trace in traces} == {1}
                assert not psutil.wait_procs(processes, timeout=60)[1]
    eventually(lambda: not live_actors("Stage") and ray.available_resources().get("GPU") == 4)


async def test_a_lost_node_costs_no_token_and_its_tensors_are_missed(cluster, actors):
    doomed = cluster.nodes[1]
    make_features = ray.remote(lambda: bytes(1 << 20))  # too large to travel with a message
    features = make_features.options(
        max_retries=0, label_selector={"ray.io/node-id": doomed}
    ).remote()
    ray.wait([features], fetch_local=False)

    async with driving(actors) as driver:
        expected, trace = await answer(driver), Trace()
        decoders = driver.pools["decoder"]
        for member in decoders.members:
            member.prefixes = Prefixes(0)
        decoders._members.sort(key=lambda one: whereabouts(one._replica)[0] != doomed)  # is next
        found = await answer(driver, lambda _: cluster.kill_node(doomed), trace)
        await until_all_are_back(driver)
        with pytest.raises(TensorsLostError):
            await driver.pools["embedding"].run({"tokens": [1]}, [Parcel(features, 1)], wary=False)
    assert (found, trace.failovers) == (expected, 1)
