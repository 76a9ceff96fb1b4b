"""A guarded Ray cluster of several nodes on this machine. Its GPUs are only a count."""

import socket
from contextlib import ExitStack, contextmanager, suppress

import psutil
import pytest
import ray
from ray._private.node import Node
from ray._private.parameter import RayParams

from greenroom.cluster.connection import connected
from support.pipelines import eventually

_STORE_BYTES = 200 << 20
# So that a killed node is missed within seconds, and yet a busy one is not given up.
_NODE_CHECKS = {"health_check_initial_delay_ms": 1000, "health_check_period_ms": 500}


class LocalCluster:
    def __init__(self, cpus):
        context = ray.get_runtime_context()
        self.address = context.gcs_address
        self.job_url = None
        self.nodes = [context.get_node_id()]  # the head comes first
        self._cpus = cpus
        self._workers = {}

    def add_node(self, gpus=0):
        params = RayParams(
            gcs_address=self.address,
            node_ip_address="127.0.0.1",
            num_cpus=self._cpus,
            num_gpus=gpus,
            object_store_memory=_STORE_BYTES,
            min_worker_port=0,
            max_worker_port=0,
            node_manager_port=0,
            dashboard_agent_listen_port=0,
            include_log_monitor=False,
            # Nodes that share this folder break each other's installs.
            runtime_env_dir_name=f"runtime_resources_{len(self.nodes)}",
        )
        node = Node(params, head=False, shutdown_at_exit=False, spawn_reaper=False)
        self._workers[node.node_id] = node
        self.nodes.append(node.node_id)
        eventually(lambda: any(n["NodeID"] == node.node_id and n["Alive"] for n in ray.nodes()))
        return node.node_id

    def kill_node(self, node_id):
        """With no warning, as a power cut would."""
        node = self._workers.pop(node_id)
        daemons = [psutil.Process(process.pid) for _, process in node.live_processes()]
        for process in [*daemons, *(c for d in daemons for c in d.children(recursive=True))]:
            with suppress(psutil.Error):
                process.kill()
        node.kill_all_processes(check_alive=False, wait=True)

    def close(self):
        for node_id in list(self._workers):
            self.kill_node(node_id)


@contextmanager
def local_cluster(gpus=(2, 2), cpus=2, job_server=False):
    """A node for each entry of `gpus`. This process is connected, and its children may join."""
    assert not ray.is_initialized()
    dashboard = {"include_dashboard": True, "dashboard_port": free_port()} if job_server else {}
    with ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        stack.enter_context(
            connected(
                num_cpus=cpus,
                num_gpus=gpus[0],
                object_store_memory=_STORE_BYTES,
                _system_config=_NODE_CHECKS,
                **dashboard,
            )
        )
        cluster = LocalCluster(cpus)
        stack.callback(cluster.close)
        if job_server:
            cluster.job_url = f"http://127.0.0.1:{dashboard['dashboard_port']}"
        for count in gpus[1:]:
            cluster.add_node(count)
        yield cluster


def actor_records(class_name, state=None):
    """Ray's records of those whose class name has this in it, whoever started them."""
    records = ray._private.state.actors(actor_state_name=state).values()
    return [record for record in records if class_name in record["ActorClassName"]]


def live_actors(class_name):
    return actor_records(class_name, "ALIVE")


def actor_pids(class_name):
    return [record["Pid"] for record in live_actors(class_name)]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
