"""Whatever form a recording comes in, a model hears the same."""

import os
import threading
import tracemalloc

import numpy as np
import pytest

from greenroom.pipeline.errors import InputError
from greenroom.pipeline.prompt.media.audio.source import Sound
from support.pipelines import PICTURES
from support.recordings import RATE, REFERENCES, clip, silence, write

CLIP = REFERENCES / "english.wav"


def heard(source):
    return Sound.of(source).samples(RATE, max_seconds=30)


def tone(rate):
    return np.sin(2 * np.pi * 440 * np.arange(rate) / rate).astype(np.float32) / 2


def test_every_lossless_form_gives_the_same_samples(tmp_path):
    samples = clip()
    pcm = (samples * 32768).astype(np.int16)
    forms = [
        CLIP,
        str(CLIP),
        CLIP.read_bytes(),
        write(tmp_path / "stereo.wav", samples, layout="stereo"),
        write(tmp_path / "surround.wav", samples, layout="5.1"),
        write(tmp_path / "a.flac", samples, "flac").rename(tmp_path / "a wrong: name.mp3"),
        samples.astype(np.float64),
        pcm,
        (np.stack([pcm, pcm]), RATE),
        (np.stack([2 * samples, 0 * samples], axis=1), RATE),
    ]
    for form in forms:
        np.testing.assert_array_equal(heard(form), samples, strict=True)


def test_a_title_in_a_windows_code_page_does_no_harm():
    wav, title = CLIP.read_bytes(), "Café!\0".encode("cp1252")
    chunks = b"LIST\x12\0\0\0INFOINAM\x06\0\0\0" + title + wav[12:]
    tagged = b"RIFF" + (4 + len(chunks)).to_bytes(4, "little") + b"WAVE" + chunks
    np.testing.assert_array_equal(heard(tagged), clip())


def test_a_pipe_is_read_once_and_kept(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[CLIP.read_bytes()], daemon=True).start()
    sound = Sound.of(pipe)
    assert sound.digest == Sound.of(CLIP).digest
    np.testing.assert_array_equal(heard(sound), clip())


@pytest.mark.parametrize("rate", [8000, 44100, 48000])
def test_resampling_keeps_pitch_length_and_level(rate):
    samples = heard((tone(rate), rate))
    assert len(samples) == RATE
    np.testing.assert_allclose(samples[100:-100], tone(RATE)[100:-100], atol=2e-3)


def test_joined_files_may_change_their_rate_midway(tmp_path):
    parts = [write(tmp_path / f"{r}.aac", tone(RATE), "aac", r) for r in (22050, 44100)]
    assert len(heard(b"".join(p.read_bytes() for p in parts))) / RATE == pytest.approx(2, abs=0.2)


def test_the_digest_follows_the_content_and_the_rate():
    sources = [clip(), -clip(), (clip(), 8000), CLIP, REFERENCES / "spanish.wav"]
    assert len({Sound.of(source).digest for source in [*sources, *sources]}) == len(sources)


def test_a_long_file_is_never_held_whole(tmp_path):
    sound = Sound.of(write(tmp_path / "long.wav", silence(300)))
    tracemalloc.start()
    count = sum(map(len, sound.blocks(RATE)))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == 300 * RATE
    assert peak < 2 << 20


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("list.ffconcat", "ffconcat version 1.0\nfile other.aac\n"),
        ("list.m3u8", "#EXTM3U\n#EXT-X-TARGETDURATION:5\n#EXTINF:5,\nother.aac\n#EXT-X-ENDLIST\n"),
    ],
)
def test_a_playlist_cannot_open_another_file(tmp_path, monkeypatch, name, text):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "other.aac", clip(), "aac")
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=f"{name} is not audio in a known format"):
        heard(name)


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ("missing.wav", "cannot read missing.wav: No such file"),
        (REFERENCES, "Is a directory"),
        (PICTURES / "cat.png", "cat.png is not audio in a known format"),
        (b"", "audio 1 is not audio in a known format"),
        (CLIP.read_bytes()[:44], "audio 1 has no samples"),
        (silence(0), "has no samples"),
        (silence(31), "longer than the limit of 30 seconds"),
        (np.full(100, np.nan), "not finite"),
        (np.zeros((100, 100)), r"is \[100, 100\], not \[samples\]"),
        (np.zeros(100, np.int64), "is int64, not floats"),
        ((silence(1), 16), "has the sample rate 16,"),
        ([0.0, 0.1], "is a list, not a path"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_a_recording_is_refused_by_name(source, problem):
    with pytest.raises(InputError, match=problem):
        heard(source)
