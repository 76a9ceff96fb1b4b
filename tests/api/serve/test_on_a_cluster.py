"""`greenroom serve` on two nodes with four GPUs. Those are only a count, so it runs on the CPU.

The tests share one service, in order: the last ones end it, and put another in its place.
"""

import os
import re
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import anthropic
import openai
import psutil
import pytest
import ray
import yaml
from playwright.sync_api import expect
from ray import serve
from ray.exceptions import RayActorError
from ray.serve.context import _get_global_client
from ray.serve.schema import ServeDeploySchema

from greenroom.protocols.endpoints import CHAT
from support import browsers, plain_ort, recordings, toy_graphs
from support.browsers import HOSTILE, answered, button, check_hostile, chromium, give, opened
from support.clusters import actor_records, free_port, live_actors, local_cluster
from support.http_server import image_part, png
from support.pipelines import eventually, noise, token_ids
from support.real_models import package_or_skip
from support.services import Service, listening_hosts, refusal, served

pytestmark = pytest.mark.skipif(not find_spec("cupy"), reason="without CuPy, GPUs are left alone")

CONFIGS = Path(__file__).parents[3] / "cluster"
PATIENCE = 180
HELD_AT = 24  # tokens
WHISPER = "openai/whisper-tiny"
LOSSES = re.compile(r"greenroom: (the )?(decoder|vision_encoder)-")


@pytest.fixture(scope="module")
def cluster():
    with local_cluster(gpus=(2, 2)) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def service(cluster, tiny_vlm):
    flags = ["--address", cluster.address, "--precision", "f32", "--stuck-seconds", 10]
    flags += ["--speculate", "off"]  # the tests count an answer's pieces
    with served(tiny_vlm, "--served-name", "tiny", *flags) as service:
        until_all_are_ready(service)
        yield service


def until_all_are_ready(service):
    complete = {"decoder": 4, "vision_encoder": 2, "embedding": 1}
    eventually(lambda: service.http.get("/health").json()["replicas"] == complete, PATIENCE)


def replicas(component):
    """Their actors, by the names that metrics give them."""
    names = (record["Name"] for record in live_actors(f":{component}"))
    return {
        f"{component}-{name.rpartition('#')[2]}": ray.get_actor(name, namespace="serve")
        for name in names
    }


def inside(actor, function):
    return ray.get(actor.__ray_call__.remote(lambda _: function()), timeout=PATIENCE)


@contextmanager
def patched(component, patch):
    """`patch` runs in each replica, with a `pytest.MonkeyPatch` and an event that ends it."""

    def apply():
        import builtins
        import threading

        builtins.held = pytest.MonkeyPatch(), threading.Event()
        patch(*builtins.held)

    def undo():
        import builtins

        builtins.held[0].undo()
        builtins.held[1].set()

    actors = replicas(component).values()
    for actor in actors:
        inside(actor, apply)
    try:
        yield
    finally:
        for actor in actors:
            with suppress(RayActorError):
                inside(actor, undo)


def answers_held(deployment="decoder"):
    """Each answer pauses at `HELD_AT` tokens, so that no test races a tiny model."""

    def patch(monkeypatch, _):
        from greenroom.pipeline.decode import loop, scheduler

        def next_part(self, sequence, *limits):
            is_held = len(sequence.tokens) >= sequence.prompt_len + HELD_AT
            return None if is_held else real(self, sequence, *limits)

        real = scheduler.Scheduler._next_part
        monkeypatch.setattr(loop, "FLUSH_SECONDS", 0)
        monkeypatch.setattr(scheduler.Scheduler, "_next_part", next_part)

    return patched(deployment, patch)


def ask(service, content="Hello", **parameters):
    parameters = {"max_tokens": 60, "temperature": 0} | parameters
    return service.openai.chat.completions.create(
        model="tiny",
        messages=[{"role": "user", "content": content}],
        extra_body={"ignore_eos": True},
        **parameters,
    )


class Stream:
    def __init__(self, service, *content, **parameters):
        self.chunks = ask(service, *content, stream=True, **parameters)
        self.pieces = []

    def read(self, count=None):
        while len(self.pieces) != count and (chunk := next(self.chunks, None)):
            self.pieces += filter(None, [chunk.choices[0].delta.content])
        return "".join(self.pieces)


def busiest(service):
    running = service.samples("sequences", state="running")
    return max(running, key=lambda sample: sample.value)


def test_a_replica_that_cannot_load_is_one_line_and_is_not_tried_again(cluster, tmp_path):
    """It comes before the service, since a Ray has one Serve."""
    flags = "--address", cluster.address, "--port", 0, "--backend", "native", "--decoders", 1
    line = refusal(toy_graphs.forgetful(tmp_path / "p"), *flags)
    assert line.startswith("greenroom: native declines decoder: node 'winner'")
    assert len(actor_records(":decoder")) == 1


def test_each_decoder_has_a_gpu_of_its_own_and_each_node_an_encoder(cluster, service):
    def whereabouts():
        return ray.get_runtime_context().get_node_id(), os.getenv("CUDA_VISIBLE_DEVICES")

    decoders, encoders, [embedding] = (
        sorted(inside(actor, lambda f=whereabouts: f()) for actor in replicas(name).values())
        for name in ("decoder", "vision_encoder", "embedding")
    )
    assert decoders == sorted((node, gpu) for node in cluster.nodes for gpu in "01")
    assert [node for node, _ in encoders] == sorted(cluster.nodes)
    assert set(encoders) < set(decoders)
    assert not embedding[1]


def test_every_listener_is_on_loopback(service):
    hosts = listening_hosts(psutil.Process())
    assert hosts
    assert all(host.is_loopback for host in hosts)


def test_it_answers_as_plain_onnx_runtime_does_and_counts_that(service, tiny_vlm):
    from greenroom.pipeline.prompt.text.tokenizer import Tokenizer

    answer = service.openai.completions.create(
        model="tiny", prompt=[1, 2], max_tokens=9, temperature=0, extra_body={"ignore_eos": True}
    )
    tokenizer = Tokenizer(tiny_vlm / "tokenizer.json").compiled
    assert answer.choices[0].text == tokenizer.decode(plain_ort.greedy(tiny_vlm, [1, 2], 9))
    eventually(lambda: service.metric("requests_total", route="/v1/completions", status="200") == 1)
    assert service.metric("time_to_first_token_seconds_count") == 1
    assert service.metric("time_between_tokens_seconds_count") == 8
    assert service.metric("decode_steps_total", kind="captured") == 8
    assert service.metric("replica_ready", component="decoder", backend="native") == 4


def test_the_other_protocols_pass_the_proxy(service):
    asked = {"model": "tiny", "temperature": 0}
    chat = [{"role": "user", "content": "Hello"}]
    whole = service.openai.chat.completions.create(messages=chat, max_tokens=6, **asked)
    events = service.openai.responses.create(input=chat, max_output_tokens=6, stream=True, **asked)
    client = anthropic.Anthropic(base_url=service.url, api_key="none", http_client=service.http)
    with client.beta.messages.stream(model="tiny", messages=chat, max_tokens=6) as stream:
        texts = [stream.get_final_text(), list(events)[-1].response.output_text]
    assert texts == [whole.choices[0].message.content] * 2
    counted = service.http.post("/tokenize", json={"messages": chat}).json()
    assert counted["count"] == whole.usage.prompt_tokens


def test_follow_up_turns_land_on_the_decoder_that_has_their_prefix(service):
    def cached_tokens(prompt):
        answer = service.openai.completions.create(model="tiny", prompt=prompt, max_tokens=1)
        return answer.usage.prompt_tokens_details.cached_tokens

    openings = [token_ids(seed, 70) for seed in range(6)]
    assert [cached_tokens(opening) for opening in openings] == [0] * 6
    assert all(sample.value for sample in service.samples("kv_pages", state="cached"))
    assert [cached_tokens([*opening, 5, 6]) for opening in reversed(openings)] == [64] * 6
    assert service.metric("cached_tokens_total") == 6 * 64


def test_a_request_id_is_in_every_actors_log_and_the_prompt_in_none(service):
    content = [image_part(png(noise(0))), {"type": "text", "text": "pomegranate"}]
    ask(service, content, extra_headers={"x-request-id": "needle"})
    refused = service.http.post(
        "/v1/completions", json={"prompt": "pomegranate", "grammar": "start: pomegranate ("}
    )
    assert refused.status_code == 400
    assert "the constraint is not valid" in refused.text  # says the decoder, quoting it
    assert len(refused.headers.get_list("x-request-id")) == 1

    def logs():
        folder = Path(ray._private.worker._global_node.get_logs_dir_path())
        return "".join(p.read_text(errors="ignore") for p in folder.rglob("*") if p.is_file())

    eventually(lambda: "request needle: /v1/chat/completions gave 200" in logs())
    for step in ("vision_encoder ran", "embedding ran", "decoding after", "ended at 60 tokens"):
        assert f"request needle: {step}" in logs()
    assert "pomegranate" not in logs()


def test_a_client_that_leaves_frees_its_pages(service):
    with answers_held():
        stream = Stream(service)
        stream.read(5)
        assert service.metric("kv_pages", state="held")
        stream.chunks.close()
        eventually(service.is_idle)


def test_the_proxy_drops_a_connection_that_nobody_reads_for_a_minute(service):
    def limit(proxy):
        _, server = proxy._start_http_server_task.result()
        return server.servers[0].sockets[0].getsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT)

    [record] = live_actors("ProxyActor")
    proxy = ray.get_actor(record["Name"], namespace="serve")
    eventually(lambda: ray.get(proxy.__ray_call__.remote(limit)) == 60_000)


def test_a_client_on_another_machine_is_refused(service):
    response = service.http.get("/v1/models", headers={"x-forwarded-for": "192.0.2.7"})
    assert response.json()["error"]["code"] == "address_not_allowed"


def test_a_busy_encoder_delays_no_text_and_outlasts_the_client_that_began_its_picture(service):
    def patch(monkeypatch, go_on):
        from greenroom.actors.component import ComponentActor

        real = ComponentActor._run
        monkeypatch.setattr(ComponentActor, "_run", lambda *a: go_on.wait() and real(*a))

    content = [image_part(png(noise(1)))]
    body = {"model": "tiny", "messages": [{"role": "user", "content": content}]}
    with ThreadPoolExecutor() as threads:
        with patched("vision_encoder", patch), ExitStack() as leaving:
            leaving.enter_context(service.connection("/v1/chat/completions", body))
            eventually(lambda: service.metric("requests_under_way") == 1)
            staying = threads.submit(ask, service, content)
            eventually(lambda: service.metric("requests_under_way") == 2)
            assert ask(service).usage.completion_tokens == 60
            leaving.close()
            eventually(lambda: service.metric("requests_under_way") == 1)
        assert staying.result().usage.completion_tokens == 60
    assert service.metric("failovers_total") == 0


def test_killing_a_decoder_during_20_streams_changes_none_of_them(service):
    schema = {"type": "array", "items": {"type": "integer", "maximum": 9}, "minItems": 40}
    shape = {"type": "json_schema", "json_schema": {"name": "digits", "schema": schema}}
    kinds = [{}, {"temperature": 1}, {"temperature": 1, "response_format": shape}]
    requests = [kinds[i % 3] | {"seed": i, "content": f"Number {i}?"} for i in range(20)]
    undisturbed = [ask(service, **request).choices[0].message.content for request in requests]
    assert len(set(undisturbed)) > 12

    with answers_held():
        streams = [Stream(service, **request) for request in requests]
        for stream in streams:
            stream.read(5)
        assert service.metric("sequences", state="running") == 20
        victim = busiest(service)
        os.kill(inside(replicas("decoder")[victim.labels["replica"]], os.getpid), signal.SIGKILL)
    assert [stream.read() for stream in streams] == undisturbed
    eventually(lambda: service.metric("failovers_total") == victim.value >= 5)
    eventually(service.is_idle)
    eventually(lambda: service.metric("replicas_lost_total") == 1)
    until_all_are_ready(service)


def test_a_stuck_decoder_loses_its_requests_and_is_replaced(service):
    def stick():
        import threading

        from greenroom.pipeline.decode.loop import DecodeLoop

        DecodeLoop.turn = lambda self: threading.Event().wait()

    undisturbed = ask(service).choices[0].message.content
    with answers_held():
        stream = Stream(service)
        stream.read(5)
        victim = busiest(service).labels["replica"]
        inside(replicas("decoder")[victim], stick)
    assert stream.read() == undisturbed
    eventually(lambda: victim not in replicas("decoder"), PATIENCE)
    until_all_are_ready(service)


def test_killing_the_encoders_fails_no_request(service):
    content = [image_part(png(noise(2)))]
    for actor in replicas("vision_encoder").values():
        ray.kill(actor)
    assert ask(service, content).usage.completion_tokens == 60


def test_sigterm_lets_answers_end_and_takes_no_more(service):
    undisturbed = ask(service).choices[0].message.content
    with answers_held():
        stream = Stream(service)
        stream.read(5)
        service.process.terminate()
        eventually(lambda: service.http.get("/health").json()["status"] == "draining")
        with pytest.raises(openai.InternalServerError, match="shutting down"):
            ask(service)
    assert stream.read() == undisturbed
    assert service.process.wait(PATIENCE) == 0
    said = service.process.stdout.read().splitlines()  # the tests above have lost it replicas
    assert [line for line in said if not LOSSES.match(line)] == []
    eventually(lambda: not live_actors("Serve"))


@pytest.fixture(scope="module")
def several(cluster, tiny_llama, tmp_path_factory):
    """Deployed from a config. One model is for speech, and one cannot load."""
    folder = tmp_path_factory.mktemp("several")
    config = yaml.safe_load((CONFIGS / "serve-one-machine.yaml").read_text())
    config["http_options"]["port"] = port = free_port()
    [app] = config["applications"]
    scaling = {"decoder": {"max_replicas": 2}}
    declined = {"model": str(toy_graphs.forgetful(folder / "p")), "backend": "native"}
    models = {"tiny": {"model": str(tiny_llama), "components": scaling}, "org/other": declined}
    models["cut"] = {"model": str(tiny_llama), "stages": 2, "decoders": 1}
    with suppress(pytest.skip.Exception):  # only the page's test needs it
        models["ears"] = {"model": str(package_or_skip(WHISPER)), "device": "cpu"}
    app["args"] |= {"model": None, "models": models}
    eager = {"max_replicas": 2, "target_ongoing_requests": 2, "upscale_delay_s": 0}
    eager |= {"min_replicas": 1, "look_back_period_s": 2}
    app["deployments"] = [{"name": "tiny.decoder", "autoscaling_config": eager}]
    serve.start(config["proxy_location"], config["http_options"])
    _get_global_client().deploy_apps(ServeDeploySchema(**config))  # as `serve deploy` has it done
    service = Service(f"http://127.0.0.1:{port}")
    eventually(lambda: service.health().get("status") == "degraded", PATIENCE)
    yield service
    serve.shutdown()


def test_the_page_transcribes_with_one_model_and_asks_another_about_it(several):
    def answer_with_hostile_markdown(route):
        bodies.append(route.request.post_data_json)
        route.continue_(post_data=bodies[-1] | {"structured_outputs": {"choice": [HOSTILE]}})

    package_or_skip(WHISPER)
    bodies, speech = [], (recordings.REFERENCES / "english.wav").read_bytes()
    with chromium() as browser, opened(browser, several) as page:
        page.route(f"**{CHAT}", answer_with_hostile_markdown)
        expect(page.locator("#model option")).to_have_text(["tiny", "cut", "ears"])
        page.get_by_label("Model").select_option("ears")
        give(page, "drop", "bad.wav", "audio/wav", b"words")
        give(page, "drop", "good.wav", "audio/wav", speech)
        button(page, "Send").dblclick()
        expect(page.locator(".note").last).to_contain_text("0:05 ·")
        expect(page.get_by_role("alert")).to_contain_text("bad.wav")
        heard = page.locator(".lines .text").first.text_content()

        page.get_by_label("Model").select_option("tiny")
        answer = answered(browsers.ask(page, "Sum it up"))
        page.reload()
        check_hostile(answer)
        expect(page.get_by_label("Model")).to_have_value("tiny")
    [(model, [question])] = [(body["model"], body["messages"]) for body in bodies]
    assert model == "tiny"
    assert question["content"].startswith(f"Transcript of good.wav:\n{heard}")


def test_serve_deploys_several_models_and_scales_one(several):
    def decoders():
        return several.health()["models"]["tiny"]["replicas"]["decoder"]

    assert decoders() == 1
    with pytest.raises(openai.InternalServerError, match="org/other failed to load: native decl"):
        several.openai.completions.create(model="org/other", prompt="a")
    eventually(lambda: several.health()["models"]["cut"]["status"] == "ready", PATIENCE)
    ask = partial(several.openai.completions.create, prompt="a", temperature=1, seed=1)
    for stage in live_actors("Stage"):  # all of its stages start anew, and the request waits
        os.kill(stage["Pid"], signal.SIGKILL)
    assert ask(model="cut").choices == ask(model="tiny").choices
    assert [again["Pid"] != stage["Pid"] for again in live_actors("Stage")] == [True]
    with answers_held("tiny.decoder"):
        streams = [Stream(several) for _ in range(6)]
        eventually(lambda: decoders() == 2, PATIENCE)
    assert len({stream.read() for stream in streams}) == 1
