"""The service as a Ray Serve application: an ingress, and a deployment for each component."""

import asyncio
import atexit
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import ray
from ray import serve
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from greenroom.actors.driver.driver import Driver
from greenroom.actors.kinds import actor_class
from greenroom.actors.ray_private.serve import (
    NamedReplicaRouter,
    listen_only_where_ray_does,
    pace_replica,
)
from greenroom.actors.relay import send_warnings
from greenroom.actors.replicas.serve_deployment import Companion, Component
from greenroom.actors.replicas.serve_replica import Roster
from greenroom.cluster.connection import connected
from greenroom.cluster.nodes import Node, working_nodes
from greenroom.cluster.package import SharedPackage
from greenroom.cluster.placement import Placement, place, with_counts
from greenroom.cluster.staging import Staging, may_need_stages
from greenroom.opening import open_package
from greenroom.pipeline.errors import GreenroomError, InputError
from greenroom.pipeline.options import EngineOptions
from greenroom.pipeline.package.spec import PipelineSpec
from greenroom.serve.config import Hosting, ModelConfig, ServiceConfig
from greenroom.serve.front import Front
from greenroom.serve.lineup import Lineup, none_loads
from greenroom.serve.proxies import Proxies
from greenroom.serve.settings import HttpSettings

INGRESS = "greenroom"

# Serve neither queues nor refuses, up to this: the ingress answers 429, and the decoders queue.
_ONGOING_REQUESTS = 20_000
# When scaling, the load that each replica is meant to have.
_SEQUENCES_A_DECODER, _RUNS_AN_ENCODER = 32, 2


def build_app(config: Mapping[str, Any] | str | os.PathLike[str]) -> serve.Application:
    """For `serve.run`, or as the `import_path` of a Serve config with `config` as its `args`.

    `config` is a mapping or a YAML file. Its keys are `model` or `models`, and `serve`'s flags.
    Unless this process is connected to Ray, it joins `address` or starts a Ray on loopback.
    """
    given = config if isinstance(config, Mapping) else {"config": config}
    service = ServiceConfig.resolve(**given)
    if service.in_process:
        raise InputError("in_process runs without Ray, so it cannot be a Serve application")
    if "port" in service.hosting.model_fields_set:
        raise InputError("port: an application has none; set it in Serve's http_options")
    lineup = Lineup.of(service.models)
    if not ray.is_initialized():
        connection = ExitStack()
        connection.enter_context(connected(service.address))
        atexit.register(connection.close)
    return application(service, lineup)


@dataclass(frozen=True)
class Deployed:
    """What an ingress needs to drive one model."""

    package: SharedPackage
    options: EngineOptions
    handles: Mapping[str, Any]  # by component


def application(config: ServiceConfig, lineup: Lineup, *, tries: int = 2) -> serve.Application:
    """Serve gives up on a component once so many replicas have failed to load, and none has."""
    hosting = config.hosting
    found = [
        (lineup.specs[m.served_name], m) for m in config.models if m.served_name in lineup.specs
    ]
    is_large = any(may_need_stages(spec, model.engine) for spec, model in found)
    nodes = [Node("planned", hosting.gpus)] if hosting.gpus else working_nodes(with_cards=is_large)
    models = [_staged(spec, model, nodes) if found[1:] else model for spec, model in found]
    engines, deployed = lineup.placed(models, sum(node.gpus for node in nodes)), {}
    failures = dict(lineup.failures)
    for model, prefix in zip(config.models, _prefixes(config.models), strict=True):
        if spec := lineup.specs.get(name := model.served_name):
            placed = model.model_copy(update={"engine": engines[name]})
            try:
                deployed[name] = _deploy(placed, spec, prefix, hosting, nodes, tries)
            except GreenroomError as error:
                failures[name] = error
    if not deployed:
        raise none_loads(failures)
    patience = max(model.engine.stuck_seconds for model in config.models)
    common = _common(hosting, patience, tries)
    ingress = _deployment(
        serve.ingress()(Ingress), INGRESS, **common, ray_actor_options={"num_cpus": 0}
    )
    bound: serve.Application = ingress.bind(config.models, config.http, deployed, failures)
    return bound


def _staged(spec: PipelineSpec, model: ModelConfig, nodes: Sequence[Node]) -> ModelConfig:
    """One of several, before they divide the GPUs. If it cannot fit, its own decoder says so."""
    stages = 1
    with suppress(GreenroomError):
        stages = Staging(spec, model.engine, nodes).count()
    return model.model_copy(update={"engine": model.engine.model_copy(update={"stages": stages})})


def _prefixes(models: Sequence[ModelConfig]) -> list[str]:
    """Of their deployments' names, which Serve also uses for files."""
    if len(models) == 1:
        return [""]
    tame = [re.sub(r"[^A-Za-z0-9_.-]", "_", model.served_name)[-80:] for model in models]
    return [f"{name}.{i}." if tame.count(name) > 1 else f"{name}." for i, name in enumerate(tame)]


def _deploy(
    model: ModelConfig,
    spec: PipelineSpec,
    prefix: str,
    hosting: Hosting,
    nodes: Sequence[Node],
    tries: int,
) -> Deployed:
    placements = place(spec, model.engine, nodes, "node")
    package = SharedPackage.of(spec, partial(open_package, model.model, model.engine))
    if any(placed.replicas > 1 for placed in placements.values()):
        tries = max(tries, 2)  # one node that is lost must not fail the replicas on the others
    common = _common(hosting, model.engine.stuck_seconds, tries)
    body = Companion if prefix else Component
    handles = {
        name: _deployment(body, prefix + name, **common, **_scale(spec, name, placed, len(nodes)))
        .options(request_router_config={"request_router_class": NamedReplicaRouter})
        .bind(actor_class(spec, name), package.find, name, placed.options)
        for name, placed in placements.items()
    }
    return Deployed(package, with_counts(model.engine, placements), handles)


def _common(hosting: Hosting, stuck_seconds: float, tries: int) -> dict[str, Any]:
    return {
        "max_ongoing_requests": _ONGOING_REQUESTS,
        "max_constructor_retry_count": tries,
        "health_check_period_s": 1,
        "health_check_timeout_s": stuck_seconds,
        "graceful_shutdown_wait_loop_s": 0.2,
        "graceful_shutdown_timeout_s": hosting.drain_seconds,
        "logging_config": {"enable_access_log": False},
    }


def _deployment(body: Any, name: str, **options: Any) -> Any:
    return serve.deployment(body, name=name, **options)


def _scale(spec: PipelineSpec, name: str, placement: Placement, nodes: int) -> dict[str, Any]:
    own, is_decoder = placement.options.own(name), name == spec.decoder_name
    scale: dict[str, Any] = {"ray_actor_options": placement.resources}
    if placement.bundles:
        scale["placement_group_bundles"] = placement.bundles
        scale["placement_group_strategy"] = placement.strategy
    if own.max_replicas:
        if own.max_replicas < placement.replicas:
            raise InputError(f"{name} has max_replicas below its {placement.replicas} replicas")
        scale["autoscaling_config"] = {
            "min_replicas": placement.replicas,
            "max_replicas": own.max_replicas,
            "target_ongoing_requests": _SEQUENCES_A_DECODER if is_decoder else _RUNS_AN_ENCODER,
        }
    else:
        scale["num_replicas"] = placement.replicas
        if placement.gpu_share and not is_decoder and 1 < placement.replicas <= nodes:
            # Or Ray, when it places them first, packs them onto a GPU that a decoder needs.
            scale["max_replicas_per_node"] = 1
    return scale


class Ingress:
    async def __init__(  # type: ignore[misc]
        self,
        models: Sequence[ModelConfig],
        settings: HttpSettings,
        deployed: Mapping[str, Deployed],
        failures: Mapping[str, GreenroomError],
    ) -> None:
        listen_only_where_ray_does()
        send_warnings()
        rosters = {
            name: {component: Roster(handle) for component, handle in model.handles.items()}
            for name, model in deployed.items()
        }

        def new_driver(name: str) -> Driver:
            if name in failures:
                raise failures[name]
            return Driver(deployed[name].package.find(), rosters[name], deployed[name].options)

        self._front = Front(models, settings, new_driver)
        self._proxies = Proxies()
        self._limiting = asyncio.create_task(self._proxies.limit_clients())

    def __serve_build_asgi_app__(self) -> ASGIApp:
        async def answer(scope: Scope, receive: Receive, send: Send) -> None:
            if self._proxies.hide_addresses:
                scope["client"] = None
            pace_replica(receive)
            await self._front(scope, receive, partial(_send_without_id, send))

        return answer

    async def check_health(self) -> None:
        if self._front.opening.done():
            self._front.opening.result()

    async def until_ready(self) -> list[str]:
        return await asyncio.shield(self._front.opening)

    async def drain(self, seconds: float) -> int:
        return await self._front.drain(seconds)


async def _send_without_id(send: Send, message: Message) -> None:
    """Serve's proxy adds that header itself."""
    if message["type"] == "http.response.start":
        message["headers"] = [pair for pair in message["headers"] if pair[0] != b"x-request-id"]
    await send(message)
