"""A decoder's earlier stages as Ray actors, in its placement group. They live and die with it.

A step is a chain of plain calls, each of which takes the last one's result by reference.
Ray's direct transport is slower and takes only torch's tensors, and a compiled graph keeps its
actors' cores busy at rest.
"""

import asyncio
import logging
import os
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from greenroom.actors.identity import fingerprint
from greenroom.actors.relay import send_warnings
from greenroom.actors.replicas.ray_replica import our_errors
from greenroom.kernels.arrays import Array
from greenroom.kernels.step import Segment
from greenroom.pipeline.backends.stages.stage import Stage
from greenroom.pipeline.errors import UnavailableError, one_line
from greenroom.pipeline.options import EngineOptions
from greenroom.pipeline.package.spec import PipelineSpec

logger = logging.getLogger(__name__)

T = TypeVar("T")


class StageActor:
    """Calls take and give bytes, which Ray passes on faster than anything else."""

    _stage: Stage

    def open(
        self, find_package: Callable[[], PipelineSpec], options: EngineOptions, number: int
    ) -> str:
        send_warnings()
        spec = find_package()
        self._stage = Stage.here(spec, options, number)
        return fingerprint(spec, options)

    def ready(self) -> None:
        """Answers between two pieces of work."""

    def do(self, work: Callable[[Stage], T]) -> T:
        return work(self._stage)

    def run(self, segments: bytes, crossing: bytes | None = None) -> bytes:
        rows = None if crossing is None else np.frombuffer(crossing, np.float32)
        return self._stage.hand_on(pickle.loads(segments), rows).tobytes()


class RayUpstream:
    """Make it in the actor that has the group's first bundle."""

    def __init__(
        self, find_package: Callable[[], PipelineSpec], spec: PipelineSpec, options: EngineOptions
    ) -> None:
        group = ray.util.get_current_placement_group()
        assert group, "a decoder in stages is started in a placement group"
        self._actors: list[Any] = []
        openings = []
        for number, bundle in enumerate(group.bundle_specs[1:]):
            share, place = bundle.get("GPU", 0), PlacementGroupSchedulingStrategy(group, number + 1)
            where = {"num_cpus": 0, "num_gpus": share, "scheduling_strategy": place}
            actor: Any = ray.remote(StageActor).options(**where, enable_task_events=False).remote()
            own = options.with_own(spec.decoder_name, gpu_share=share)
            self._actors.append(actor)
            openings.append(actor.open.remote(find_package, own, number))
        try:
            if set(_results(openings)) != {fingerprint(spec, options)}:
                raise UnavailableError("the decoder's stages have found different weights")
        except Exception:
            self.close()
            raise

    def each(self, work: Callable[[Stage], T]) -> Callable[[], list[T]]:
        pending = [actor.do.remote(work) for actor in self._actors]
        return lambda: _results(pending)

    def send(self, segments: Sequence[Segment]) -> Callable[[], Array]:
        first, *others = self._actors
        crossing = first.run.remote(pickle.dumps(segments))
        if others:
            bare = pickle.dumps([replace(segment, inputs={}) for segment in segments])
            for actor in others:
                crossing = actor.run.remote(bare, crossing)

        def arrival() -> Array:
            with _or_die():
                return np.frombuffer(ray.get(crossing), np.float32)

        return arrival

    async def check(self) -> None:
        """It waits while a stage is stuck, so that the decoder is seen to be."""
        with _or_die():
            await asyncio.gather(*(actor.ready.remote() for actor in self._actors))

    def close(self) -> None:
        for actor in self._actors:
            ray.kill(actor)


def _results(pending: list[Any]) -> list[Any]:
    with our_errors("decoder's stage"):
        return list(ray.get(pending))


@contextmanager
def _or_die() -> Iterator[None]:
    """A stage's KV goes with it. Ray restarts this actor, and ends the stages that it owned."""
    try:
        yield
    except RayError as error:
        cause = one_line(error.cause) if hasattr(error, "cause") else type(error).__name__
        logger.warning("the decoder has lost a stage (%s), and restarts with all of them", cause)
        os._exit(1)
