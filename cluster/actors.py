"""A model's components as plain Ray actors, and a handle to them that any process can use."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Unpack

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from greenroom.actors.driver.driver import Driver, DriverSettings
from greenroom.actors.identity import fingerprint
from greenroom.actors.kinds import actor_class
from greenroom.actors.replicas.ray_replica import RayReplica
from greenroom.cluster.nodes import Node, working_nodes
from greenroom.cluster.package import SharedPackage
from greenroom.cluster.placement import Placement, place, with_counts
from greenroom.cluster.staging import may_need_stages
from greenroom.pipeline.errors import UnavailableError
from greenroom.pipeline.options import EngineOptions
from greenroom.pipeline.package.spec import PipelineSpec

SCHEDULING_SECONDS = 120
_CONCURRENT_CALLS = 4096  # past the queue's limit, so that the queue is what refuses


@dataclass(frozen=True)
class Actors:
    """Pickles, so that workers on other nodes can drive the same actors."""

    package: SharedPackage
    options: EngineOptions
    fingerprint: str
    replicas: Mapping[str, Sequence[RayReplica]]

    @property
    def counts(self) -> dict[str, int]:
        return {name: len(replicas) for name, replicas in self.replicas.items()}

    def driver(self, **settings: Unpack[DriverSettings]) -> Driver:
        """Blocks while the package is copied, on a node that lacks it."""
        return Driver(self.package.find(), self.replicas, self.options, **settings)


@contextmanager
def started_actors(
    spec: PipelineSpec, options: EngineOptions, *, fill_cluster: bool = False
) -> Iterator[Actors]:
    """They restart when they die, and end with this block or this process."""
    nodes = working_nodes(with_cards=may_need_stages(spec, options))
    placements = place(spec, options, nodes, "gpu" if fill_cluster else None)
    package = SharedPackage.of(spec)
    replicas: dict[str, list[RayReplica]] = {}
    with ExitStack() as ending:
        for name, placement in placements.items():
            replicas[name] = [
                _start(package, name, number, placement, nodes, ending)
                for number in range(placement.replicas)
            ]
            # The order matters; see `place`.
            if placement.gpu_share and (placement.replicas > 1 or placement.bundles):
                _wait_until_placed(replicas[name])
        _wait_until_placed([replica for own in replicas.values() for replica in own])
        yield Actors(
            package, with_counts(options, placements), fingerprint(spec, options), replicas
        )


def _start(
    package: SharedPackage,
    name: str,
    number: int,
    placement: Placement,
    nodes: Sequence[Node],
    ending: ExitStack,
) -> RayReplica:
    where: dict[str, Any] = {}
    if placement.bundles:  # the actor starts its other stages itself, so that they die with it
        group = ray.util.placement_group(placement.bundles, placement.strategy)
        ending.callback(_unless_shut_down, ray.util.remove_placement_group, group)
        where["scheduling_strategy"] = PlacementGroupSchedulingStrategy(group, 0)
    elif not placement.gpu_share:  # nothing else would spread actors that reserve nothing
        where["label_selector"] = {"ray.io/node-id": nodes[number % len(nodes)].id}
        where["fallback_strategy"] = [{"label_selector": {}}]
    actor = ray.remote(actor_class(package.spec, name)).options(
        **placement.resources,
        **where,
        max_restarts=-1,
        max_concurrency=_CONCURRENT_CALLS,
        enable_task_events=False,
    )
    handle = actor.remote(package.find, name, placement.options)
    ending.callback(_unless_shut_down, ray.kill, handle)
    return RayReplica(f"{name}-{number}", handle)


def _unless_shut_down(end: Callable[[Any], None], what: object) -> None:
    if ray.is_initialized():
        end(what)


def _wait_until_placed(replicas: Sequence[RayReplica]) -> None:
    """Ray would wait for ever for a GPU that others hold."""
    names = {replica.handle.ready.remote(): replica.name for replica in replicas}
    _, pending = ray.wait(list(names), num_returns=len(names), timeout=SCHEDULING_SECONDS)
    if pending:
        problem = f"Ray found no room for {names[pending[0]]} in {SCHEDULING_SECONDS} s"
        raise UnavailableError(f"{problem}; are its GPUs taken?")
