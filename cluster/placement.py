"""How many replicas each component has, and what each of them takes of the cluster."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from greenroom.cluster.nodes import Node
from greenroom.cluster.sharing import wants_gpus
from greenroom.cluster.staging import ENCODERS_SHARE, Staging, share_of
from greenroom.kernels.rounding import ceil_div
from greenroom.pipeline.errors import InputError
from greenroom.pipeline.options import EngineOptions, usable_cores
from greenroom.pipeline.package.spec import PipelineSpec

logger = logging.getLogger(__name__)

_CRUMB = 0.001  # a bundle must hold something, and Ray marks a kind of GPU with this much


@dataclass(frozen=True)
class Placement:
    replicas: int
    gpu_share: float  # of each replica
    options: EngineOptions  # as its replicas are to have them
    accelerator_type: str | None
    upstream_shares: Sequence[float] = ()  # of a decoder's stages before the last, which it is

    @property
    def resources(self) -> dict[str, Any]:
        # The actors take turns on few cores; at one CPU each, some would never start.
        resources: dict[str, Any] = {"num_cpus": 0, "num_gpus": self.gpu_share}
        if self.gpu_share and self.accelerator_type:
            resources["accelerator_type"] = self.accelerator_type
        return resources

    @property
    def bundles(self) -> list[dict[str, float]]:
        """Of each replica's placement group, its own first. Empty if it needs none."""
        kind = (
            {f"accelerator_type:{self.accelerator_type}": _CRUMB} if self.accelerator_type else {}
        )
        shares = [self.gpu_share, *self.upstream_shares] if self.upstream_shares else []
        return [{"GPU": share} | kind if share else {"CPU": _CRUMB} for share in shares]

    @property
    def strategy(self) -> str:
        """Stages on CPUs are there for more machines' memory, and gain nothing on one."""
        return "PACK" if self.gpu_share else "SPREAD"


def place(
    spec: PipelineSpec,
    options: EngineOptions,
    nodes: Sequence[Node],
    encoder_on_each: Literal["gpu", "node"] | None = None,
) -> dict[str, Placement]:
    """By component, in the order in which to start them.

    With no `encoder_on_each`, a component has one replica unless the options say otherwise. With
    it, the model fills the cluster: a decoder's stage on every GPU or, without GPUs, on every node.
    """
    gpus = sum(node.gpus for node in nodes)
    if options.device == "cuda" and not gpus:
        raise InputError("--device cuda needs a GPU, and Ray has none")
    usable = gpus if wants_gpus(options) else 0
    if gpus and not usable and options.device == "auto":
        logger.warning("Ray's GPUs stay idle, as CuPy is not installed here; try --device cuda")
    staging, decoder = Staging(spec, options, nodes), spec.decoder_name
    stages = staging.count()
    options = options.model_copy(update={"stages": stages})
    encoders = [c.name for c in spec.order if not c.every_step]

    counts = {name: options.replicas_of(spec, name) or 1 for name in spec.components}
    open_to_encoders = usable  # the stages before the last have their GPUs to themselves
    if staging.gpus and stages > 1:
        groups = options.replicas_of(spec, decoder) or (usable // stages if encoder_on_each else 1)
        closed = staging.shares(stages, groups or 1)[:-1].count(1) * groups
        open_to_encoders = max(1, usable - closed)  # too many are refused below
    if encoder_on_each:
        hosts = min(sum(n.gpus > 0 for n in nodes), open_to_encoders) if usable else len(nodes)
        for name in encoders:
            on_each_gpu = encoder_on_each == "gpu" and options.own(name).gpu_share is None
            wanted = (on_each_gpu and open_to_encoders) or hosts
            counts[name] = options.replicas_of(spec, name) or max(1, wanted)
    shares = dict.fromkeys(spec.components, 0.0)
    for name in encoders:
        shares[name] = share_of(ENCODERS_SHARE / len(encoders), counts[name], open_to_encoders)
    shares |= {n: o.gpu_share for n, o in options.components.items() if o.gpu_share is not None}
    if options.device == "cpu":
        shares = dict.fromkeys(shares, 0.0)

    if encoder_on_each and not options.replicas_of(spec, decoder):
        # Encoders with more than their usual share get GPUs of their own.
        taken = sum(counts[n] * shares[n] for n in encoders if shares[n] > ENCODERS_SHARE)
        devices = staging.gpus - math.ceil(taken) if staging.gpus else len(nodes)
        counts[decoder] = max(1, devices // stages)
    upstream = [shares[decoder]] * (stages - 1)
    if staging.gpus:
        *upstream, shares[decoder] = staging.shares(stages, counts[decoder])

    total = sum(counts[name] * shares[name] for name in shares) + counts[decoder] * sum(upstream)
    if round(total, 4) > gpus:
        raise InputError(f"the components ask for {round(total, 4):g} GPUs, and Ray has {gpus:g}")
    # Ray packs small shares together, so they must come after the large ones that they sit beside.
    return {
        name: _placement(
            options, name, counts[name], shares[name], upstream * (name == decoder), len(nodes)
        )
        for name in sorted(shares, key=shares.__getitem__, reverse=True)
    }


def with_counts(options: EngineOptions, placements: Mapping[str, Placement]) -> EngineOptions:
    """For a driver, which keeps more pictures in flight for more replicas."""
    counted = {
        name: options.own(name).model_copy(update={"replicas": placement.replicas})
        for name, placement in placements.items()
    }
    return options.model_copy(update={"components": counted})


def _placement(
    options: EngineOptions,
    name: str,
    replicas: int,
    share: float,
    upstream: list[float],
    nodes: int,
) -> Placement:
    """Each actor sees only the GPU that Ray gives it, and one with no share stays on the CPU."""
    own, placed = options.own(name), options.with_own(name, gpu_share=share)
    on_a_node = ceil_div(replicas * (1 + len(upstream)), nodes)
    if on_a_node > 1 and not (own.threads or options.threads):
        placed = placed.with_own(name, threads=max(1, usable_cores() // on_a_node))
    return Placement(replicas, share, placed, own.accelerator_type, upstream)
