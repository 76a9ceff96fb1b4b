"""Transcriptions through the official client, against transformers' answers."""

import json
import re
import zlib

import numpy as np
import openai
import pytest
from openai.types.audio import TranscriptionVerbose

from greenroom.protocols.openai import transcriptions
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
        ({"prompt": "Names"}, "prompt: this parameter is not supported"),
        ({"temperature": 1.5}, "temperature"),
        ({"timestamp_granularities": ["word"]}, "word is not supported"),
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


def test_each_model_refuses_the_others_work(whisper, coder):
    with pytest.raises(openai.BadRequestError, match="cannot transcribe"):
        transcribe(coder)
    with pytest.raises(openai.BadRequestError):
        whisper.chat()
    assert whisper.http.post("/v1/completions", json={"prompt": "Hello"}).status_code == 400
