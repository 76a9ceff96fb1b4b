"""Tokens 0 to 3 are text, 4 stops, and 5 to 9 are timestamps."""

import numpy as np
import pytest

from greenroom.pipeline.decode.sampling.sampler import Sampler
from greenroom.pipeline.decode.sampling.settings import Sampling

TIMED = {"stop_tokens": [4], "first_timestamp": 5, "latest_opening": 6}


def sampler_after(answer, **settings):
    sampler = Sampler(Sampling(**settings), prompt=[9])
    for token in answer:
        sampler.accept(token)
    return sampler


def allowed(sampler):
    favouring = 20 * np.eye(10, dtype=np.float32)
    return [token for token in range(10) if sampler.picker(favouring[token]) == token]


def test_suppression():
    settings = {"suppressed_tokens": [1, 8], "suppressed_openings": [0, 4]}
    assert allowed(sampler_after([], **settings)) == [2, 3, 5, 6, 7, 9]
    assert allowed(sampler_after([2], **settings)) == [0, 2, 3, 4, 5, 6, 7, 9]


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
    assert allowed(sampler_after(answer, **TIMED)) == expected


@pytest.mark.parametrize(("text_odds", "expected"), [(4.4, 7), (4.6, 2)])
def test_timestamps_compete_with_text_as_one(text_odds, expected):
    odds = np.array([1, 1, text_odds, 1, 1, 9, 1, 1.5, 1, 1], np.float32)
    assert sampler_after([5, 0], **TIMED).picker(np.log(odds)) == expected
