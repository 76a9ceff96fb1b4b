"""What the files in cluster/ hand to Ray and to greenroom is what those take."""

import shlex
from pathlib import Path

import jsonschema
import pytest
import ray
import typer
import yaml
from ray.runtime_env import RuntimeEnv
from ray.serve.schema import ServeDeploySchema

from greenroom import InputError
from greenroom.cli.main import app
from greenroom.cluster import shipping
from greenroom.serve.config import ServiceConfig

FOLDER = Path(shipping.__file__).parent
KUBERAY = Path(__file__).parents[1] / "reference/kuberay.yaml"


def read(name):
    return yaml.safe_load((FOLDER / name).read_text())


def check_against_its_crd(text):
    """A field that KubeRay does have, but that is new here, needs `make_kuberay.py` run again."""
    manifest, schemas = yaml.safe_load(text), yaml.safe_load(KUBERAY.read_text())
    jsonschema.validate(manifest, schemas[f"{manifest['apiVersion']} {manifest['kind']}"])


@pytest.mark.parametrize("path", sorted(FOLDER.glob("kuberay/*.yaml")), ids=lambda path: path.name)
def test_kuberays_crd_takes_the_manifest_but_not_a_slip_in_it(path):
    check_against_its_crd(text := path.read_text())
    for right, wrong, complaint in [
        ("tolerations:", "toleration:", "'toleration' was unexpected"),
        ("mode: token", "mode: tokens", "is not one of"),
        ('num-gpus: "0"', "num-gpus: 0", "is not of type 'string'"),
        ("memory: 32Gi", "memory: 32GB", "32GB"),
        ("- groupName: gpu", "-", "'groupName' is a required property"),
    ]:
        with pytest.raises(jsonschema.ValidationError, match=complaint):
            check_against_its_crd(text.replace(right, wrong))


def test_the_rayjob_runs_a_command_that_exists():
    spec = read("kuberay/rayjob.yaml")["spec"]
    program, name, *arguments = shlex.split(spec["entrypoint"])
    parsed = typer.main.get_command(app).commands[name].make_context(name, arguments)
    assert (program, parsed.params["output"]) == ("greenroom", "s3://my-bucket/answers.parquet")
    assert spec["rayClusterSpec"]["rayVersion"].split(".")[:2] == ray.__version__.split(".")[:2]


def test_the_rayservice_has_a_gpu_for_each_decoder(monkeypatch):
    monkeypatch.setenv("GREENROOM_API_KEY", "k")
    spec = read("kuberay/rayservice.yaml")["spec"]
    [application] = ServeDeploySchema(**yaml.safe_load(spec["serveConfigV2"])).applications
    [workers] = spec["rayClusterConfig"]["workerGroupSpecs"]
    [model] = ServiceConfig.resolve(**application.args).models
    assert model.engine.decoders == workers["replicas"]


def test_no_config_that_listens_on_the_network_starts_without_a_key(monkeypatch):
    monkeypatch.delenv("GREENROOM_API_KEY", raising=False)
    on_kubernetes = yaml.safe_load(read("kuberay/rayservice.yaml")["spec"]["serveConfigV2"])
    for config in (on_kubernetes, read("serve-gpus.yaml")):
        with pytest.raises(InputError, match="GREENROOM_API_KEY"):
            ServiceConfig.resolve(**config["applications"][0]["args"])
    assert read("serve-one-machine.yaml")["http_options"]["host"] == "127.0.0.1"


def test_pip_is_given_the_dependencies_without_the_extras(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shipping.pack(Path("build/job"))
    environment = RuntimeEnv(**read("runtime_env_pip.yaml"))
    packages = " ".join(environment.pip_config()["packages"])
    assert ("tokenizers" in packages, "pytest" in packages) == (True, False)
    for data in ("kernels/cuda/csrc/*.cuh", "pipeline/speech/silero/*.onnx"):
        assert any(Path(environment["py_modules"][0]).glob(data))
