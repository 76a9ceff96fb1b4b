"""Cutting timed words into subtitles that can be read."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise, starmap
from typing import NamedTuple

from greenroom.pipeline.speech import scripts
from greenroom.pipeline.speech.subtitles import line
from greenroom.pipeline.speech.transcript import Cue, Word

LINE_WIDTH = 42
MAX_SECONDS = 7.0
_READABLE_SECONDS = 1.0  # a shorter cue stays on, if the next leaves it room
_LONG_PAUSE = 1.0  # no cue shows words before such a pause has passed
_SHORT_PAUSE = 0.3  # is as good a place for a break as a comma

# Such as "Dr." or an initial, whose full stop ends no sentence.
_TITLE = re.compile(r" ?[A-Z][b-df-hj-np-tv-xz]{0,2}\.")

# What makes one way of cutting worse than another. A cue itself costs 1.
_AFTER_CLAUSE, _INSIDE_CLAUSE, _INSIDE_WORD = 1.0, 4.0, 6.0  # a break there
_LINE_BREAK = 0.2  # is this share of a break between cues
_UNEVEN_LINES = 1.0  # if one were empty
_SLACK = 1.0  # if a cue were empty; it grows by the square, which evens out the cues
_FLASH = 3.0  # a cue that lasted no time


def cut(words: Sequence[Word], until: float, label: str = "") -> list[Cue]:
    """The cheapest of all ways that keep to the limits. No cue lasts past `until`.

    Each cue begins with the `label`.
    """
    text = _Text(words, label)
    parts = text.parts
    best = [_Way(0, 0, 0)]  # for the first so many parts
    for end in range(1, len(parts) + 1):
        ways = text.last_cues(end)
        best.append(min(way._replace(cost=best[way.start].cost + way.cost) for way in ways))

    cues, end = [], len(parts)
    while end:
        _, start, middle = best[end]
        began, ended = parts[start].start, parts[end - 1].end
        ended = min(max(ended, began + _READABLE_SECONDS), began + MAX_SECONDS, until)
        halves = parts[start:middle], parts[middle:end]
        lines = (line("".join(part.word for part in half)) for half in halves)
        cues.append(Cue(round(began, 3), round(ended, 3), label + "\n".join(filter(None, lines))))
        end, until = start, began
    return cues[::-1]


class _Way(NamedTuple):
    cost: float
    start: int  # of its last cue
    middle: int  # where that cue's first line ends


class _Text:
    """Words that each fit a line, and the cost of a break before each."""

    def __init__(self, words: Sequence[Word], label: str) -> None:
        self._indent = scripts.width(label)
        room = LINE_WIDTH - self._indent
        self.parts = [part for word in words if line(word.word) for part in _fitted(word, room)]
        self._breaks = [0, *starmap(_break_cost, pairwise(self.parts))]
        self._edges = [0, *accumulate(scripts.width(part.word) for part in self.parts)]

    def last_cues(self, end: int) -> Iterator[_Way]:
        """Each cue that can end before this part, with its own cost. One part alone always can."""
        parts = self.parts
        for start in reversed(range(end)):
            seconds = parts[end - 1].end - parts[start].start
            if start + 1 < end:
                pause = parts[start + 1].start - parts[start].end
                if seconds > MAX_SECONDS or pause >= _LONG_PAUSE:
                    return
            if not (layouts := list(self._layouts(start, end))):
                return
            cost, middle = min(layouts)
            cost += _SLACK * (1 - self._width(start, end) / (2 * LINE_WIDTH)) ** 2
            cost += _FLASH * max(0, 1 - seconds / _READABLE_SECONDS)
            yield _Way(1 + self._breaks[start] + cost, start, middle)

    def _layouts(self, start: int, end: int) -> Iterator[tuple[float, int]]:
        """One line if that will do, or else each pair of lines that will."""
        if self._indent + self._width(start, end) <= LINE_WIDTH:
            yield 0, end
            return
        for middle in range(start + 1, end):
            upper, lower = self._indent + self._width(start, middle), self._width(middle, end)
            if max(upper, lower) <= LINE_WIDTH:
                unevenness = abs(upper - lower) / LINE_WIDTH
                yield _LINE_BREAK * self._breaks[middle] + _UNEVEN_LINES * unevenness, middle

    def _width(self, start: int, end: int) -> int:
        return self._edges[end] - self._edges[start] - self.parts[start].word.startswith(" ")


def _fitted(word: Word, room: int) -> Iterator[Word]:
    """In parts, if it is too long for a line."""
    text = " " * word.word[:1].isspace() + line(word.word) + " " * word.word[-1:].isspace()
    cuts = [0]
    while scripts.width(text[cuts[-1] :].lstrip()) > room:
        ends = range(cuts[-1] + 1, min(cuts[-1] + room + 1, len(text)))
        fitting = [end for end in ends if scripts.width(text[cuts[-1] : end]) <= room]
        cuts.append(max(fitting, key=lambda at: (not scripts.clings(text[at - 1], text[at]), at)))
    pace = (word.end - word.start) / len(text)
    for first, end in pairwise([*cuts, len(text)]):
        start = word.start + pace * first
        yield replace(word, word=text[first:end], start=start, end=word.start + pace * end)


def _break_cost(before: Word, after: Word) -> float:
    ending = scripts.without_closers(before.word.rstrip())
    is_spaced = " " in (before.word[-1], after.word[0])
    if not any(map(str.isalnum, after.word)):  # as in French, where a space comes before a "?"
        return _INSIDE_WORD
    if ending.endswith(scripts.SENTENCE_ENDS) and not _TITLE.fullmatch(ending):
        return 0
    cost = _INSIDE_CLAUSE if is_spaced else _INSIDE_WORD
    pause = min(1, (after.start - before.end) / _SHORT_PAUSE)
    if ending.endswith(scripts.CLAUSE_ENDS):
        return _AFTER_CLAUSE * (1 - pause / 2)
    return cost - (cost - _AFTER_CLAUSE) * pause
