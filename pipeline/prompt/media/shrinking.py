"""Making a prompt's pictures and videos just small enough to fit."""

from bisect import bisect_right
from collections.abc import Callable, Sequence

from greenroom.pipeline.prompt.media.intake import Attachment

_MOST_PIXELS = 1 << 32  # more than any processor gives a picture

Count = Callable[[Sequence[Attachment]], int]


def shrunk(pictures: Sequence[Attachment], count: Count, budget: int) -> list[Attachment]:
    """Under the highest common bound on pixels that keeps their tokens within the `budget`.

    So the largest give way first. Where no bound does, they are as small as they can be.
    """

    def within(pixels: int) -> list[Attachment]:
        return [picture.within(pixels) for picture in pictures]

    if count(pictures) <= budget:
        return list(pictures)
    fitting = bisect_right(range(1, _MOST_PIXELS), budget, key=lambda pixels: count(within(pixels)))
    return within(max(1, fitting))
