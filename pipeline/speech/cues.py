"""Cutting timed words into subtitles that can be read."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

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
    room = LINE_WIDTH - scripts.width(label)
    parts = [part for word in words if line(word.word) for part in _fitted(word, room)]
    breaks = [_break_cost(*pair) for pair in pairwise(parts)]
    best: list[tuple[float, int, str]] = [(0, 0, "")]  # its cost, and its last cue's start and text
    for end in range(1, len(parts) + 1):
        ways = []
        for start in reversed(range(end)):
            own = parts[start:end]
            if not _may_share_a_cue(own) or not (laid := _laid_out(own, breaks[start:], label)):
                break
            cost, text = laid
            cost += 1 + _FLASH * max(0, 1 - (own[-1].end - own[0].start) / _READABLE_SECONDS)
            ways.append((best[start][0] + cost + (breaks[start - 1] if start else 0), start, text))
        best.append(min(ways))

    cues, end = [], len(parts)
    while end:
        _, start, text = best[end]
        began, ended = parts[start].start, parts[end - 1].end
        ended = min(max(ended, began + _READABLE_SECONDS), began + MAX_SECONDS, until)
        cues.append(Cue(round(began, 3), round(ended, 3), text))
        end, until = start, began
    return cues[::-1]


def _fitted(word: Word, room: int) -> Iterator[Word]:
    """In parts, if it is too long for a line."""
    text = " " * word.word[:1].isspace() + line(word.word) + " " * word.word[-1:].isspace()
    cuts = [0]
    while scripts.width(text[cuts[-1] :].strip()) > room:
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


def _may_share_a_cue(words: Sequence[Word]) -> bool:
    longest = max((after.start - before.end for before, after in pairwise(words)), default=0)
    is_brief = round(words[-1].end - words[0].start, 3) <= MAX_SECONDS
    return len(words) == 1 or (is_brief and longest < _LONG_PAUSE)


def _laid_out(words: Sequence[Word], breaks: list[float], label: str) -> tuple[float, str] | None:
    """On one line if they fit, or else on the best two; with the cost of that."""
    texts = [label + words[0].word.lstrip(), *(word.word for word in words[1:])]
    whole = "".join(texts)
    slack = _SLACK * (1 - scripts.width(whole) / (2 * LINE_WIDTH)) ** 2
    if scripts.width(line(whole)) <= LINE_WIDTH:
        return slack, line(whole)
    best = math.inf, ""
    for at, cost in zip(accumulate(map(len, texts[:-1])), breaks, strict=False):
        lines = line(whole[:at]), line(whole[at:])
        upper, lower = map(scripts.width, lines)
        if max(upper, lower) <= LINE_WIDTH:
            cost = _LINE_BREAK * cost + _UNEVEN_LINES * abs(upper - lower) / LINE_WIDTH
            best = min(best, (slack + cost, "\n".join(lines)))
    return best if best[1] else None
