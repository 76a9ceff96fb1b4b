"""`greenroom serve` on its own machine, and its configuration."""

import socket
from pathlib import Path

import psutil
import pytest
import yaml
from ray.serve.schema import ServeDeploySchema

from greenroom import InputError
from greenroom.cluster.nodes import Node
from greenroom.cluster.placement import place
from greenroom.pipeline.package.reader import read_package
from greenroom.serve.config import ServiceConfig
from support.pipelines import eventually
from support.services import is_gone, listening_hosts, refusal, served

CONFIGS = Path(__file__).parents[3] / "cluster"


@pytest.mark.parametrize("flags", [[], ["--in-process"]], ids=["on Ray", "in process"])
def test_it_serves_on_loopback_and_leaves_nothing_behind(tiny_llama, flags):
    with served(tiny_llama, "--no-page", "--api-key", "none", *flags) as service:
        [model] = service.openai.models.list()
        answer = service.openai.completions.create(model=model.id, prompt="a", max_tokens=3)
        statuses = [service.http.get(path).status_code for path in ("/health", "/metrics", "/")]
        server = psutil.Process(service.process.pid)
        hosts, children = listening_hosts(server), server.children(recursive=True)
        service.process.terminate()
        assert (service.process.stdout.read(), service.process.wait()) == ("", 0)
    assert (model.id, answer.usage.completion_tokens) == ("tiny-llama", 3)
    assert statuses == [200, 401, 404]
    assert {str(host) for host in hosts} == {"127.0.0.1"}
    eventually(lambda: all(map(is_gone, children)), seconds=20)


def test_a_port_in_use_is_one_line(tiny_llama):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        line = refusal(tiny_llama, "--port", port)
    assert line == f"greenroom: cannot listen on 127.0.0.1:{port}: Address already in use"


def test_the_network_without_a_key_is_refused_before_the_model_is_looked_for(monkeypatch):
    monkeypatch.delenv("GREENROOM_API_KEY", raising=False)
    assert refusal("no/model", "--host", "0.0.0.0").endswith("with --allow-anyone")


def test_flags_go_over_the_file_and_that_over_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("GREENROOM_API_KEY", "of-the-environment")
    (file := tmp_path / "c.yaml").write_text("model: a/b\nmax-queue: 7\nport: 1\ndecoders: 2\n")
    config = ServiceConfig.resolve(file, port=2, decoders=None)
    [model] = config.models
    assert (model.max_queue, config.hosting.port, model.engine.decoders) == (7, 2, 2)
    assert config.http.api_key.get_secret_value() == "of-the-environment"
    assert model.served_name == "a/b"


@pytest.mark.parametrize(
    ("given", "problem"),
    [
        ({"model": None}, "model: name one"),
        ({"max_queue": 0}, "max_queue: Input should be greater"),
        ({"port": 70_000}, "port: Input should be less than 65536"),
        ({"decoders": 0}, "decoders: Input should be greater"),
        ({"host": "::"}, "host :: is on the network"),
        ({"allow_anyone": True, "api_key": "k"}, "allow_anyone contradicts the API key"),
        ({"replicas": 2}, "replicas: unknown option"),
    ],
)
def test_a_wrong_setting_is_named(given, problem):
    with pytest.raises(InputError, match=problem):
        ServiceConfig.resolve(**{"model": "a/b"} | given)


def test_the_config_for_several_gpus_is_serves_and_fits_four(tiny_vlm):
    schema = ServeDeploySchema(**yaml.safe_load((CONFIGS / "serve-gpus.yaml").read_text()))
    config = ServiceConfig.resolve(**schema.applications[0].args, api_key="k")
    engine = config.models[0].engine
    placed = place(read_package(tiny_vlm), engine, [Node("a", config.hosting.gpus)], "node")
    decoder, encoder = placed["decoder"], placed["vision_encoder"]
    most_decoders = engine.own("decoder").max_replicas
    assert most_decoders * decoder.gpu_share + encoder.replicas * encoder.gpu_share == 4
    assert config.http.host == schema.http_options.host
