"""From logits to a token."""

from dataclasses import dataclass

from greenroom.kernels.plan.operands import Rows


@dataclass(frozen=True, eq=False)
class Sample:
    """Draw a token at the row's temperature and key; -1 when no token can be drawn."""

    logits: Rows
    banned: tuple[int, ...]
    out: Rows
