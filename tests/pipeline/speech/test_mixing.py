"""Mixing down loses nothing that a channel holds."""

import io
import wave

import numpy as np
import pytest

from greenroom.pipeline.prompt.media.audio.source import Sound
from support.recordings import RATE, clip

SPEECH, OTHER = clip()[: 3 * RATE], np.resize(clip("spanish.wav"), 3 * RATE)
NOTHING = 0 * SPEECH


def as_wav(channels):
    with wave.open(file := io.BytesIO(), "wb") as wav:
        wav.setparams((len(channels), 2, RATE, 0, "NONE", ""))
        wav.writeframes(np.rint(np.stack(channels, axis=1) * 32768).astype("<i2").tobytes())
    return file.getvalue()


@pytest.fixture(params=[as_wav, np.stack], ids=["file", "array"])
def mixed(request):
    return lambda *channels: Sound.of(request.param(channels)).samples(RATE, 30)


def least_gain(voice, mix):
    """How loud the voice is in the mix, in the quarter of a second where it comes off worst."""
    pairs = zip(voice.reshape(12, -1), mix.reshape(12, -1), strict=True)
    return min(abs(v @ m) / (v @ v) for v, m in pairs if v @ v > voice @ voice / 50)


def test_opposite_channels_give_the_clean_sound(mixed):
    np.testing.assert_allclose(mixed(SPEECH, -SPEECH), SPEECH, atol=1e-6)


INVERTED = {
    "more quietly": (SPEECH, -0.8 * SPEECH),
    "midway": (SPEECH, SPEECH * np.where(np.arange(len(SPEECH)) < 1.2 * RATE, 1, -1)),
    "over an offset": (0.2 + SPEECH / 2, 0.2 - SPEECH / 2),
    "in the front of 5.1": (SPEECH, -SPEECH, NOTHING, NOTHING, NOTHING, NOTHING),
    "in the back of 5.1": (NOTHING, NOTHING, OTHER / 4, NOTHING, SPEECH, -SPEECH),
}


@pytest.mark.parametrize("kind", INVERTED)
def test_an_inverted_voice_is_as_loud_as_one_channel_of_it(mixed, kind):
    channels = INVERTED[kind]
    assert least_gain(SPEECH, mixed(*channels)) > 0.8 / len(channels)


def test_what_is_in_phase_survives_beside_what_is_not(mixed):
    hum = np.sin(np.arange(len(SPEECH)) / 3).astype(np.float32) / 2
    mix = mixed(SPEECH / 4 + hum, SPEECH / 4 - hum)
    assert least_gain(hum, mix) > 0.9
    assert least_gain(SPEECH / 4, mix - hum) > 0.4


ORDINARY = {
    "two speakers": (SPEECH, OTHER),
    "one side": (NOTHING, SPEECH),
    "panned": (0.7 * SPEECH + 0.2 * OTHER, 0.2 * SPEECH + 0.7 * OTHER),
    "two microphones": (SPEECH, np.roll(SPEECH, 3)),
    "5.1": (OTHER / 2, OTHER / 2, SPEECH, NOTHING, OTHER / 4, OTHER / 4),
}


@pytest.mark.parametrize("kind", ORDINARY)
def test_ordinary_channels_are_averaged(mixed, kind):
    np.testing.assert_allclose(mixed(*ORDINARY[kind]), np.mean(ORDINARY[kind], axis=0), atol=2e-5)


def test_any_length_is_kept(generators):
    for random in generators(20):
        voice = random.normal(0, 0.1, int(2 ** random.uniform(7, 16))).astype(np.float32)
        mix = Sound.of(np.stack([voice, -voice], axis=random.integers(2))).samples(RATE, 30)
        np.testing.assert_allclose(mix, voice, atol=1e-6)
