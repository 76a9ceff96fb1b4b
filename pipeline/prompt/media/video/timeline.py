"""When each frame of a file is on the screen, known from its packets alone.

Processors choose frames by their numbers, and take frame n to be at n / rate. So every video is
put on a steady clock. For most that is the file's own; where the rate varies, frame n is whichever
is on the screen at that time.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from greenroom.kernels.arrays import Array
from greenroom.pipeline.prompt.media.recordings import SPLICE_SECONDS

# Times are in seconds, and `place` is in the file. A packet that is `hidden` only serves others.
PACKET = np.dtype(
    [(name, "f8") for name in ("shown_at", "decoded_at", "duration")]
    + [("place", "i8"), ("is_key", "?"), ("is_hidden", "?")]
)

_USUAL_RATE = Fraction(25)
_FASTEST_CLOCK = Fraction(240)
_REORDERING = 1.0  # a smaller step back is a frame that waits for its turn, or a bad guess


@dataclass(frozen=True)
class Timeline:
    """Packets are numbered in the file's order, and ranked in the screen's."""

    packets: Array
    times: Array  # of each packet, from the first that is shown
    ranks: Array
    shown: Array  # packets' numbers, by time
    count: int  # frames, on the steady clock
    rate: Fraction

    @staticmethod
    def of(packets: Array, rates: Iterable[Fraction], *, is_broadcast: bool) -> "Timeline | None":
        """`rates` are those that the header suggests. None if there is nothing to show."""
        times = _joined(packets, is_broadcast)
        by_time = np.argsort(times, kind="stable")
        # A file that was cut from a longer one may start with frames that refer to what is gone.
        key = int(packets["is_key"].argmax())
        is_shown = ~packets["is_hidden"] & (times >= times[key]) & (np.arange(len(times)) >= key)
        if not len(shown := by_time[is_shown[by_time]]):
            return None
        times -= times[shown[0]]
        count, rate = _clock(times[shown], packets["duration"][shown[-1]], rates)
        return Timeline(packets, times, np.argsort(by_time), shown, count, rate)

    def packets_of(self, frames: Iterable[int]) -> list[int]:
        """Asked for in the middle of its interval, a frame is found however times were rounded."""
        middles = (np.fromiter(frames, float) + 0.5) / float(self.rate)
        found: list[int] = self.shown[np.searchsorted(self.times[self.shown], middles) - 1].tolist()
        return found

    def key_for(self, packet: int) -> int:
        """Where decoding must start. A frame may follow a key frame, and yet be shown before it."""
        keys = np.flatnonzero(self.packets["is_key"][: packet + 1])
        return int(keys[self.ranks[keys] <= self.ranks[packet]].max(initial=0))


def _joined(packets: Array, is_broadcast: bool) -> Array:
    """The times at which they are shown, with files that were joined following one another."""
    steps = np.diff(packets["decoded_at"])
    is_splice = (steps < -_REORDERING) | (is_broadcast & (steps > SPLICE_SECONDS))
    usual = np.median(steps[~is_splice]) if not is_splice.all() else float(1 / _USUAL_RATE)
    shifts = np.concatenate([[0], np.cumsum(np.where(is_splice, usual - steps, 0))])
    times: Array = packets["shown_at"] + shifts
    return times


def _clock(times: Array, last: float, rates: Iterable[Fraction]) -> tuple[int, Fraction]:
    """The count and the rate. `last` is how long the last frame stays."""
    count, steps = len(times), np.diff(times)
    end, steps = times[-1] + last, steps[steps > 0]
    for rate in rates:
        is_steady = np.abs(times * float(rate) - np.arange(count)).max() < 0.5
        if is_steady and end * rate < count + 1:
            return count, rate
    # Quick enough to tell most frames apart, however long others stay.
    step = min(np.median(steps), steps.mean()) if len(steps) else last or float(1 / _USUAL_RATE)
    rate = min(Fraction(1 / step), _FASTEST_CLOCK)
    return max(round(end * rate), round(times[-1] * rate) + 1), rate
