"""From timed tokens to words, from words to cues, and from cues to files."""

import unicodedata
from itertools import pairwise

import pytest

from greenroom.pipeline.speech import subtitles
from greenroom.pipeline.speech.cues import cut
from greenroom.pipeline.speech.transcript import Cue, Segment, Word
from greenroom.pipeline.speech.words import TimedToken, evenly_timed, words_of

TALK = (
    " When we first looked at the numbers, nobody in the room believed them."
    " So Dr. Smith asked us to measure everything again, from the very beginning, and we did."
)
JAPANESE = (
    "今日はとても良い天気ですね。「明日も晴れるでしょう」と、ニュースキャスターが言っていました。"
    * 2
)
THAI = "เมื่อวานนี้ฉันไปตลาดและซื้อผลไม้มาหลายอย่างเพื่อเตรียมไว้ให้แขกที่จะมาเยี่ยมในวันพรุ่งนี้" * 2


def spoken(text, seconds, start=0):
    """A token for each byte, as a model spells a rare character."""
    return words_of(evenly_timed([bytes([b]) for b in text.encode()], start, start + seconds))


def texts(cues):
    return [cue.text for cue in cues]


@pytest.mark.parametrize(
    "words",
    [
        [" ¿Qué", ' "tal"?', " well-known,", " 3.14"],
        ["你", "好。", "「GPT", "很", "好」、", " OK"],
        ["ちょっ", "と", "コー", "ヒー"],
        ["ไม่", "เป็", "น"],
        [" 안녕하세요,", " 여러분"],
    ],
    ids="".join,
)
def test_words_keep_their_punctuation_and_their_whole_characters(words):
    assert [word.word for word in spoken("".join(words), 1)] == words


def test_a_word_has_the_times_and_the_mean_probability_of_its_tokens():
    spellings = [b"", b" caf", b"\xc3", b"\xa9", b" x", b"\xe4", b""]
    tokens = [TimedToken(own, n, n + 1, n / 8) for n, own in enumerate(spellings)]
    assert words_of(tokens) == [Word(" café", 1, 4, 0.25), Word(" x\ufffd", 4, 6, 0.5625)]


def test_cues_and_lines_break_at_punctuation():
    assert texts(cut(spoken(TALK, 10), 10)) == [
        "When we first looked at the numbers,\nnobody in the room believed them.",
        "So Dr. Smith asked us to\nmeasure everything again,",
        "from the very beginning, and we did.",
    ]


def test_a_pause_is_a_place_to_break_and_a_long_one_ends_a_cue():
    first, second = " we went down to the river in the morning and", " then we waited" * 3
    cues = cut(spoken(first, 3) + spoken(second, 3, 3.4), 9)
    assert [text.replace("\n", " ") for text in texts(cues)] == [first.strip(), second.strip()]
    cues = cut(spoken(" and", 0.2) + spoken(" so", 0.2, 3), 3.5)
    assert cues == [Cue(0, 1, "and"), Cue(3, 3.5, "so")]  # each stays for as long as it may


@pytest.mark.parametrize("seconds", [1, 12, 30])
@pytest.mark.parametrize("text", [TALK, JAPANESE, THAI, " a", " " + "x" * 200], ids=lambda t: t[:5])
def test_every_cue_keeps_to_the_limits_and_no_text_is_lost(text, seconds):
    cues = cut(spoken(text, seconds), seconds, "[1] ")
    assert all(a.end <= b.start for a, b in pairwise(cues))
    assert all(0 < round(cue.end - cue.start, 3) <= 7 and cue.text[:4] == "[1] " for cue in cues)
    assert all(cue.text.count("\n") < 2 for cue in cues)
    lines = [line for cue in cues for line in cue.text.split("\n")]
    assert max(map(len, lines)) <= (23 if text == JAPANESE else 42)
    lines = [line.removeprefix("[1] ") for line in lines]
    assert "".join(lines).replace(" ", "") == text.replace(" ", "")
    assert not any(unicodedata.category(line[0]) in ("Mn", "Po", "Pe", "Lm") for line in lines)
    assert not any(line[-1] in "「เแไใ" for line in lines)


def test_files():
    cues = [Cue(59.9996, 3723.04, "Déjà\nvu.")]
    srt, vtt = ("".join(subtitles.written(cues, form)) for form in ("srt", "vtt"))
    assert srt == "1\n00:01:00,000 --> 01:02:03,040\nDéjà\nvu.\n\n"
    assert vtt == "WEBVTT\n\n00:01:00.000 --> 01:02:03.040\nDéjà\nvu.\n\n"


def test_a_models_text_can_neither_style_a_cue_nor_begin_another():
    cues = cut(spoken("<b>R&D</b> {\\an8}\r\n\n2\n0:01 --> 0:02\x1b", 1), 1)
    _, _, text = "".join(subtitles.written(cues, "srt")).rstrip().splitlines()
    assert "R&D" in text
    assert not set(text) & set("<>{}\x1b")
    *_, text = "".join(subtitles.written(cues, "vtt")).rstrip().splitlines()
    assert text == "&lt;b&gt;R&amp;D&lt;/b&gt; {\\an8} 2 0:01 --&gt; 0:02"


def test_the_cues_of_two_channels_take_turns():
    def segment(channel, *starts):
        cues = [Cue(start, start + 1, "") for start in starts]
        return Segment(starts[0], starts[-1] + 1, "", [], cues=cues, channel=channel)

    cues = subtitles.cues_of([segment(1, 0, 4, 8), segment(2, 2, 5), segment(2, 7)])
    assert [cue.start for cue in cues] == [0, 2, 4, 5, 7, 8]
