"""Ray's three ways from actor to actor, on stages that do no work. For docs/stages.md.

A step's rows go through two actors and back to the caller, which makes three crossings.
"""

import statistics
import time
from dataclasses import dataclass

import numpy as np
import psutil
import ray
from ray.dag import InputNode
from ray.experimental.rdt import tensor_transport_manager as direct
from ray.experimental.rdt.util import register_tensor_transport

from greenroom.cluster.connection import connected

CROSSINGS, WIDTH = 3, 2048


@dataclass
class Carried(direct.TensorTransportMetadata):
    arrays: list | None = None


class Inline(direct.TensorTransportManager):
    """Ray's own transports take only torch's tensors. This one adds no work to Ray's protocol."""

    is_one_sided = can_abort_transport = staticmethod(lambda: True)
    send_multiple_tensors = garbage_collect = abort_transport = lambda *_: None

    def tensor_transport_backend(self):
        return "INLINE"

    def actor_has_tensor_transport(self, actor):
        return True

    def extract_tensor_transport_metadata(self, obj_id, rdt_object):
        return Carried([(array.shape, array.dtype) for array in rdt_object], "cpu", rdt_object)

    def get_communicator_metadata(self, src_actor, dst_actor, backend=None):
        return direct.CommunicatorMetadata()

    def recv_multiple_tensors(self, obj_id, metadata, communicator, target_buffers=None):
        return metadata.arrays


@ray.remote(num_cpus=0, enable_task_events=False)
class Idle:
    def run(self, rows):
        return rows


@ray.remote(num_cpus=0, enable_task_events=False, enable_tensor_transport=True)
class Direct:
    def run(self, rows):
        return rows


def plain_calls():
    first, second = Idle.remote(), Idle.remote()
    return lambda rows: ray.get(second.run.remote(first.run.remote(rows.tobytes())))


def direct_transport():
    register_tensor_transport("INLINE", ["cpu"], Inline, np.ndarray)
    actors = [Direct.remote() for _ in range(2)]
    first, second = actors[0].run.options(tensor_transport="INLINE"), actors[1].run
    return lambda rows, _=actors: ray.get(second.remote(first.remote(rows)))


def compiled_graph():
    with InputNode() as rows:
        graph = Idle.remote().run.bind(Idle.remote().run.bind(rows)).experimental_compile()
    return lambda rows: ray.get(graph.execute(rows.tobytes()))


def milliseconds(send, rows):
    values, times = np.zeros((rows, WIDTH), np.float32), []
    for _ in range(200):
        start = time.perf_counter()
        send(values)
        times.append(time.perf_counter() - start)
    return f"{1000 * statistics.median(times) / CROSSINGS:.2f}"


def idle_cores():
    processes = psutil.Process().children(recursive=True)
    before = sum(sum(process.cpu_times()[:2]) for process in processes)
    time.sleep(2)
    return f"{(sum(sum(process.cpu_times()[:2]) for process in processes) - before) / 2:.2f}"


def main():
    print("| Milliseconds a crossing | 1 row | 8 rows | 256 rows | Cores busy at rest |")
    with connected():
        for way in (plain_calls, direct_transport, compiled_graph):
            send = way()
            times = [milliseconds(send, rows) for rows in (1, 8, 256)]
            print("|", " | ".join([way.__name__, *times, idle_cores()]), "|", flush=True)


if __name__ == "__main__":
    main()
