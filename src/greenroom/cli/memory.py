"""What `greenroom inspect` says of a decoder's memory, and of its place on given cards."""

import math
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
from greenroom.pipeline.options import MAX_REPLICAS, EngineOptions, Precision
from greenroom.pipeline.package.spec import PipelineSpec

_CARDS = re.compile(r"\s*(?:(\d{1,4})\s*[x*\u00d7])?\s*(\d{1,4}(?:\.\d+)?)\s*(?:g|gi?b)?\s*", re.I)


def parse_cards(text: str) -> tuple[int, ...]:
    """Their sizes in bytes. A card's "GB" are GiB."""
    matches = [_CARDS.fullmatch(part) for part in re.split("[,+]", text)]
    cards = [int(float(m[2]) * GIB) for m in matches if m for _ in range(int(m[1] or 1))]
    if not (all(matches) and all(cards) and 0 < len(cards) <= MAX_REPLICAS):
        raise InputError(f"--cards takes up to {MAX_REPLICAS} sizes in GB, as in 4x24 or 24,48")
    return tuple(cards)


def fitting_of(
    spec: PipelineSpec, options: EngineOptions, of_codes: Sequence[Precision] = ()
) -> Fitting | None:
    """None on ort, which keeps the weights as the files have them.

    `of_codes` stand for a quantised checkpoint, of which `spec` is a sketch.
    """
    own = options.for_component(spec.decoder_name)
    if own.backend == "ort":
        return None
    if of_codes and own.precision not in of_codes:
        options = options.with_own(spec.decoder_name, precision=of_codes[0])
    try:
        return Fitting(spec, options, precisions=of_codes or PRECISIONS)
    except DeclinedError:
        return None


def memory_report(fitting: Fitting, cards: Sequence[int]) -> Iterator[str]:
    tokens = min(AMPLE_TOKENS, fitting.demands.context)
    yield f"\nthe decoder's memory\n  precision    weights   KV a token   with {tokens:,} tokens"
    for precision in fitting.precisions:
        demands = (own := fitting.at(precision)).demands
        whole = demands.whole
        weights, total = _gib(whole.weights + whole.tables), _gib(demands.nbytes(whole))
        line = f"  {precision:9}{weights:>11}{whole.token / 1024:9.1f} KiB{total:>14}"
        yield line + (f"     {_summary(own, cards)}" if cards else "")
    if cards:
        yield from _table(fitting, cards)


class Layout:
    """Of a decoder on these cards. Raises InputError if there is none."""

    def __init__(self, fitting: Fitting, cards: Sequence[int]) -> None:
        spec, demands, name = fitting.spec, fitting.demands, fitting.spec.decoder_name
        nodes = [Node("given", len(cards), tuple(cards))]
        share = fitting.engine.own(name).gpu_share or None
        options = fitting.engine.with_own(name, accelerator_type=None, gpu_share=share)
        options = options.model_copy(update={"device": "cuda"})
        self.stages = options.stages or Staging(spec, options, nodes).fewest(fitting)
        options = options.model_copy(update={"stages": self.stages})
        self.rooms = Staging(spec, options, nodes).rooms(self.stages)
        self.spans = list(pairwise(fitting.split(self.rooms)))
        self.demands = [demands.between(*span) for span in self.spans]
        self.tokens = min(map(demands.tokens_left, self.demands, self.rooms))
        self.copies = place(spec, options, nodes, "node")[name].replicas  # in `serve` and `batch`


def _summary(fitting: Fitting, cards: Sequence[int]) -> str:
    try:
        layout = Layout(fitting, cards)
    except InputError:
        return "does not fit"
    stages, copies = layout.stages, layout.copies
    counts = f"{stages} stage{'s' * (stages > 1)}, {copies} cop{'ies' if copies > 1 else 'y'}"
    is_tight = layout.tokens < min(AMPLE_TOKENS, fitting.demands.context)
    return counts + f"; {_kv_left(layout)}" * is_tight


def _table(fitting: Fitting, cards: Sequence[int]) -> Iterator[str]:
    kinds = (f"{count} x {size / GIB:.3g}" for size, count in Counter(cards).items())
    yield f"\nat {fitting.precision}, on {' + '.join(kinds)} GiB"
    try:
        layout = Layout(fitting, cards)
    except InputError as refusal:
        yield f"  {refusal}"
        return
    for number, (start, end) in enumerate(layout.spans):
        needed, room = fitting.demands.nbytes(layout.demands[number], 0), layout.rooms[number]
        layers = f"layers {start.layers + 1} to {end.layers}"
        yield f"  stage {number + 1:<3}{layers:18}{_gib(needed):>10} of its {_gib(room.nbytes)}"
    if layout.tokens < math.inf:
        yield f"  {_kv_left(layout)}"


def _kv_left(layout: Layout) -> str:
    if not layout.tokens:
        return "too tight to be sure that it loads"
    return f"room for the KV of about {float(f'{layout.tokens:.2g}'):,.0f} tokens"


def _gib(nbytes: int) -> str:
    return f"{nbytes / GIB:.{1 if nbytes >= GIB else 3}f} GiB"
