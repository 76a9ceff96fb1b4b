"""Reading an answer about a window of ten seconds, and writing its segments out."""

import numpy as np
import pytest

from greenroom.pipeline.speech.drafts import without_loop
from greenroom.pipeline.speech.segments import Segmenter
from greenroom.pipeline.speech.voice import FRAME_SECONDS, Voice
from greenroom.pipeline.speech.windows import Window
from support.recordings import RATE, noise

END, TIME_ZERO = ord("."), 1000
SEGMENTER = Segmenter(TIME_ZERO, 1.0, lambda tokens: bytes(tokens).decode().strip("."))


def tokens_of(answer):
    """Numbers are timestamps in seconds, letters are text, and a full stop ends the answer."""
    return [TIME_ZERO + int(word) if word.isdigit() else ord(word) for word in answer.split()]


def read(answer, spoken=((0, 10),)):
    times = np.arange(0, 10, FRAME_SECONDS)
    chances = sum((start <= times) & (times < end) for start, end in spoken)
    window, tokens = Window(100, noise(10), RATE, Voice(chances)), tokens_of(answer)
    return SEGMENTER.read(window, tokens, has_ended=tokens[-1] == END)


def resumes_at(reading):
    return reading.unheard[0].start - 100 if reading.unheard else 10


@pytest.mark.parametrize(
    ("answer", "spoken_until", "segments", "seconds"),
    [
        pytest.param("a b .", 10, [(0, 10, "ab")], 10, id="no timestamps"),
        pytest.param("0 a 4 5 b 9 .", 10, [(0, 4, "a"), (5, 9, "b")], 10, id="finished"),
        pytest.param("0 a 4 .", 4, [(0, 4, "a")], 10, id="then only background"),
        pytest.param("0 a 4 .", 10, [(0, 4, "a")], 4, id="speech overlooked"),
        pytest.param("0 a 9 9 .", 10, [(0, 9, "a")], 9, id="it says that more follows"),
        pytest.param("0 a 10 10 .", 10, [(0, 10, "a")], 10, id="but nothing does"),
        pytest.param("0 a 4 4 b b b", 10, [(0, 4, "a")], 4, id="cut off"),
        pytest.param("0 a 10 10 a 20 .", 10, [(0, 10, "a")], 10, id="doubled into the padding"),
        pytest.param("0 a 4 4 b 30 .", 10, [(0, 4, "a")], 4, id="a wild end"),
        pytest.param("1 a 30 .", 10, [(1, 10, "a")], 10, id="a wild end to the only span"),
        pytest.param("0 a 11 .", 10, [(0, 10, "a")], 10, id="a late end"),
        pytest.param("0 a b", 10, [(0, 10, "ab")], 10, id="cut off in its first span"),
        pytest.param("0 .", 10, [], 10, id="nothing"),
    ],
)
def test_segments_and_where_to_resume(answer, spoken_until, segments, seconds):
    reading = read(answer, [(0, spoken_until)])
    assert [(s.start - 100, s.end - 100, s.text) for s in reading.segments] == segments
    assert resumes_at(reading) == pytest.approx(seconds, abs=FRAME_SECONDS)


def test_a_timestamp_that_just_misses_a_pause_doubles_no_word():
    assert 4.35 < resumes_at(read("0 a 4 4 .", [(0, 4.4), (4.8, 10)])) < 4.8
    assert 3.2 < resumes_at(read("0 a 4 4 .", [(0, 3.2), (3.7, 10)])) < 3.75
    assert not read("0 a 9 9 .", [(0, 9.4)]).unheard


def test_a_last_span_with_too_few_words_for_its_speech_is_heard_again_in_parts():
    spoken = [(0, 3), (3.5, 5), (6, 10)]
    reading = read("0 a b c d e f 3 3 g h i 10 .", spoken)
    assert [segment.text for segment in reading.segments] == ["abcdef"]
    parts = [(part.start - 100, part.end - 100) for part in reading.unheard]
    np.testing.assert_allclose(parts, [(3, 5.5), (5.5, 10)], atol=0.05)
    assert not read("0 a b c d e f 3 3 g h i j k l m n o 10 .", spoken).unheard


def test_a_segment_does_not_cover_the_pauses_around_its_speech():
    segments = read("0 a 4 4 b 10 .", [(2, 4.3), (7, 9)]).segments
    times = [(segment.start - 100, segment.end - 100) for segment in segments]
    np.testing.assert_allclose(times, [(1.8, 4), (6.8, 9.5)], atol=0.05)


def test_the_segments_of_a_finished_answer_hold_all_its_tokens():
    answer = "0 a 4 5 b 9 ."
    tokens = np.concatenate([segment.tokens for segment in read(answer).segments])
    assert tokens.tolist() == tokens_of(answer)


@pytest.mark.parametrize(
    ("answer", "kept"),
    [
        ("0 a b c c c c c", "0 a b c"),
        ("a a a b c d c d c d c", "a a a b c d"),
        ("a b a b c", "a b a b c"),
        ("a", "a"),
    ],
)
def test_a_loop_is_cut_after_its_first_round(answer, kept):
    assert without_loop(tokens_of(answer)) == tokens_of(kept)
