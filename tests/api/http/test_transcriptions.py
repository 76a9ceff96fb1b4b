"""Transcriptions through the official client, against transformers' answers."""

import json
import re
import zlib
from itertools import pairwise

import numpy as np
import openai
import pytest
from openai.types.audio import TranscriptionVerbose

from greenroom.protocols.openai import transcriptions
from greenroom.protocols.openai.transcriptions import TRANSLATIONS
from greenroom.serve.http import gate
from support.http_server import NAME
from support.recordings import REFERENCES, clip, silence, write

CASES = json.loads((REFERENCES / "whisper.json").read_text(encoding="utf-8"))["cases"]
SCORES = json.loads((REFERENCES / "whisper_scores.json").read_text(encoding="utf-8"))["cases"]
ENGLISH = REFERENCES / "english.wav"
SAID = {
    case["timestamps"]: case["text"].strip()
    for case in CASES
    if (case["model"], case["audio"]) == ("openai/whisper-tiny", "english.wav")
}


def transcribe(server, file=ENGLISH, **parameters):
    return server.openai.audio.transcriptions.create(**{"model": NAME, "file": file} | parameters)


def test_as_json_as_text_and_as_a_stream(whisper):
    assert transcribe(whisper).text == SAID[False]
    assert transcribe(whisper, response_format="text", language="en-US") == SAID[False] + "\n"
    *deltas, done = transcribe(whisper, stream=True, language="Auto", temperature=0, prompt="")
    assert "".join(event.delta for event in deltas) == done.text == SAID[False]


def test_with_times(whisper):
    timed = transcribe(whisper, response_format="verbose_json", timestamp_granularities=["segment"])
    assert (timed.text, timed.language) == (SAID[True], "en")
    first = timed.segments[0]
    assert 0 <= first.start < first.end <= timed.segments[-1].end <= timed.duration

    words, clock = re.escape(first.text.strip()), r"00:00:\d\d{0}\d{{3}} --> 00:00:\d\d{0}\d{{3}}"
    srt, vtt = (transcribe(whisper, response_format=f, language="en") for f in ("srt", "vtt"))
    assert re.match(rf"1\n{clock.format(',')}\n{words}\n\n", srt)
    assert re.match(rf"WEBVTT\n\n{clock.format('[.]')}\n{words}\n\n", vtt)


def verbose(server, file, **parameters):
    """Validated, which the client leaves to its caller."""
    answer = transcribe(server, file, response_format="verbose_json", **parameters)
    return TranscriptionVerbose.model_validate(answer.to_dict(), strict=True)


@pytest.mark.parametrize("case", SCORES, ids=lambda case: case["audio"])
def test_segments_have_transformers_figures(whisper, case):
    answer = verbose(whisper, REFERENCES / case["audio"])
    assert [token for segment in answer.segments for token in segment.tokens] == case["tokens"][:-1]
    text = answer.text.encode()
    for segment in answer.segments:
        assert (segment.seek, segment.temperature) == (0, 0)
        assert segment.compression_ratio == len(text) / len(zlib.compress(text))
        assert segment.no_speech_prob == pytest.approx(case["no_speech_prob"], abs=0.02)
        assert segment.avg_logprob == pytest.approx(case["avg_logprob"], abs=0.02)


def test_a_segment_tells_where_its_window_began_and_how_warm_it_was(whisper, tmp_path):
    late = write(tmp_path / "late.wav", np.concatenate([silence(40), clip()]))
    for segment in verbose(whisper, late, language="English", temperature=0.1).segments:
        assert (segment.seek, segment.temperature) == (pytest.approx(3960, abs=5), 0.1)


def test_words_in_openais_form(whisper):
    answer = verbose(whisper, ENGLISH, timestamp_granularities=["word", "segment"])
    assert [word.word for word in answer.words] == SAID[True].split()
    assert all(a.start < a.end <= b.start for a, b in pairwise(answer.words))


def test_a_translation(whisper):
    """Tiny gives Spanish all the same, but less surely."""
    files, form = {"file": (REFERENCES / "spanish.wav").read_bytes()}, "verbose_json"
    answer = whisper.http.post(TRANSLATIONS, files=files, data={"response_format": form}).json()
    assert (answer["task"], answer["language"]) == ("translate", "es")
    assert answer["segments"][0]["avg_logprob"] < SCORES[1]["avg_logprob"] - 0.05


def test_a_stream_has_times_and_progress_and_ends_with_the_subtitles(whisper, tmp_path):
    late = write(tmp_path / "late.wav", np.concatenate([silence(70), clip()]))
    *deltas, done = transcribe(whisper, late, stream=True, include=["subtitles"])
    assert (deltas[0].delta, 0 < deltas[0].progress < 70) == ("", True)
    assert {round(event.duration) for event in (*deltas, done)} == {75}
    spoken = [event.segment for event in deltas if event.delta]
    assert spoken[0]["start"] == pytest.approx(70, abs=0.5)
    assert "".join(segment["text"] for segment in spoken).strip() == done.text
    assert done.subtitles["srt"] == transcribe(whisper, late, response_format="srt")


def test_an_upload_has_limits_of_its_own(whisper, monkeypatch):
    monkeypatch.setattr(gate, "MAX_BODY_BYTES", 1000)
    monkeypatch.setattr(gate, "MAX_HELD_BYTES", 1000)
    assert transcribe(whisper).text == SAID[False]
    for limit, status in [("MAX_SPOOLED_BYTES", 429), ("MAX_UPLOAD_BYTES", 413)]:
        monkeypatch.setattr(gate, limit, 1000)
        with pytest.raises(openai.APIStatusError) as refusal:
            transcribe(whisper, bytes(2000))
        assert refusal.value.status_code == status


def test_a_recording_past_the_limit_is_refused(whisper, tmp_path, monkeypatch):
    monkeypatch.setattr(transcriptions, "MAX_RECORDING_SECONDS", 60)
    told = write(tmp_path / "told.flac", silence(61), "flac")
    untold = bytearray(told.read_bytes())
    untold[22:26] = bytes(4)  # the header's count of samples
    for file in (told, bytes(untold)):
        with pytest.raises(openai.BadRequestError, match="longer than the limit of 60 seconds"):
            transcribe(whisper, file)


@pytest.mark.parametrize(
    ("parameters", "problem"),
    [
        ({"file": b"not a sound"}, "not audio in a known format"),
        ({"file": b""}, "not audio in a known format"),
        ({"language": "elvish"}, "has no 'elvish'"),
        ({"prompt": "word " * 300}, "prompt: it has 300 tokens"),
        ({"extra_body": {"track": 2}, "stream": True}, "has no audio track 2"),
        ({"temperature": 1.5}, "temperature"),
        ({"timestamp_granularities": ["word"]}, "word needs the response_format verbose_json"),
        ({"include": ["logprobs"]}, "include"),
        ({"response_format": "diarized_json"}, "response_format"),
        ({"response_format": "srt", "stream": True}, "stream"),
    ],
)
def test_what_cannot_be_transcribed_is_refused(whisper, parameters, problem):
    with pytest.raises(openai.BadRequestError, match=problem):
        transcribe(whisper, **parameters)


def test_a_path_is_not_a_file(whisper):
    path = {"file": (None, str(ENGLISH))}
    response = whisper.http.post("/v1/audio/transcriptions", files=path)
    assert (response.status_code, response.json()["error"]["param"]) == (400, "file")
    response = whisper.http.post("/v1/audio/transcriptions", files={"user": b"RIFF"})
    assert (response.status_code, response.json()["error"]["param"]) == (400, "file")


def test_each_model_refuses_the_others_work(whisper, coder):
    with pytest.raises(openai.BadRequestError, match="cannot transcribe"):
        transcribe(coder)
    with pytest.raises(openai.BadRequestError):
        whisper.chat()
    assert whisper.http.post("/v1/completions", json={"prompt": "Hello"}).status_code == 400
