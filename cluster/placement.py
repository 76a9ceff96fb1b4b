"""How many replicas each component has, and what each of them takes of the cluster."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import ray

from greenroom.cluster.sharing import wants_gpus
from greenroom.pipeline.errors import InputError
from greenroom.pipeline.options import EngineOptions, usable_cores
from greenroom.pipeline.package.spec import PipelineSpec

logger = logging.getLogger(__name__)

_ENCODERS_SHARE = 0.25  # of a GPU, for all of a model's encoders; its decoder has the rest


@dataclass(frozen=True)
class Node:
    id: str
    gpus: int = 0


@dataclass(frozen=True)
class Placement:
    replicas: int
    gpu_share: float  # of each replica
    options: EngineOptions  # as its replicas are to have them
    accelerator_type: str | None

    @property
    def resources(self) -> dict[str, Any]:
        # The actors take turns on few cores; at one CPU each, some would never start.
        resources: dict[str, Any] = {"num_cpus": 0, "num_gpus": self.gpu_share}
        if self.gpu_share and self.accelerator_type:
            resources["accelerator_type"] = self.accelerator_type
        return resources


def working_nodes() -> list[Node]:
    """A head that offers no CPU is meant to be left alone."""
    alive = [(node["NodeID"], node["Resources"]) for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
    working = [(name, has) for name, has in alive if has.get("CPU") or has.get("GPU")]
    return [Node(name, int(has.get("GPU", 0))) for name, has in working or alive]


def taken_gpus() -> float:
    has, free = ray.cluster_resources(), ray.available_resources()
    return float(has.get("GPU", 0) - free.get("GPU", 0))


def place(
    spec: PipelineSpec,
    options: EngineOptions,
    nodes: Sequence[Node],
    encoder_on_each: Literal["gpu", "node"] | None = None,
) -> dict[str, Placement]:
    """By component, in the order in which to start them.

    With no `encoder_on_each`, a component has one replica unless the options say otherwise. With
    it, the model fills the cluster: a decoder on every GPU or, without GPUs, on every node.
    """
    gpus = sum(node.gpus for node in nodes)
    if options.device == "cuda" and not gpus:
        raise InputError("--device cuda needs a GPU, and Ray has none")
    usable = gpus if wants_gpus(options) else 0
    if gpus and not usable and options.device == "auto":
        logger.warning("Ray's GPUs stay idle, as CuPy is not installed here; try --device cuda")
    encoders = [c.name for c in spec.order if not c.every_step]

    counts = {name: options.replicas_of(spec, name) or 1 for name in spec.components}
    decoder_gpus = 0 if options.own(spec.decoder_name).gpu_share == 0 else usable
    if encoder_on_each:
        hosts = sum(node.gpus > 0 for node in nodes) if usable else len(nodes)
        for name in encoders:
            on_each_gpu = encoder_on_each == "gpu" and options.own(name).gpu_share is None
            counts[name] = options.replicas_of(spec, name) or (on_each_gpu and usable) or hosts
    shares = dict.fromkeys(spec.components, 0.0)
    for name in encoders:
        shares[name] = _share(_ENCODERS_SHARE / len(encoders), counts[name], usable)
    shares |= {n: o.gpu_share for n, o in options.components.items() if o.gpu_share is not None}
    if options.device == "cpu":
        shares = dict.fromkeys(shares, 0.0)

    decoder = spec.decoder_name
    if encoder_on_each and not options.replicas_of(spec, decoder):
        # Encoders with more than their usual share get GPUs of their own.
        taken = sum(counts[n] * shares[n] for n in encoders if shares[n] > _ENCODERS_SHARE)
        counts[decoder] = max(1, decoder_gpus - math.ceil(taken)) if decoder_gpus else len(nodes)
    if decoder_gpus and options.own(decoder).gpu_share is None:
        shares[decoder] = _share(1 - _ENCODERS_SHARE * bool(encoders), counts[decoder], usable)

    if (total := round(sum(counts[name] * shares[name] for name in shares), 4)) > gpus:
        raise InputError(f"the components ask for {total:g} GPUs, and Ray has {gpus:g}")
    # Ray packs small shares together, so they must come after the large ones that they sit beside.
    return {
        name: _placement(options, name, counts[name], shares[name], len(nodes))
        for name in sorted(shares, key=shares.__getitem__, reverse=True)
    }


def with_counts(options: EngineOptions, placements: Mapping[str, Placement]) -> EngineOptions:
    """For a driver, which keeps more pictures in flight for more replicas."""
    counted = {
        name: options.own(name).model_copy(update={"replicas": placement.replicas})
        for name, placement in placements.items()
    }
    return options.model_copy(update={"components": counted})


def _share(of_a_gpu: float, replicas: int, gpus: int) -> float:
    """Replicas that outnumber the GPUs divide it among them."""
    return math.floor(1000 * of_a_gpu / math.ceil(replicas / gpus)) / 1000 if gpus else 0


def _placement(
    options: EngineOptions, name: str, replicas: int, share: float, nodes: int
) -> Placement:
    """Each actor sees only the GPU that Ray gives it, and one with no share stays on the CPU."""
    own = options.own(name).model_copy(update={"gpu_share": share})
    if (on_a_node := math.ceil(replicas / nodes)) > 1 and not (own.threads or options.threads):
        own = own.model_copy(update={"threads": max(1, usable_cores() // on_a_node)})
    placed = options.model_copy(update={"components": options.components | {name: own}})
    return Placement(replicas, share, placed, own.accelerator_type)
