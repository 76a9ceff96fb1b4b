"""Drafts from the sequence itself: what followed the longest earlier match of its end."""

import sys
from collections.abc import Sequence

from greenroom.pipeline.decode.job import Job
from greenroom.pipeline.decode.speculation.proposer import MAX_DEPTH, Draft, Odds, Price, Proposer

_LONGEST_MATCH = 32
_SEARCHED = 1 << 15  # of the latest tokens, so that a step's searches stay far below its time


class Lookup(Proposer):
    def __init__(self) -> None:
        self._matches: dict[Job, _Match] = {}

    def promise(self, job: Job) -> float:
        if job not in self._matches:
            self._matches[job] = _Match(job.sequence.tokens)
        match = self._matches[job]
        match.catch_up()
        return match.chance(match.length)

    def propose(self, jobs: Sequence[Job], price: Price) -> list[Draft]:
        return [self._matches[job].draft(price.least_chance) for job in jobs]

    def forget(self, job: Job) -> None:
        self._matches.pop(job, None)


class _Match:
    """Each new token shows whether its guess was right, so it learns without drafting."""

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens  # the sequence's own list, which grows
        self._text = _spelled(tokens)
        self._odds = Odds()
        self._search()

    def catch_up(self) -> None:
        for token in self._tokens[len(self._text) :]:
            self._text += _spelled([token])
            is_right = self.length > 0 and token == self._tokens[self._end]
            self._odds.note(_kind(self.length), is_right)
            if is_right and self.length == _LONGEST_MATCH:
                self._end += 1
            else:
                self._search()

    def chance(self, length: int) -> float:
        """That a match of this length goes on."""
        return self._odds.of(_kind(length), prior=length / (length + 3))

    def draft(self, least_chance: float) -> Draft:
        draft, following = Draft(), self._tokens[self._end : self._end + MAX_DEPTH]
        for depth in range(MAX_DEPTH):
            chance = self.chance(min(self.length + depth, _LONGEST_MATCH))
            if draft.chance * chance <= least_chance:
                break
            draft.append(following[depth % len(following)], chance)  # a short one is a cycle
        return draft

    def _search(self) -> None:
        """The latest of the longest. A longer match cannot end later than a shorter one."""
        text, length, end = self._text, 0, len(self._text) - 1
        while length < min(_LONGEST_MATCH, len(text) - 1):
            found = text.rfind(text[-length - 1 :], -_SEARCHED, end)
            if found < 0:
                break
            length += 1
            end = found + length
        self.length, self._end = length, end


def _spelled(tokens: Sequence[int]) -> str:
    """A character a token, since nothing in Python searches as fast as `str.rfind`."""
    return "".join([chr(token % sys.maxunicode) for token in tokens])


def _kind(length: int) -> int:
    """Two to an octave."""
    return (length * length).bit_length()
