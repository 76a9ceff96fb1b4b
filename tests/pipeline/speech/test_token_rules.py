"""Tokens 0 to 3 are text, 4 stops, and 5 to 9 are timestamps."""

import numpy as np
import pytest

from support.samplers import pick_after

TIMED = {"stop_tokens": [4], "first_timestamp": 5, "latest_opening": 6}


def allowed(answer, **settings):
    favouring = 20 * np.eye(10, dtype=np.float32)
    return [t for t in range(10) if pick_after([9], answer, favouring[t], **settings)[0] == t]


def test_suppression():
    settings = {"suppressed_tokens": [1, 8], "suppressed_openings": [0, 4]}
    assert allowed([], **settings) == [2, 3, 5, 6, 7, 9]
    assert allowed([2], **settings) == [0, 2, 3, 4, 5, 6, 7, 9]


def test_a_span_that_begins_before_the_speech_ends_must_be_finished():
    answers = [6], [6, 0], [6, 0, 7], [6, 0, 7, 7], [6, 0, 8, 8]
    may_stop = [4 in allowed(answer, **TIMED, speech_until=8) for answer in answers]
    assert may_stop == [False, False, True, False, True]


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        pytest.param([], [5, 6], id="it opens with an early time"),
        pytest.param([6], [0, 1, 2, 3, 4], id="text follows a start"),
        pytest.param([6, 0], [0, 1, 2, 3, 4, 7, 8, 9], id="a span ends after it began"),
        pytest.param([6, 0, 8], [4, 8, 9], id="the next begins no earlier"),
        pytest.param([6, 0, 8, 8], [0, 1, 2, 3, 4], id="and has text too"),
    ],
)
def test_timestamps_pair_up_and_rise(answer, expected):
    assert allowed(answer, **TIMED) == expected


@pytest.mark.parametrize(("text_odds", "expected"), [(4.4, 7), (4.6, 2)])
def test_timestamps_compete_with_text_as_one(text_odds, expected):
    odds = np.array([1, 1, text_odds, 1, 1, 9, 1, 1.5, 1, 1], np.float32)
    assert pick_after([9], [5, 0], np.log(odds), **TIMED)[0] == expected
