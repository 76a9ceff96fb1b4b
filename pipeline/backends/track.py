"""Stepping a decoder without a scheduler, as checks and benchmarks do."""

from collections.abc import Sequence

from greenroom.kernels.draw import Want
from greenroom.kernels.plan import PAGE_TOKENS, RECURRENT, pages_for
from greenroom.pipeline.backends.seams import Chunk, PipelineDecoderComponent
from greenroom.pipeline.package.spec import Tensors


def longest_track(decoder: PipelineDecoderComponent) -> int:
    pools = (count * PAGE_TOKENS for group, count in decoder.blocks.items() if group.grows)
    return min([decoder.limits.context, *pools])


class Track:
    """A lane with blocks of its own for `length` tokens, beside other lanes of that length."""

    def __init__(self, decoder: PipelineDecoderComponent, lane: int, length: int) -> None:
        counts = {g: pages_for(g.length or length) for g in decoder.blocks if g != RECURRENT}
        self.lane = lane
        self.pages = {g: list(range(lane * n, (lane + 1) * n)) for g, n in counts.items()}
        self._has_state = RECURRENT in decoder.blocks
        self._states: dict[int, int] = {}
        decoder.release(lane)

    def chunk(
        self,
        tokens: Sequence[int],
        start: int,
        end: int,
        extras: Tensors | None = None,
        wants: Sequence[Want] = (Want(),),
    ) -> Chunk:
        """It must go on from the last chunk, or take its place."""
        if self._has_state:  # two blocks take turns
            read = {start: self._states[start]} if start else {}
            self._states = read | {end: read.get(start, 2 * self.lane + 1) ^ 1}
        return Chunk(self.lane, tokens, start, end, self.pages, self._states, extras or {}, wants)
