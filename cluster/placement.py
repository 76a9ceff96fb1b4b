"""Making each component a Ray actor, with its share of a GPU."""

from importlib.util import find_spec

import ray

from greenroom.actors.ray_replica import RayReplica
from greenroom.actors.replica import actor_class
from greenroom.pipeline.errors import InputError, UnavailableError
from greenroom.pipeline.options import EngineOptions
from greenroom.pipeline.package.spec import PipelineSpec

SCHEDULING_SECONDS = 120
_CONCURRENT_CALLS = 4096  # past the queue's limit, so that the queue is what refuses


def gpu_shares(spec: PipelineSpec, options: EngineOptions, gpus: float) -> dict[str, float]:
    """By default a pipeline takes one GPU: a quarter for its encoders, the rest for the decoder."""
    if options.device == "cuda" and not gpus:
        raise InputError("--device cuda needs a GPU, and Ray has none")
    shares = dict.fromkeys(spec.components, 0.0)
    if options.device == "cpu":
        return shares
    if gpus and (options.device == "cuda" or find_spec("cupy")):
        encoders = [c.name for c in spec.order if not c.every_step]
        shares |= {name: 25 // len(encoders) / 100 for name in encoders}
        shares[spec.decoder_name] = 0.75 if encoders else 1.0
    shares |= {
        n: own.gpu_share for n, own in options.components.items() if own.gpu_share is not None
    }
    if (total := round(sum(shares.values()), 4)) > gpus:
        raise InputError(f"the components ask for {total:g} GPUs, and Ray has {gpus:g}")
    return shares


def start_actors(spec: PipelineSpec, options: EngineOptions) -> dict[str, RayReplica]:
    """Each actor sees only the GPU that Ray gives it, and one with no share stays on the CPU."""
    shares = gpu_shares(spec, options, ray.cluster_resources().get("GPU", 0))
    replicas = {}
    for name, share in shares.items():
        own = options.own(name)
        placed = options.components | {name: own.model_copy(update={"gpu_share": share})}
        actor = ray.remote(actor_class(spec, name)).options(
            num_cpus=0,  # the actors take turns on few cores; at one each, some would never start
            num_gpus=share,
            accelerator_type=own.accelerator_type if share else None,
            max_concurrency=_CONCURRENT_CALLS,
            enable_task_events=False,
        )
        handle = actor.remote(spec, name, options.model_copy(update={"components": placed}))
        replicas[name] = RayReplica(name, handle)
    _wait_until_placed(replicas)
    return replicas


def _wait_until_placed(replicas: dict[str, RayReplica]) -> None:
    """Ray would wait for ever for a GPU that others hold."""
    names = {replica.handle.__ray_ready__.remote(): name for name, replica in replicas.items()}
    _, pending = ray.wait(list(names), num_returns=len(names), timeout=SCHEDULING_SECONDS)
    if pending:
        for replica in replicas.values():
            ray.kill(replica.handle)
        problem = f"Ray found no room for {names[pending[0]]} in {SCHEDULING_SECONDS} s"
        raise UnavailableError(f"{problem}; are its GPUs taken?")
