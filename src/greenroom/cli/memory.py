"""What `greenroom inspect` says of a decoder's memory, and of its place on given cards."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise

from greenroom.cluster.nodes import Node
from greenroom.cluster.placement import place
from greenroom.cluster.staging import Staging
from greenroom.pipeline.backends.seams import DeclinedError
from greenroom.pipeline.backends.sizing import GIB
from greenroom.pipeline.backends.stages.demands import AMPLE_TOKENS
from greenroom.pipeline.backends.stages.fitting import PRECISIONS, Fitting
from greenroom.pipeline.errors import InputError
from greenroom.pipeline.options import MAX_REPLICAS, EngineOptions
from greenroom.pipeline.package.spec import PipelineSpec

_CARDS = re.compile(r"\s*(?:(\d{1,4})\s*[x*\u00d7])?\s*(\d{1,4}(?:\.\d+)?)\s*(?:g|gi?b)?\s*", re.I)


def parse_cards(text: str) -> tuple[int, ...]:
    """Their sizes in bytes. A card's "GB" are GiB."""
    matches = [_CARDS.fullmatch(part) for part in re.split("[,+]", text)]
    cards = [int(float(m[2]) * GIB) for m in matches if m for _ in range(int(m[1] or 1))]
    if not (all(matches) and all(cards) and 0 < len(cards) <= MAX_REPLICAS):
        raise InputError(f"--cards takes up to {MAX_REPLICAS} sizes in GB, as in 4x24 or 24,48")
    return tuple(cards)


def memory_report(
    spec: PipelineSpec, options: EngineOptions, cards: Sequence[int], bits: int | None = None
) -> Iterator[str]:
    """`bits` is that of a quantised checkpoint, of which `spec` is a sketch."""
    name, precisions = spec.decoder_name, PRECISIONS
    if options.for_component(name).backend == "ort":
        return
    if bits:
        precisions = ("int8",) if bits == 8 else ("int4",)
        options = options.with_own(name, precision=precisions[0])
        yield f"\nit comes quantised, to about the size of {precisions[0]}"
    try:
        fitting = Fitting(spec, options)
    except DeclinedError:
        return  # it would run on ort, which keeps the weights as the files have them
    tokens = min(AMPLE_TOKENS, fitting.demands.context)
    yield f"\nthe decoder's memory\n  precision    weights   KV a token   with {tokens:,} tokens"
    for precision in precisions:
        demands = (own := fitting.at(precision)).demands
        whole = demands.whole
        weights, total = _gib(whole.weights + whole.tables), _gib(demands.nbytes(whole))
        line = f"  {precision:9}{weights:>11}{whole.token / 1024:9.1f} KiB{total:>14}"
        yield line + (f"     {_summary(spec, own, cards)}" if cards else "")
    if cards:
        yield from _layout(spec, fitting, cards)


def _staging(spec: PipelineSpec, fitting: Fitting, cards: Sequence[int]) -> tuple[Staging, int]:
    """With its stages chosen, and how many copies `serve` and `batch` would start."""
    nodes = [Node("given", len(cards), tuple(cards))]
    options = fitting.engine.with_own(spec.decoder_name, accelerator_type=None)
    options = options.model_copy(update={"device": "cuda"})
    stages = options.stages or Staging(spec, options, nodes).fewest(fitting)
    staging = Staging(spec, options.model_copy(update={"stages": stages}), nodes)
    fitting.split(staging.rooms(stages))
    return staging, place(spec, staging.options, nodes, "node")[spec.decoder_name].replicas


def _summary(spec: PipelineSpec, fitting: Fitting, cards: Sequence[int]) -> str:
    try:
        staging, copies = _staging(spec, fitting, cards)
    except InputError:
        return "does not fit"
    stages = staging.options.stage_count
    return f"{stages} stage{'s' * (stages > 1)}, {copies} cop{'ies' if copies > 1 else 'y'}"


def _layout(spec: PipelineSpec, fitting: Fitting, cards: Sequence[int]) -> Iterator[str]:
    kinds = (f"{count} x {size / GIB:.3g}" for size, count in Counter(cards).items())
    yield f"\nat {fitting.precision}, on {' + '.join(kinds)} GiB"
    try:
        staging, _ = _staging(spec, fitting, cards)
    except InputError as refusal:
        yield f"  {refusal}"
        return
    demands, rooms = fitting.demands, staging.rooms(staging.options.stage_count)
    for number, (start, end) in enumerate(pairwise(fitting.split(rooms))):
        needed, room = demands.nbytes(demands.between(start, end)), rooms[number].nbytes
        layers = f"layers {start.layers + 1} to {end.layers}"
        yield f"  stage {number + 1:<3}{layers:18}{_gib(needed):>10} of its {_gib(room)}"


def _gib(nbytes: int) -> str:
    return f"{nbytes / GIB:.{1 if nbytes >= GIB else 3}f} GiB"
