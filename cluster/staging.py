"""Into how many stages a decoder is cut, and what each stage takes of the cluster."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from greenroom.cluster.nodes import Node
from greenroom.cluster.sharing import wants_gpus
from greenroom.kernels.rounding import ceil_div
from greenroom.pipeline.backends.seams import DeclinedError
from greenroom.pipeline.backends.sizing import GIB, gpu_budget
from greenroom.pipeline.backends.stages.demands import Room
from greenroom.pipeline.backends.stages.fitting import Fitting
from greenroom.pipeline.errors import InputError
from greenroom.pipeline.options import MAX_STAGES, EngineOptions
from greenroom.pipeline.package.spec import PipelineSpec

ENCODERS_SHARE = 0.25  # of a GPU, for all of a model's encoders; its decoder has the rest
_CONTEXT_BYTES = GIB // 2  # that CUDA takes of a card before a stage can ask what is free
_FITS_ANYWHERE = 2 * GIB  # so it is not worth the time to ask the nodes, and to lower it here


def share_of(a_gpu: float, replicas: int, gpus: int) -> float:
    """Replicas that outnumber the GPUs divide it among them."""
    return math.floor(1000 * a_gpu / ceil_div(replicas, gpus)) / 1000 if gpus else 0


def _budget(card: int, given: int | None, share: float) -> int:
    free = max(card - _CONTEXT_BYTES, card // 2)
    return gpu_budget(free, card, memory=given, share=share)


def may_need_stages(spec: PipelineSpec, options: EngineOptions) -> bool:
    name = spec.decoder_name
    if options.stages or options.for_component(name).backend == "ort" or spec.held_inputs:
        return False
    is_large = sum(path.stat().st_size for path in spec.files) > _FITS_ANYWHERE
    return is_large or bool(options.own(name).memory_gib)


@dataclass(frozen=True)
class Staging:
    spec: PipelineSpec
    options: EngineOptions
    nodes: Sequence[Node]

    @property
    def gpus(self) -> int:
        """Those that the decoder may use."""
        wanted = wants_gpus(self.options.for_component(self.spec.decoder_name))
        return sum(node.gpus for node in self.nodes) if wanted else 0

    def shares(self, stages: int, replicas: int) -> list[float]:
        """Each stage's share of a GPU. The last one's card is where the encoders find room."""
        if not self.gpus:
            return [0] * stages
        if asked := self.options.own(self.spec.decoder_name).gpu_share:
            return [asked] * stages
        has_encoders = not all(component.every_step for component in self.spec.order)
        last = share_of(1 - ENCODERS_SHARE * has_encoders, stages * replicas, self.gpus)
        return [1 if stages * replicas <= self.gpus else last] * (stages - 1) + [last]

    def rooms(self, stages: int) -> list[Room]:
        """Empty if the devices' sizes are not known.

        Ray may choose any, so these are the smallest, and the encoders have part of the largest.
        """
        given = self.options.own(self.spec.decoder_name).memory_bytes
        if not self.gpus:
            sizes = sorted(given or node.memory for node in self.nodes)
            return [Room(size, is_gpu=False) for size in sizes[:stages]] if all(sizes) else []
        kind = self.options.own(self.spec.decoder_name).accelerator_type
        cards = sorted(size for n in self.nodes if kind in (None, n.kind) for size in n.cards)
        if not cards:
            return [Room(given)] * stages if given else []
        smallest = sorted(cards[stage % len(cards)] for stage in range(stages))
        return [
            Room(_budget(card, given, share))
            for card, share in zip(smallest, self.shares(stages, self._replicas), strict=True)
        ]

    def count(self) -> int:
        """As many as were asked for, or else the fewest that fit."""
        is_one_machine = not self.gpus and self._most == 1  # whose actor knows its memory best
        if is_one_machine or not may_need_stages(self.spec, self.options) or not self.rooms(1):
            return self.options.stage_count
        try:
            return self.fewest(Fitting(self.spec, self.options))
        except DeclinedError:
            return 1

    def fewest(self, fitting: Fitting) -> int:
        most = min(self._most, fitting.demands.most_stages)
        for amply in (True, False):
            for stages in range(1, most + 1):
                if fitting.demands.split(self.rooms(stages), amply=amply):
                    return stages
        if not self.gpus:  # Ray knows only what was free when a node started
            return most
        raise InputError(f"{fitting.refusal(self.rooms(most))}{self._other_way(fitting)}")

    def _other_way(self, fitting: Fitting) -> str:
        """Where the cards are large enough, and it is the decoder's share of them that is not."""
        whole = self.options.with_own(self.spec.decoder_name, replicas=1, gpu_share=1)
        most = min(MAX_STAGES, self.gpus, fitting.demands.most_stages)
        if not fitting.demands.split(replace(self, options=whole).rooms(most), amply=True):
            return ""
        if self._replicas > 1:
            return ". Fewer --decoders would each have more room"
        return ". It fits in whole cards, which a memory_gib as large as a card lets it take"

    @property
    def _most(self) -> int:
        return min(MAX_STAGES, max(1, (self.gpus or len(self.nodes)) // self._replicas))

    @property
    def _replicas(self) -> int:
        return self.options.replicas_of(self.spec, self.spec.decoder_name) or 1
