"""How long a step of so many rows takes, as the steps so far have shown."""

import numpy as np

from greenroom.kernels.arrays import Array

_HOPED_SLOPE = 0.06  # of a row past any that was timed, against a step of one; low, so it is tried
_LEAST_RATE, _PACE_RATE = 0.1, 0.25
_MOST_SURPRISE = 1.5  # a step that was held up says little about the next


class StepCosts:
    """A step takes the machine's present pace times its size's own factor.

    The pace follows what all sizes share, such as other programs and the length of the context,
    so sizes that were timed long apart can still be compared.
    """

    def __init__(self, most_rows: int) -> None:
        self._rows = np.arange(most_rows + 1)
        self._visits: dict[int, int] = {}
        self._last_rows = 0
        self._factors = _hoped(self._rows)
        self._pace = 0.0

    @property
    def is_known(self) -> bool:
        return self._pace > 0

    @property
    def seconds(self) -> Array:
        """By the number of rows."""
        return self._pace * self._factors

    def note(self, rows: int, seconds: float) -> None:
        if rows not in self._visits:  # it may have been captured as it ran
            self._visits[rows] = 0
            return
        self._pace = self._pace or seconds / self._factors[rows]
        surprise = seconds / (self._pace * self._factors[rows])
        surprise = min(max(surprise, 1 / _MOST_SURPRISE), _MOST_SURPRISE)
        # Only a change of size tells a size's factor from the pace.
        if rows == self._last_rows:
            self._pace *= surprise**_PACE_RATE
            return
        self._last_rows = rows
        self._visits[rows] += 1
        own_rate = max(1 / self._visits[rows], _LEAST_RATE)
        self._factors[rows] *= surprise**own_rate
        self._pace *= surprise ** ((1 - own_rate) * _PACE_RATE)

        timed = sorted(size for size, visits in self._visits.items() if visits)
        nearest = self._rows.clip(timed[0], timed[-1])
        between = np.interp(self._rows, timed, self._factors[timed])
        self._factors = between * _hoped(self._rows) / _hoped(nearest)


def _hoped(rows: Array) -> Array:
    return 1 + _HOPED_SLOPE * (rows - 1.0)
