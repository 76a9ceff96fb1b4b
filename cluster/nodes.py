"""What a cluster's machines have."""

from dataclasses import dataclass, replace

import ray
from ray.exceptions import RayError

from greenroom.kernels.cuda import probe

_ASKING_SECONDS = 60


@dataclass(frozen=True)
class Node:
    id: str
    gpus: int = 0
    cards: tuple[int, ...] = ()  # the bytes of each GPU, where they are known
    kind: str | None = None  # of its GPUs, as Ray names it
    memory: int = 0  # in bytes; 0 if it is not known


def working_nodes(*, with_cards: bool = False) -> list[Node]:
    """A head that offers no CPU is meant to be left alone."""
    alive = [node for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
    working = [node for node in alive if node["Resources"].keys() & {"CPU", "GPU"}]
    nodes = [
        Node(
            node["NodeID"],
            int((has := node["Resources"]).get("GPU", 0)),
            kind=node["Labels"].get("ray.io/accelerator-type"),
            memory=int(has.get("memory", 0) + has.get("object_store_memory", 0)),
        )
        for node in working or alive
    ]
    return _with_cards(nodes) if with_cards else nodes


def taken_gpus() -> float:
    has, free = ray.cluster_resources(), ray.available_resources()
    return float(has.get("GPU", 0) - free.get("GPU", 0))


def _with_cards(nodes: list[Node]) -> list[Node]:
    """Ray counts GPUs, but does not say how large they are.

    The worker that asks must end. CUDA reads CUDA_VISIBLE_DEVICES once in a process, so an actor
    that got this worker next would run on the node's first GPU, whichever Ray had given it.
    """
    ask = ray.remote(max_calls=1)(probe.card_sizes).options
    pending = {
        node: ask(num_cpus=0, max_retries=0, label_selector={"ray.io/node-id": node.id}).remote()
        for node in nodes
        if node.gpus
    }
    try:
        sizes = dict(
            zip(pending, ray.get([*pending.values()], timeout=_ASKING_SECONDS), strict=True)
        )
    except RayError:  # the decoder will find out for itself whether it fits
        return nodes
    return [replace(node, cards=tuple(sizes.get(node, ()))[: node.gpus]) for node in nodes]
