"""The embedded Ray, watched from outside the process that starts it."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, suppress

import av
import psutil
import pytest
import ray

import greenroom
from greenroom.cluster.connection import connected
from greenroom.cluster.guard import thread_locals_kept, without_cloud_probes
from support import plain_ort
from support.clusters import actor_pids
from support.pipelines import PICTURES, eventually
from support.services import is_gone, listening_hosts

GREENROOM = [sys.executable, "-m", "greenroom"]
USUAL_AGENT_PORT = 52365
WAITING_PROGRAM = """
import signal, sys, greenroom
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's `&` leaves it ignored
signal.signal(signal.SIGTERM, lambda *_: sys.exit())
with greenroom.load(sys.argv[1]) as pipe:
    pipe.generate("hi", max_tokens=2)
    print("ready", flush=True)
    input()
print("left", flush=True)
input()
"""


@pytest.mark.parametrize("ending", ["leave", "ctrl-c", "sigterm"])
def test_it_listens_on_loopback_and_leaves_nothing_behind(tiny_llama, tmp_path, ending):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, "-c", WAITING_PROGRAM, tiny_llama]
    environment = os.environ | {"HOME": str(tmp_path)}
    with subprocess.Popen(
        command, **pipes, text=True, cwd=tmp_path, env=environment, process_group=0
    ) as program:
        assert program.stdout.readline() == "ready\n"
        children = psutil.Process(program.pid).children(recursive=True)
        hosts = listening_hosts(psutil.Process(program.pid))

        if ending == "ctrl-c":
            os.killpg(program.pid, signal.SIGINT)
            program.wait(60)
        elif ending == "sigterm":
            program.terminate()
            program.wait(60)
        else:
            print(file=program.stdin, flush=True)
            assert program.stdout.readline() == "left\n"
        eventually(lambda: all(map(is_gone, children)), seconds=20)  # Ray's agents linger for 60
        _, errors = program.communicate("\n")

    assert len(children) > 3
    assert hosts
    assert all(host.is_loopback for host in hosts)
    assert not (tmp_path / ".ray").exists()
    if ending != "ctrl-c":
        assert errors == ""


def test_a_run_attempts_no_outside_connection(tiny_vlm, tmp_path):
    """In a namespace with loopback only, the kernel counts each packet that had nowhere to go."""
    unshare = ["unshare", "--net", *([] if os.geteuid() == 0 else ["--map-root-user"])]
    if not (shutil.which("unshare") and shutil.which("ip")) or subprocess.call([*unshare, "true"]):
        pytest.skip("needs unshare, iproute2 and the right to make a network namespace")
    script = 'ip link set lo up && "$@" && cat /proc/net/snmp /proc/net/snmp6 > counters'
    run = [*GREENROOM, "run", tiny_vlm, "hi", "--image", PICTURES / "cat.png", "--max-tokens", "4"]
    switches = ("ORT_DISABLE", "HF_HUB", "RAY_")  # the product must not lean on the tests' own
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(switches)
    }
    command = [*unshare, "sh", "-c", script, "sh", *run]
    subprocess.run(command, check=True, cwd=tmp_path, env=environment, capture_output=True)

    lines = [line.split() for line in (tmp_path / "counters").read_text().splitlines()]
    ipv4 = dict(zip(*(line for line in lines if line[0] == "Ip:"), strict=True))
    assert int(ipv4["OutRequests"]) > 0
    assert ipv4["OutNoRoutes"] == "0"
    assert ["Ip6OutNoRoutes", "0"] in lines


def test_a_fork_from_its_thread_survives_a_program_that_has_used_pyav():
    av.VideoFrame(640, 480, "yuv420p").reformat(format="rgb24", threads=2)

    def start_as_ray_does():
        with thread_locals_kept():
            subprocess.run(["true"], preexec_fn=lambda: None, check=True)

    thread = threading.Thread(target=start_as_ray_does, daemon=True)
    thread.start()
    thread.join(30)
    assert not thread.is_alive()


def test_only_the_dashboard_gets_a_home_with_a_cluster_config(tmp_path):
    start = without_cloud_probes(lambda *args, env_updates=None, **_: env_updates, tmp_path)
    assert start(["x"], "raylet", fate_share=True) is None
    updates = start(["x"], "dashboard", fate_share=True, env_updates={"KEPT": "1"})
    assert (updates["HOME"], updates["KEPT"]) == (str(tmp_path), "1")
    assert (tmp_path / "ray_bootstrap_config.yaml").read_text() == "{}"


def test_it_starts_beside_another_ray_and_is_joined_and_left_running(
    tiny_llama, tmp_path, monkeypatch
):
    monkeypatch.delenv("RAY_worker_niceness", raising=False)
    expected, environment = plain_ort.greedy(tiny_llama, [1, 2], 3), dict(os.environ)
    with ExitStack() as stack:
        with suppress(OSError):  # then another Ray has it already
            stack.enter_context(socket.create_server(("127.0.0.1", USUAL_AGENT_PORT)))
        stack.enter_context(connected())
        [node] = ray.nodes()
        assert node["DashboardAgentListenPort"] not in (-1, USUAL_AGENT_PORT)

        pipes = []  # loaded by a thread that ends, as in a web server
        loader = threading.Thread(
            target=lambda: pipes.append(greenroom.load(tiny_llama, precision="f32"))
        )
        loader.start()
        loader.join()
        with pipes[0] as pipe:
            [decoder] = actor_pids("Decoder")
            assert psutil.Process(decoder).nice() == os.nice(0)  # it does not give way
            assert pipe.generate(input_ids=[1, 2], max_tokens=3).tokens == expected

        address = ray.get_runtime_context().gcs_address
        options = ["--input-ids", "1,2", "--max-tokens", "3", "--precision", "f32", "--json"]
        command = [*GREENROOM, "run", tiny_llama, "--address", address, *options]
        joined = subprocess.run(command, check=True, cwd=tmp_path, capture_output=True, text=True)
        assert f'"tokens": {expected}' in joined.stdout
        assert ray.get(ray.put(5)) == 5
    assert not ray.is_initialized()
    assert {name for name in os.environ.keys() - environment if name.startswith("RAY_")} <= {
        "RAY_CLIENT_MODE"
    }
