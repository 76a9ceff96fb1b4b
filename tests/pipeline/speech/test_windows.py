"""Where a recording is cut, with the real voice detector."""

import numpy as np
import pytest

from greenroom.pipeline.speech.voice import FRAME_SECONDS, Voice
from greenroom.pipeline.speech.windows import Window, Windows
from support.recordings import RATE, clip, music, noise, silence

CLIP = len(clip()) / RATE
SOUNDING = np.flatnonzero(np.abs(clip()) > 0.02)[[0, -1]] / RATE  # its first and last moment


def windows_of(*parts, **options):
    samples = np.concatenate(parts)
    blocks = (samples[start : start + 1000] for start in range(0, len(samples), 1000))
    return Windows(blocks, RATE, 30 * RATE, **options)


def spans(windows):
    return [(window.start, window.end) for window in windows if window.voice.stretches]


@pytest.mark.parametrize("background", [0, 0.01], ids=["silent", "noisy"])
def test_windows_hold_every_sample_once_and_meet_in_pauses(background):
    speech = np.tile(clip(), 14)
    samples = speech + noise(len(speech) / RATE, background)
    windows = list(windows_of(samples))
    np.testing.assert_array_equal(np.concatenate([each.samples for each in windows]), samples)
    assert [20 < each.seconds <= 30 for each in windows[:-1]] == [True, True]
    for cut in (round(each.start * RATE) for each in windows[1:]):
        assert np.abs(speech[cut - 800 : cut + 800]).max() < 0.02


def test_speech_without_a_pause_is_cut_where_it_is_quietest():
    samples = noise(30)
    samples[22 * RATE : round(22.2 * RATE)] /= 3
    window = Window(0, samples, RATE, Voice(np.ones(round(30 / FRAME_SECONDS))))
    assert 22 < window.best_cut(30) < 22.2


@pytest.mark.parametrize("filler", [silence, music, noise])
@pytest.mark.parametrize("level", [1, 0.003], ids=["ordinary", "faint"])
def test_long_stretches_without_speech_are_left_out_but_still_counted(filler, level):
    speech = clip() * np.float32(level)
    windows = windows_of(filler(41), speech, filler(6), speech, filler(9))
    spoken = [start + SOUNDING for start in (41, 47 + CLIP)]
    margins = (np.subtract(spans(windows), spoken)) * [-1, 1]
    assert ((margins > 0) & (margins < [0.5, 2.5])).all()  # music blurs an end
    assert windows.seconds_read == pytest.approx(56 + 2 * CLIP)


@pytest.mark.parametrize(
    "sound", [silence(0.01), silence(65), silence(5) + 0.2, noise(5, 1e-4), noise(9), music(20)]
)
def test_a_recording_without_speech_has_no_window(sound):
    windows = windows_of(sound, keep_whole=True)
    assert not spans(windows)
    assert windows.seconds_read == pytest.approx(len(sound) / RATE)


def test_speech_is_found_at_another_sample_rate():
    samples = np.concatenate([silence(5), clip(), silence(5)])[::2]
    [window] = Windows(iter([samples]), RATE // 2, 15 * RATE)
    np.testing.assert_allclose((window.start, window.end), 5 + SOUNDING, atol=1)


def test_an_ordinary_voice_and_its_echo_are_not_levelled():
    room = noise(1) * 1000 ** -np.linspace(0, 1, RATE)
    echoing = np.fft.irfft(np.fft.rfft(clip(), 9 * RATE) * np.fft.rfft(room, 9 * RATE))
    for samples in (clip(), echoing / 5 + noise(9, 1e-4)):
        [window] = windows_of(samples, keep_whole=True)
        np.testing.assert_array_equal(window.loudness.levelled(window.samples), samples)


def test_only_a_recording_that_fits_is_kept_whole():
    [window] = windows_of(silence(5), clip(), silence(25 - CLIP), keep_whole=True)
    assert (window.start, window.seconds, window.is_whole) == (0, 30, True)
    [window] = windows_of(silence(5), clip(), silence(25.01 - CLIP), keep_whole=True)
    assert not window.is_whole


def test_halving_ends_and_loses_no_speech():
    def parts(window):
        return [part for half in window.halves() for part in parts(half)] or [window]

    [window] = windows_of(np.tile(clip(), 5))
    assert all(part.seconds < 4 for part in parts(window))
    assert sum(part.voice.certain_seconds for part in parts(window)) == pytest.approx(
        window.voice.certain_seconds
    )


def test_it_reads_only_a_little_ahead():
    clips = iter([clip()] * 100)
    next(iter(Windows(clips, RATE, 30 * RATE)))
    assert (100 - len(list(clips))) * CLIP < 40
