"""How several models divide the GPUs. It needs no Ray, so a server in one process uses it too.

Ray puts a share on any GPU that has room, in any order, and a careless plan can leave the last one
none. So every GPU has the same number of equal *seats*, for the largest replicas, and the others,
the *riders*, together take no more than the seats leave of one GPU. That fits in every order.
A decoder's memory is its share of the card, so the memory fits too.
"""

import math
from collections import Counter
from collections.abc import Mapping
from importlib.util import find_spec

from greenroom.kernels.rounding import ceil_div
from greenroom.pipeline.backends.native.compile.weights.precision import BITS
from greenroom.pipeline.backends.sizing import GIB
from greenroom.pipeline.errors import InputError
from greenroom.pipeline.options import EngineOptions
from greenroom.pipeline.package.graph import Graph
from greenroom.pipeline.package.spec import PipelineSpec

Models = Mapping[str, tuple[PipelineSpec, EngineOptions]]  # by served name
_Part = tuple[str, str]  # a model, and one of its components

_WORKING_BYTES = 2 * GIB  # beside the weights: a CUDA context, buffers, and a decoder's least KV
_SMALLEST_SHARE = 0.001


def wants_gpus(options: EngineOptions) -> bool:
    return options.device == "cuda" or (options.device == "auto" and bool(find_spec("cupy")))


def share_gpus(models: Models, gpus: int) -> dict[str, EngineOptions]:
    """Each model's options, with the replicas and the shares that they left open filled in."""
    options = {name: own for name, (_, own) in models.items()}
    on_gpus = {name: model for name, model in models.items() if wants_gpus(model[1])}
    if len(on_gpus) < 2 or not gpus:
        return options
    asked, needs, counts = list[float](), dict[_Part, float](), Counter[_Part]()
    growing, fixed = list[_Part](), dict[_Part, float]()
    for name, (spec, engine) in on_gpus.items():
        for component in spec.components.values():
            part, own = (name, component.name), engine.own(component.name)
            replicas = engine.replicas_of(spec, component.name)
            counts[part] = own.max_replicas or replicas or 1
            stages = engine.stage_count if component is spec.decoder else 1
            if own.gpu_share is not None or stages > 1:  # a stage has a whole GPU
                fixed[part] = 1 if own.gpu_share is None else own.gpu_share
                asked += [fixed[part]] * counts[part] * stages
            elif component is spec.decoder or not component.every_step:
                needs[part] = _need(spec, component.name, engine)
                growing += [part] * (component is spec.decoder and not replicas)

    cards, room = _left_by(asked, gpus)
    if needs and room < _SMALLEST_SHARE:
        name, component_name = next(iter(needs))
        raise InputError(f"the gpu_share of others leaves no GPU for {name}'s {component_name}")
    decoders = {(name, spec.decoder_name) for name, (spec, _) in on_gpus.items()}
    for _ in range(cards - sum(counts[part] for part in decoders & needs.keys()) if growing else 0):
        counts[max(growing, key=lambda part: needs[part] / counts[part])] += 1

    shares = _shares(needs, counts, cards, decoders)
    for part, count in counts.items():
        name, component_name = part
        engine, own = options[name], options[name].own(component_name)
        filled: dict[str, float] = {} if own.max_replicas else {"replicas": count}
        if part in fixed:
            filled["gpu_share"] = fixed[part]
        elif part in shares:
            share = math.floor(1000 * room * shares[part]) / 1000
            filled["gpu_share"] = max(share, _SMALLEST_SHARE)
        options[name] = engine.with_own(component_name, **filled)
    return options


def _need(spec: PipelineSpec, name: str, engine: EngineOptions) -> float:
    """In bytes, and rough: only the proportions count."""
    if given := engine.own(name).memory_gib:
        return given * GIB
    paths = [spec.components[name].path]
    if name == spec.decoder_name:  # its actor holds these too
        paths += [c.path for c in spec.step_components]
        paths += [spec.draft.decoder.path] if spec.draft else []
    bits = BITS.get(engine.for_component(name).precision)
    return _WORKING_BYTES + sum(Graph(path).weight_bytes(most_bits=bits) for path in paths)


def _left_by(asked: list[float], gpus: int) -> tuple[int, float]:
    """How many GPUs to divide, and how much of each: the empty ones, or else the emptiest."""
    rooms = [1.0] * gpus
    for share in sorted(asked, reverse=True):
        fitting = [card for card in range(gpus) if round(rooms[card] - share, 4) >= 0]
        if not fitting:
            raise InputError(f"the models ask for {sum(asked):g} GPUs, which do not fit on {gpus}")
        rooms[fitting[0]] -= share
    return rooms.count(1) or 1, max(rooms)


def _shares(
    needs: Mapping[_Part, float], counts: Mapping[_Part, int], cards: int, decoders: set[_Part]
) -> dict[_Part, float]:
    """With the number of seats at which each gets the most for its need."""
    ranked = sorted(needs, key=lambda part: (part in decoders, needs[part]), reverse=True)

    def sizes(seats: int) -> tuple[float, dict[_Part, float]]:
        """Of a GPU that would just hold this plan, and of each part's place on it."""
        free, seated = seats * cards, []
        for part in ranked:
            if counts[part] <= free and (part in decoders or seats > 1):
                seated.append(part)
                free -= counts[part]
        seat = max((needs[part] for part in seated), default=0)
        riders = sum(needs[part] * counts[part] for part in ranked if part not in seated)
        return seats * seat + riders, {**needs, **dict.fromkeys(seated, seat)}

    most_seats = ceil_div(sum(counts[part] for part in needs), cards)
    card, places = min(map(sizes, range(1, max(1, most_seats) + 1)), key=lambda plan: plan[0])
    return {part: size / card for part, size in places.items()}
