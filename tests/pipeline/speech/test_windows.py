"""Where a recording is cut. Bursts of noise stand for words."""

import numpy as np
import pytest

from greenroom.pipeline.speech.windows import Windows
from support.recordings import RATE, clip, noise, silence


def windows_of(*parts, **options):
    samples = np.concatenate(parts)
    blocks = (samples[start : start + 1000] for start in range(0, len(samples), 1000))
    return Windows(blocks, RATE, 30 * RATE, **options)


def spans(windows):
    found = []
    while window := windows.peek():
        found.append((window.start, window.start + window.seconds))
        windows.advance(window.seconds)
    return np.round(found, 2).tolist()


@pytest.mark.parametrize("pause", [silence(0.6), noise(0.6, level=0.01)], ids=["silent", "noisy"])
def test_windows_cover_everything_and_meet_in_pauses(pause):
    starts, ends = zip(*spans(windows_of(*[noise(6.4), pause] * 15)), strict=True)
    assert (*starts, 105) == (0, *ends)
    assert all(6.4 < cut % 7 < 7 for cut in starts[1:])
    assert max(np.subtract(ends, starts)) <= 30


def test_long_silences_are_left_out_but_still_counted():
    windows = windows_of(silence(70), noise(3), silence(1.5), noise(1), silence(5), noise(2))
    assert spans(windows) == [[69.8, 75.7], [80.3, 82.5]]
    assert windows.position == 82.5


@pytest.mark.parametrize("quiet", [silence(0.01), silence(95), silence(5) + 0.2, noise(5, 1e-4)])
def test_silence_has_no_window(quiet):
    windows = windows_of(quiet, keep_whole=True)
    assert windows.peek() is None
    assert windows.position == len(quiet) / RATE


def test_speech_is_cut_alike_at_any_level(generators):
    for random in generators(5):
        pause = silence(random.uniform(3, 40))
        recording = np.concatenate([pause, clip(), pause, clip()])
        faint = recording * np.float32(10 ** -random.uniform(0, 3))
        np.testing.assert_allclose(spans(windows_of(faint)), spans(windows_of(recording)), atol=0.2)


def test_an_ordinary_voice_and_its_echo_are_not_levelled():
    room = noise(1) * 1000 ** -np.linspace(0, 1, RATE)
    echoing = np.fft.irfft(np.fft.rfft(clip(), 9 * RATE) * np.fft.rfft(room, 9 * RATE))
    for samples in (clip(), echoing / 5 + noise(9, 1e-4)):
        window = windows_of(samples, keep_whole=True).peek()
        np.testing.assert_array_equal(window.loudness.levelled(window.samples), samples)


def test_only_a_recording_that_fits_is_kept_whole():
    window = windows_of(silence(5), noise(5), silence(20), keep_whole=True).peek()
    assert (window.start, window.seconds, window.is_whole) == (0, 30, True)
    assert not windows_of(silence(5), noise(5), silence(20.01), keep_whole=True).peek().is_whole


def test_what_was_not_accounted_for_comes_again():
    samples = noise(20)
    windows = windows_of(samples)
    windows.peek()
    windows.advance(12)
    np.testing.assert_array_equal(windows.peek().samples, samples[12 * RATE :])


def test_halving_ends_and_later_windows_grow_back():
    windows = windows_of(noise(200), keep_whole=True)
    while windows.halve(window := windows.peek()):
        assert windows.peek().seconds <= window.seconds / 2
    assert 1 <= window.seconds < 4
    assert max(end - start for start, end in spans(windows)) > 15


def test_it_reads_only_a_window_ahead():
    seconds = iter([noise(1)] * 600)
    Windows(seconds, RATE, 30 * RATE).peek()
    assert len(list(seconds)) == 600 - 31


def test_noise_is_steady_even_between_silences_but_not_with_a_word_in_it():
    assert windows_of(silence(0.51), noise(9), silence(1)).peek().loudness.is_steady
    assert not windows_of(noise(20, 0.01), noise(0.3), noise(9, 0.01)).peek().loudness.is_steady
