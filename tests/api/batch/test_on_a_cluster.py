"""Batches on one local cluster of two nodes, with Ray's job server."""

import gc
import json
import logging
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import ray
from PIL import Image

import greenroom
from greenroom import process
from greenroom.batch.engines import false_alarm
from greenroom.cluster import shipping
from support.batches import prompts, read_jsonl, saved_rows, write_jsonl
from support.clusters import actor_pids, free_port, live_actors, local_cluster
from support.pipelines import eventually, noise

BIN = Path(sys.executable).parent
BATCH = [BIN / "greenroom", "batch", "--device=cpu", "--threads=1"]
PATIENCE = 600
RAYS_ERROR = "core_worker.cc"  # in the lines that its C++ writes to standard error


@pytest.fixture(scope="module")
def cluster():
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as scratch:
        patch.setenv("RAY_TMPDIR", scratch)
        patch.setenv("PATH", str(BIN), prepend=os.pathsep)  # as in a node's image
        with local_cluster(gpus=(0, 0), job_server=True) as started:
            # As `ray start` does. Without it, a job may be sent to any Ray on this machine.
            Path(scratch, "ray", "ray_current_cluster").write_text(started.address)
            yield started


def alone(model, *prompt, **options):
    with greenroom.load(model, in_process=True, device="cpu", threads=1) as pipe:
        return pipe.generate(*prompt, **options).text


def finished(*command, cwd):
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=PATIENCE)


@contextmanager
def running(command, **options):
    with subprocess.Popen(command, **options) as child:
        try:
            yield child
        finally:
            child.kill()


def test_process_takes_pictures_as_paths_bytes_and_arrays(
    cluster, tiny_vlm, tmp_path, caplog, capfd
):
    def warn(picture):
        logging.getLogger("greenroom.media").warning("a worker warns")

    Image.fromarray(noise(0)).save(path := tmp_path / "a.png")
    cells = [[str(path)] * 2, path.read_bytes(), noise(1), b"no picture"]
    blocks = [
        ray.data.from_items([{"id": number, "image": cell}]) for number, cell in enumerate(cells)
    ]
    with greenroom.load(tiny_vlm, device="cpu", threads=1) as pipe:
        with pytest.raises(greenroom.InputError, match="threads is an option of `load`"):
            process(blocks[0], pipe, threads=2)
        with pytest.raises(greenroom.InputError, match="colour: unknown option"):
            process(blocks[0], pipe, colour=2)
        pictures = blocks[0].union(*blocks[1:])
        answers = process(pictures, pipe, prompt="hi", max_tokens=5, preprocessor=warn)
        rows = sorted(answers.drop_columns(["image"]).take_all(), key=lambda row: row["id"])
    assert "a worker warns" in caplog.messages
    assert RAYS_ERROR not in capfd.readouterr().err
    images = [[path] * 2, [path], [noise(1)]]
    assert [row["text"] for row in rows[:3]] == [
        alone(tiny_vlm, "hi", images=i, max_tokens=5) for i in images
    ]
    assert [row["error"] for row in rows] == [None] * 3 + [
        "image 1 is not an image in a known format"
    ]


def test_all_but_the_false_alarm_reaches_standard_error(capfd):
    def write(seconds):
        with false_alarm._without_lines_that_hold(b"false"):
            os.write(2, b"a real error\na false one\n")
            time.sleep(seconds)

    with ThreadPoolExecutor() as threads:
        list(threads.map(write, [0.05, 0.1]))
    os.write(2, b"a later false one\n")
    assert capfd.readouterr().err == "a real error\n" * 2 + "a later false one\n"


def test_a_model_given_by_name_lives_as_long_as_its_dataset(cluster, tiny_llama):
    schema = {"properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    options = {"json_schema": schema | {"type": "object", "additionalProperties": False}}
    options |= {"temperature": 1, "seed": 1}
    chats = [{"messages": [{"role": "user", "content": f"{n}?"}]} for n in range(10)]
    answers = process(ray.data.from_items(chats), tiny_llama, device="cpu", threads=1, **options)
    answers = answers.select_columns(["messages", "text", "ok"])  # which keeps the model alive
    gc.collect()
    rows = answers.take_all()
    assert len(rows) == len(chats)
    for row in rows:
        assert row["text"] == alone(tiny_llama, row["messages"], **options)
        assert json.loads(row["text"]) == {"ok": row["ok"]}
    assert {actor["Address"]["NodeID"] for actor in live_actors("Decoder")} == {*cluster.nodes}
    del answers
    eventually(lambda: gc.collect() >= 0 and not live_actors("Decoder"))


def test_submit_carries_the_kernels_to_every_node_and_follows_the_job(cluster, tiny_vlm, tmp_path):
    (tmp_path / "my scans").mkdir()
    Image.fromarray(noise(0)).save(path := tmp_path / "my scans/a.png")
    (tmp_path / "my scans/b.png").write_bytes(b"no picture")
    schema = {"enum": ["cat", "dog"]}
    (tmp_path / "pet.json").write_text(json.dumps(schema))
    prompt = '-it\'s `$HOME`; "so"\n?'
    flags = [f"--prompt={prompt}", "--json-schema=pet.json", "--stop=x y", "--no-cache"]
    command = [*BATCH, tiny_vlm, "my scans", "out.jsonl", *flags, "--submit", cluster.job_url]
    kernels, log = {}, tmp_path / "log"

    def has_ended():
        for pid in {*actor_pids("Decoder")} - kernels.keys():
            with suppress(psutil.Error):
                maps = (each.path for each in psutil.Process(pid).memory_maps())
                kernels.update((pid, path) for path in maps if "kernels/cpu/_portable" in path)
        time.sleep(0.2)
        return job.poll() is not None

    with log.open("w") as errors, running(command, cwd=tmp_path, stderr=errors) as job:
        eventually(has_ended, PATIENCE)
    said = log.read_text()
    assert (job.returncode, "[1 row done, 1 failed" in said) == (3, True), said
    assert RAYS_ERROR not in said
    assert len({path for path in kernels.values() if "py_modules_files" in path}) == 2
    good, bad = read_jsonl(tmp_path / "out.jsonl")
    assert good["value"] == json.loads(alone(tiny_vlm, prompt, images=[path], json_schema=schema))
    assert "b.png is not an image" in bad["error"]
    settings = json.loads((tmp_path / "out.jsonl.progress/job.json").read_text())["settings"]
    assert settings == {"prompt": prompt, "json_schema": schema, "stop": ["x y"]}


def test_a_job_server_that_is_not_there_is_one_line(tiny_llama, tmp_path):
    url = f"http://127.0.0.1:{free_port()}"
    job = finished(*BATCH, tiny_llama, "in.csv", "out.csv", "--submit", url, cwd=tmp_path)
    assert (job.returncode, job.stderr) == (
        1,
        f"greenroom: cannot reach {url}: Connection refused\n",
    )


def test_ray_job_submit_carries_the_kernels_that_git_ignores(cluster, tmp_path):
    (tmp_path / ".gitignore").write_text("*.so\n/build/\n")
    packed = finished(sys.executable, "-m", shipping.__name__, "build/job", cwd=tmp_path)
    assert packed.returncode == 0, packed.stderr
    environment = shutil.copy(Path(shipping.__file__).with_name("runtime_env.yaml"), tmp_path)
    submit = BIN / "ray", "job", "submit", "--address", cluster.job_url, "--runtime-env"
    look = "import greenroom.kernels.cpu as cpu, os; print(os.listdir(*cpu.__path__), cpu)"
    job = finished(*submit, environment, "--", "python", "-c", look, cwd=tmp_path)
    assert re.search(r"_portable\S*\.so.*py_modules_files", job.stdout), job.stdout + job.stderr


def test_2000_rows_survive_the_driver_a_decoder_and_a_node(cluster, tiny_llama, tmp_path):
    """It takes a node from the cluster, so it comes last."""
    questions, output = prompts(125), tmp_path / "out.jsonl"
    table = write_jsonl(tmp_path / "t.jsonl", questions * 16)
    batch = [*BATCH, "--max-tokens=48", "--ignore-eos", "--temperature=1", "--seed=7", tiny_llama]
    once = write_jsonl(tmp_path / "once.jsonl", questions), "answers.jsonl", "--in-process"
    assert finished(*batch, *once, cwd=tmp_path).returncode == 0
    command = [*batch, table, output, "--address", cluster.address]

    def after_more_rows(disturb):
        before = len(saved_rows(output))
        eventually(lambda: time.sleep(0.1) or len(saved_rows(output)) > before, PATIENCE)
        disturb()
        assert len(saved_rows(output)) < 2000 - 256, "too few rows were left to disturb"

    with running(command) as driver:
        after_more_rows(driver.kill)
    eventually(lambda: not live_actors("Decoder"))
    with running(command) as driver:
        head = cluster.nodes[0]

        def kill_decoder():
            [pid] = [a["Pid"] for a in live_actors("Decoder") if a["Address"]["NodeID"] == head]
            os.kill(pid, signal.SIGKILL)

        after_more_rows(kill_decoder)
        after_more_rows(lambda: cluster.kill_node(cluster.nodes[1]))
        assert driver.wait(PATIENCE) == 0
    assert output.read_bytes() == (tmp_path / "answers.jsonl").read_bytes() * 16
    assert len(saved_rows(output)) == 2000  # none was done again once it was saved
