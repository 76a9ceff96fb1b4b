"""Replicas that are plain objects in this process."""

from greenroom.actors.driver import Driver
from greenroom.actors.replica import LocalReplica
from greenroom.pipeline.options import EngineOptions
from greenroom.pipeline.package.spec import PipelineSpec


def local_driver(spec: PipelineSpec, options: EngineOptions) -> Driver:
    options = options.model_copy(update={"in_process": True})
    return Driver(spec, {n: LocalReplica(spec, n, options) for n in spec.components}, options)
