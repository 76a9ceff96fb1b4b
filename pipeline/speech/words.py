"""From timed tokens to words."""

import codecs
from collections.abc import Iterable
from itertools import accumulate
from statistics import fmean
from typing import NamedTuple

from greenroom.pipeline.speech.scripts import begins_word, width
from greenroom.pipeline.speech.transcript import Word


class TimedToken(NamedTuple):
    spelling: bytes  # which may be part of a character
    start: float
    end: float
    probability: float


def words_of(tokens: Iterable[TimedToken]) -> list[Word]:
    """Their texts join to the tokens' text. Punctuation stays with its word."""
    groups: list[tuple[str, list[TimedToken]]] = []
    for text, own in _whole_characters(tokens):
        if groups and not begins_word(groups[-1][0], text):
            before, earlier = groups.pop()
            text, own = before + text, earlier + own
        groups.append((text, own))
    return [
        Word(text, own[0].start, own[-1].end, fmean(token.probability for token in own))
        for text, own in groups
    ]


def evenly_timed(spellings: list[bytes], start: float, end: float) -> list[TimedToken]:
    """An estimate, for a model that cannot be aligned."""
    edges = [0, *accumulate(width(spelling.decode(errors="replace")) for spelling in spellings)]
    times = [start + (end - start) * edge / (edges[-1] or 1) for edge in edges]
    return [TimedToken(own, times[n], times[n + 1], 0) for n, own in enumerate(spellings)]


def _whole_characters(tokens: Iterable[TimedToken]) -> Iterable[tuple[str, list[TimedToken]]]:
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    text, held = "", []
    for token in tokens:
        text += decoder.decode(token.spelling)
        held += [token] if token.spelling else []
        if text and not decoder.getstate()[0]:
            yield text, held
            text, held = "", []
    if held:
        yield text + decoder.decode(b"", final=True), held
