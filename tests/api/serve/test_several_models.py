"""Several models on one port. `test_on_a_cluster.py` deploys them on Ray."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import openai
import pytest

from greenroom import InputError, ModelError
from greenroom.actors.component import ComponentActor
from greenroom.actors.decoder import DecoderActor
from greenroom.actors.driver import pool
from greenroom.cluster.nodes import Node
from greenroom.pipeline.errors import OverloadedError, ReplicaLostError
from greenroom.pipeline.prompt.text.tokenizer import Tokenizer
from greenroom.protocols.endpoints import COMPLETIONS
from greenroom.serve import app, front, in_process, lineup
from greenroom.serve.config import ServiceConfig
from greenroom.serve.http import catalog, queues
from greenroom.serve.lineup import Lineup
from support import plain_ort, toy_graphs
from support.clusters import free_port
from support.pipelines import eventually
from support.services import Service, served

QUEUE = 40  # more than any pool of threads


@contextmanager
def running(**given):
    config = ServiceConfig.resolve(in_process=True, precision="f32", threads=1, **given)
    with in_process.running(config, Lineup.of(config.models), port := free_port()):
        service = Service(f"http://127.0.0.1:{port}")
        with service.http:
            yield service


@pytest.fixture(scope="module")
def declined(tmp_path_factory):
    return {"model": toy_graphs.forgetful(tmp_path_factory.mktemp("p") / "p"), "backend": "native"}


@pytest.fixture(scope="module")
def service(tiny_llama, tiny_vlm, declined):
    models = {
        "text": {"model": tiny_llama, "max_queue": QUEUE},
        "missing": "no such folder",
        "org/eyes": {"model": tiny_vlm, "max_context": 64},
        "declined": declined,
    }
    with running(models=models) as service:
        yield service


def complete(service, model, prompt=(1, 2)):
    return service.openai.completions.create(
        model=model, prompt=prompt, max_tokens=6, temperature=0, extra_body={"ignore_eos": True}
    )


def test_each_name_gets_its_own_model_and_options(service, tiny_llama, tiny_vlm):
    for name, package in {"text": tiny_llama, "org/eyes": tiny_vlm}.items():
        tokenizer, answer = Tokenizer(package / "tokenizer.json").compiled, complete(service, name)
        assert answer.model == name
        assert answer.choices[0].text == tokenizer.decode(plain_ort.greedy(package, [1, 2], 6))
        assert service.metric("generated_tokens_total", model=name) == 6
    assert complete(service, "text", [5] * 70).usage.prompt_tokens == 70
    with pytest.raises(openai.BadRequestError, match="64"):
        complete(service, "org/eyes", [5] * 70)
    listed = {model.id: model.input_modalities for model in service.openai.models.list()}
    assert listed == {"text": ["text"], "org/eyes": ["text", "image"]}


@pytest.mark.parametrize(("model", "status"), [("gpt-4o", 404), (None, 400), ([], 400)])
def test_a_request_for_none_of_them_is_told_their_names(service, model, status):
    response = service.http.post(COMPLETIONS, json={"model": model, "prompt": "a"})
    assert response.status_code == status
    assert "'text', 'missing', 'org/eyes'" in response.json()["error"]["message"]


@pytest.mark.parametrize(("name", "cause"), [("missing", "no folder"), ("declined", "winner")])
def test_one_that_cannot_load_is_named_everywhere(service, name, cause):
    with pytest.raises(
        openai.InternalServerError, match=f"{name} failed to load.*{cause}"
    ) as error:
        complete(service, name)
    assert error.value.response.headers["x-should-retry"] == "false"
    health = service.http.get("/health")
    assert (health.status_code, health.json()["status"]) == (200, "degraded")
    assert health.json()["models"][name]["status"] == "failed"
    assert [service.metric("model_ready", model=model) for model in (name, "text")] == [0, 1]
    eventually(lambda: service.metric("requests_total", model=name, status="503") == 1)


def test_a_flood_takes_neither_the_queue_nor_the_threads_of_another(service, monkeypatch):
    def prepare(actor, *arguments):
        if actor._spec.folder.name == "tiny-llama":
            go_on.wait()
        return real(actor, *arguments)

    go_on, real = threading.Event(), DecoderActor._prepare
    monkeypatch.setattr(DecoderActor, "_prepare", prepare)
    with ExitStack() as flood:
        flood.callback(go_on.set)
        for _ in range(QUEUE):
            flood.enter_context(service.connection(COMPLETIONS, {"model": "text", "prompt": "a"}))
        eventually(lambda: service.metric("requests_under_way", model="text") == QUEUE)
        with pytest.raises(openai.RateLimitError, match="the queue of text is full"):
            complete(service, "text")
        assert complete(service, "org/eyes").usage.completion_tokens == 6
    eventually(service.is_idle)


def test_nor_its_share_of_the_bytes():
    def arrive(queue):
        place = queues.Place(entrance)
        place.body_bytes = queues.MAX_HELD_BYTES // 3
        place.move_to(queue)

    entrance, first, second = (queues.Queue(name, 9, share=0.5) for name in "abc")
    arrive(first)
    with pytest.raises(OverloadedError, match="b is full: its requests hold 341 MiB"):
        arrive(first)
    arrive(second)


def test_one_that_dies_is_named_and_leaves_the_others_serving(service, monkeypatch):
    def require_open(actor):
        if actor._spec.folder.name == "tiny-llama":
            raise ReplicaLostError("it is dead")

    def health():
        return service.http.get("/health").json()["models"]["text"]["status"]

    with monkeypatch.context() as patch:
        patch.setattr(pool, "PATIENCE_SECONDS", 0)
        patch.setattr(DecoderActor, "_require_open", require_open)
        with pytest.raises(openai.InternalServerError, match="text: there is no decoder"):
            complete(service, "text")
        assert health() == "recovering"
        assert complete(service, "org/eyes").usage.completion_tokens == 6
    eventually(lambda: health() == "ready")


def test_one_that_is_slow_to_load_keeps_no_other_waiting(tiny_llama, monkeypatch):
    def open_slowly(actor):
        if actor._options.max_context:
            go_on.wait()
        return real(actor)

    def serve():
        with in_process.running(config, Lineup.of(config.models), port) as started:
            return started.names

    go_on, real, port = threading.Event(), DecoderActor._open, free_port()
    monkeypatch.setattr(DecoderActor, "_open", open_slowly)
    monkeypatch.setattr(catalog, "_LOADING_PATIENCE_SECONDS", 0)
    models = {"slow": {"model": tiny_llama, "max_context": 64}, "quick": tiny_llama}
    config = ServiceConfig.resolve(models=models, in_process=True, threads=1)
    service = Service(f"http://127.0.0.1:{port}")
    with ThreadPoolExecutor() as threads, service.http, ExitStack() as stack:
        stack.callback(go_on.set)
        names = threads.submit(serve)
        eventually(lambda: service.health().get("models", {}).get("quick", {}).get("replicas"))
        assert complete(service, "quick").usage.completion_tokens == 6
        assert service.health()["status"] == "loading"
        with pytest.raises(openai.InternalServerError, match="slow is loading"):
            complete(service, "slow")
    assert names.result() == ["slow", "quick"]


def test_one_that_failed_is_tried_again(tiny_llama, tiny_vlm, monkeypatch):
    def refuse(actor):
        raise ModelError("no memory")

    monkeypatch.setattr(front, "_RETRY_SECONDS", 0.05)
    with ExitStack() as stack:
        with monkeypatch.context() as patch:
            patch.setattr(ComponentActor, "_open", refuse)
            service = stack.enter_context(running(models={"text": tiny_llama, "eyes": tiny_vlm}))
            assert service.health()["status"] == "degraded"
        eventually(lambda: service.health()["status"] == "ready")
        assert complete(service, "eyes").usage.completion_tokens == 6


def test_a_server_of_which_none_loads_names_each_cause(declined):
    with pytest.raises(ModelError, match=r"no model loads\. a: there is no folder.*; b: native"):
        running(models={"a": "no such folder", "b": declined}).__enter__()


def test_one_that_cannot_be_read_or_placed_keeps_no_other_off_ray(tiny_llama, monkeypatch):
    def open_package(model, options):
        if model == "theirs":
            raise PermissionError(13, "Permission denied")
        return real(model, options)

    real = lineup.open_package
    monkeypatch.setattr(lineup, "open_package", open_package)
    monkeypatch.setattr(app, "working_nodes", lambda **_: [Node("a", 0)])
    monkeypatch.setattr(app.SharedPackage, "of", lambda *_: SimpleNamespace(find=None))
    models = {"a": "theirs", "b": {"model": tiny_llama, "device": "cuda"}, "c": tiny_llama}
    config = ServiceConfig.resolve(models=models)
    ingress = app.application(config, Lineup.of(config.models))._bound_deployment
    *_, deployed, failures = ingress.init_args
    assert list(deployed) == ["c"]
    assert "Permission denied" in str(failures["a"])
    assert "needs a GPU" in str(failures["b"])


def test_the_command_takes_several_with_a_name_for_each(tiny_llama, tiny_vlm):
    names = ["--served-name", "a", "--served-name", "b"]
    with served(tiny_llama, tiny_vlm, *names, "--in-process") as service:
        assert [model.id for model in service.openai.models.list()] == ["a", "b"]


def test_a_models_own_options_go_over_those_for_all(tmp_path):
    (file := tmp_path / "c.yaml").write_text(
        "max-queue: 7\nprecision: int4\n"
        "models:\n- a/b\n- {model: a/b, served-name: c, precision: f32}"
    )
    models = ServiceConfig.resolve(file, precision="int8").models
    found = [(model.served_name, model.max_queue, model.engine.precision) for model in models]
    assert found == [("a/b", 7, "int8"), ("c", 7, "f32")]
    assert [model.model for model in ServiceConfig.resolve(file, model="d/e").models] == ["d/e"]


@pytest.mark.parametrize(
    ("given", "problem"),
    [
        ({"models": []}, "models: it must list one or more"),
        ({"models": "a/b"}, "models: it must list one or more"),
        ({"model": "e"}, "there is `models` too"),
        ({"models": ["a", "a"]}, "two models are called 'a'"),
        ({"served_name": "e"}, "served_name belongs to one model"),
        ({"decoders": 0}, "^decoders: Input should be greater"),
        ({"models": ["a", {"model": "b", "decoders": 0}]}, r"^models\.1: decoders: Input should"),
        ({"models": ["a", {"precision": "f32"}]}, r"^models\.1: model: Field required"),
        ({"models": [{"model": "a", "nme": "b"}]}, "nme: unknown option"),
        ({"models": [{"model": "a", "port": 1}]}, "port is the whole server's"),
    ],
)
def test_a_wrong_list_is_named(given, problem):
    with pytest.raises(InputError, match=problem):
        ServiceConfig.resolve(**{"models": ["a", "b"]} | given)
