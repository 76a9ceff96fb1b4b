"""A file's sound is the track that a player plays, on the player's clock, and all of it."""

import io
import struct

import av
import numpy as np
import pytest
from av.stream import Disposition

from greenroom.pipeline.errors import InputError
from greenroom.pipeline.prompt.media.audio.source import Sound
from support.recordings import RATE, clip, noise, silence, write
from support.videos import film

BEEP = np.sin(2 * np.pi * 440 * np.arange(RATE) / RATE).astype(np.float32) / 2  # one second
VIDEOS = ["matroska", "webm", "mp4", "flv", "asf", "mpegts"]


def heard(content):
    return Sound.of(content).samples(RATE, max_seconds=100)


def onsets(content):
    samples = heard(content)
    is_loud = np.abs(samples[: len(samples) // 320 * 320]).reshape(-1, 320).max(axis=1) > 0.2
    return (np.flatnonzero(np.diff(is_loud, prepend=False))[::2] * 320 / RATE).tolist()


def about(seconds):
    return pytest.approx(seconds, abs=0.2)


@pytest.mark.parametrize("kind", VIDEOS)
@pytest.mark.parametrize("start", [0, 5000])
def test_late_sound_and_gaps_keep_the_videos_clock(tmp_path, kind, start):
    content = film(tmp_path, kind, {12: BEEP, 15: BEEP, 30: BEEP}, picture=35, start=start)
    assert onsets(content) == about([12, 15, 30])


def test_a_gap_needs_no_picture(tmp_path):
    assert onsets(film(tmp_path, "webm", {0: BEEP, 40: BEEP})) == about([0, 40])


@pytest.mark.parametrize("kind", ["matroska", "mp4", "mpegts"])
def test_a_wild_timestamp_makes_no_silence_and_loses_no_sound(tmp_path, kind):
    content = film(tmp_path, kind, {0: BEEP, 7200: BEEP}, picture=2)
    assert len(heard(content)) / RATE == about(2)


@pytest.mark.parametrize("kind", ["mp3", "ogg", "flac", "mpegts", "webm"])
def test_joined_files_follow_one_another(tmp_path, kind):
    content = film(tmp_path, kind, {0: np.hstack([BEEP, silence(11)])})
    assert onsets(content + content) == pytest.approx([0, 12], abs=0.3)


@pytest.mark.parametrize("kind", ["mp3", "ogg", "webm", "mp4"])
def test_an_encoders_delay_shifts_nothing(tmp_path, kind):
    speech = clip()[: 2 * RATE]
    samples = heard(film(tmp_path, kind, {0: speech}))
    assert np.corrcoef(samples[: len(speech)], speech)[0, 1] > 0.9


@pytest.mark.parametrize(
    ("marks", "played"),
    [
        ((0, Disposition.default, Disposition.default), 1),
        ((Disposition.comment, Disposition.visual_impaired, 0), 2),
        ((0, 0, 0), 0),
    ],
)
def test_the_track_is_the_one_that_a_player_plays(tmp_path, marks, played):
    tracks = [{0: np.hstack([silence(number), BEEP])} for number in range(3)]
    assert onsets(film(tmp_path, "matroska", *tracks, marks=marks)) == about([played])


def test_a_track_is_chosen_by_its_number(tmp_path):
    tracks = [{0: np.hstack([silence(number), BEEP])} for number in range(3)]
    sound = Sound.of(film(tmp_path, "matroska", *tracks, marks=(0, Disposition.default, 0)))
    assert [onsets(sound.on_track(number)) for number in (1, 3)] == [about([0]), about([2])]
    with pytest.raises(InputError, match="has no audio track 4; it has 1, 2, 3"):
        sound.on_track(4).check()
    with pytest.raises(InputError, match="is an array, and has no audio track 2"):
        Sound.of(BEEP).on_track(2)


def test_channels_are_read_apart_and_at_once(tmp_path):
    both = np.stack([clip()[: 2 * RATE], noise(2)])
    with write(tmp_path / "call.wav", both, "pcm_f32le", layout="stereo").open("rb") as file:
        for sound in (Sound("an upload", file), Sound.of(both), Sound.of(both.T)):
            blocks = zip(*(channel.blocks(RATE) for channel in sound.channels()), strict=True)
            np.testing.assert_array_equal(np.hstack(list(blocks)), both)


@pytest.mark.parametrize(
    "kind", ["wav", "w64", "caf", "aiff", "flac", "mp3", "matroska", "mp4", "avi", "flv", "asf"]
)
def test_a_file_that_was_cut_is_refused_with_both_lengths(tmp_path, kind):
    options = {"movflags": "faststart"} if kind == "mp4" else {}
    whole = film(tmp_path, kind, {0: noise(8)}, picture=8 * (kind in [*VIDEOS, "avi"]), **options)
    assert len(heard(whole)) / RATE == about(8)
    with pytest.raises(InputError, match=r"cut short: it holds [34]\.\d s of the 8\.\d s"):
        heard(whole[: len(whole) // 2])


def ruined(content, packets):
    damaged = bytearray(content)
    with av.open(io.BytesIO(content)) as container:
        for entry in container.streams.audio[0].index_entries[packets]:
            damaged[entry.pos : entry.pos + entry.size] = b"\x55" * entry.size
    return bytes(damaged)


def test_a_few_damaged_packets_are_skipped_in_time_and_many_are_refused(tmp_path, caplog):
    content = film(tmp_path, "mp4", {0: np.hstack([silence(4), BEEP])})
    assert onsets(ruined(content, slice(20, 27))) == about([4])
    assert "skipped 7 damaged packets" in caplog.text
    with pytest.raises(InputError, match=r"damaged: 40 of its \d+ packets cannot be decoded"):
        heard(ruined(content, slice(20, 60)))


def test_an_mp4_that_was_cut_before_its_index_says_so(tmp_path):
    whole = film(tmp_path, "mp4", {0: noise(2)})
    with pytest.raises(InputError, match="no index of its sound; it may be cut short"):
        heard(whole[: len(whole) // 2])


@pytest.mark.parametrize("kind", ["wav", "caf", "flac", "mp3", "ogg", "webm", "avi", "mpegts"])
def test_a_stream_that_declares_no_length_is_heard_as_far_as_it_goes(tmp_path, kind):
    stream = film(tmp_path, kind, {0: noise(8)}, piped=True)
    assert 2 < len(heard(stream[: len(stream) // 2])) / RATE < 5


@pytest.mark.parametrize("size", [0, 0x7FFF_F000, 0x7FFF_FFFF, 0x8000_0000, 0xFFFF_FFFF])
def test_a_piped_wavs_stand_in_for_a_size_promises_nothing(tmp_path, size):
    head, mark, rest = film(tmp_path, "wav", {0: BEEP}).partition(b"data")
    assert len(heard(head + mark + struct.pack("<I", size) + rest[4:])) == RATE


def test_an_mp3_whose_length_is_overestimated_is_whole():
    file = io.BytesIO()
    for bit_rate, seconds in {8_000: 4, 160_000: 4}.items():
        with av.open(file, "w", "mp3", container_options={"write_xing": "0"}) as container:
            stream = container.add_stream("mp3", rate=RATE, layout="mono", bit_rate=bit_rate)
            frame = av.AudioFrame.from_ndarray(noise(seconds)[None], "fltp", "mono")
            frame.sample_rate = RATE
            container.mux([*stream.encode(frame), *stream.encode(None)])
    assert Sound.of(file.getvalue()).seconds(RATE) > 16
    assert len(heard(file.getvalue())) / RATE == pytest.approx(8, abs=0.3)


@pytest.mark.parametrize("kind", [*VIDEOS, "avi"])
def test_the_sound_may_end_before_the_picture(tmp_path, kind):
    assert len(heard(film(tmp_path, kind, {0: BEEP}, picture=4))) / RATE == about(1)


def test_a_whole_video_may_outlast_its_last_packet(tmp_path):
    head, mark, rest = film(tmp_path, "matroska", {0: BEEP}, picture=1).partition(b"\x44\x89\x88")
    assert len(heard(head + mark + struct.pack(">d", 9000) + rest[8:])) / RATE == about(1)
