"""Frames of video files, against what was written and against decoding the whole file."""

import io
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from greenroom import InputError
from greenroom.pipeline.prompt.media.video import frames as reader
from greenroom.pipeline.prompt.media.video import source
from greenroom.pipeline.prompt.media.video.source import open_video
from support.videos import film, number_of, numbered, write_video

OPEN_GOP = {"options": {"g": "12", "bf": "3", "x264-params": "open-gop=1:b-adapt=0:scenecut=0"}}
FILES = {
    "a.mp4": {},
    "open.mp4": OPEN_GOP,
    "open.mkv": OPEN_GOP,
    "fragments.mp4": {"container": {"movflags": "frag_keyframe+empty_moov"}},
    "hevc.mov": {"codec": "libx265", "options": {"x265-params": "keyint=12:log-level=0"}},
    "a.webm": {"codec": "libvpx-vp9", "options": {"g": "12", "deadline": "realtime"}},
    "a.ts": OPEN_GOP,
    "a.mpg": {"codec": "mpeg2video", "container": {"packetsize": "100"}},
    "a.avi": {},
    "xvid.avi": {"codec": "mpeg4"},
    "a.flv": {},
    "a.wmv": {"codec": "wmv2", "options": {"g": "12", "b": "2M"}},
}


def seen(source, numbers=None):
    video = open_video(source, 1)
    return [number_of(frame) for frame in video.frames(numbers or range(video.reel.count))]


def first_frame(path):
    video = open_video(path, 1)
    [frame] = video.frames([0])
    assert frame.size == video.reel.size
    return np.asarray(frame, int)


@pytest.mark.parametrize("name", FILES)
def test_chosen_frames_are_those_of_decoding_everything(tmp_path, name):
    rate = Fraction(30_000, 1001) if name != "a.wmv" else 25
    path = write_video(tmp_path / name, 90, rate, **FILES[name])
    with av.open(str(path)) as container:
        whole = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    video, numbers = open_video(path, 1), [0, 1, 1, 11, 12, 35, 46, 47, 48, 74, 89]
    assert (video.reel.count, video.reel.size) == (90, (64, 48))
    assert video.reel.rate == pytest.approx(rate, rel=1e-3)
    frames = list(video.frames(numbers))
    assert list(map(number_of, frames)) == numbers
    np.testing.assert_array_equal(frames, [whole[number] for number in numbers])


@pytest.mark.parametrize("name", ["long.mp4", "long.mkv", "long.ts"])
def test_only_what_is_needed_is_decoded_and_an_index_spares_the_reading(
    tmp_path, name, monkeypatch
):
    noise = np.random.default_rng(0).integers(0, 256, (7, 48, 64, 3), np.uint8)
    options = {"g": "10", "sc_threshold": "0", "qp": "1", "preset": "ultrafast"}
    path = write_video(tmp_path / name, (noise[n % 7] for n in range(600)), options=options)
    fed, read, feed = [], [], reader._Player._feed

    class Watched(io.BytesIO):
        def read(self, size):
            read.append(len(data := super().read(size)))
            return data

    *_, (timeline, _) = reader.surveyed(io.BytesIO(path.read_bytes()), name)
    monkeypatch.setattr(reader._Player, "_feed", lambda self: fed.append(1) or feed(self))
    assert len(list(reader.decoded(Watched(path.read_bytes()), name, timeline, [2, 302, 592]))) == 3
    assert len(fed) <= 3 * 10
    assert name == "long.ts" or sum(read) < path.stat().st_size / 2


@pytest.mark.parametrize("name", ["v.mp4", "v.mkv"])
def test_a_varying_rate_gives_what_is_on_the_screen_at_each_time(tmp_path, name):
    times = [*range(0, 1000, 50), 4000, *range(9000, 10_000, 50)]
    video = open_video(write_video(tmp_path / name, len(times), 20, times=times), 1)
    assert video.reel.seconds == pytest.approx(10, abs=0.06)
    numbers = [round(second * video.reel.rate) for second in (0, 0.5, 2, 3.9, 4, 8, 9.5)]
    assert list(map(number_of, video.frames(numbers))) == [0, 10, 19, 19, 20, 20, 31]


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("quarters", range(4))
def test_a_phones_video_is_turned_upright(tmp_path, quarters, mirrored):
    path = write_video(tmp_path / "v.mp4", 2, turn=(90 * quarters, mirrored))
    expected = np.rot90(numbered(0), quarters)[:, :: -1 if mirrored else 1]
    assert np.abs(first_frame(path) - expected).mean() < 4


@pytest.mark.parametrize(("wideness", "size"), [("3/2", (96, 48)), ("3/4", (64, 64))])
def test_pixels_become_square(tmp_path, wideness, size):
    path = write_video(tmp_path / "v.mp4", 2, sample_aspect_ratio=Fraction(wideness), turn=(90,))
    expected = np.rot90(Image.fromarray(numbered(0)).resize(size))
    assert np.abs(first_frame(path) - expected).mean() < 4


@pytest.mark.parametrize(
    "settings",
    [
        {"color_range": 1},
        {"color_range": 2},
        {"color_range": 1, "colorspace": 1},
        {"color_range": 2, "colorspace": 1, "pix_fmt": "yuv420p10le"},
        {"color_range": 2, "codec": "libvpx-vp9"},
    ],
    ids=str,
)
def test_colours_follow_the_range_and_the_matrix(tmp_path, settings):
    for colour in [(200, 40, 30), (20, 20, 20)]:
        frame = np.full((32, 32, 3), colour, np.uint8)
        path = write_video(tmp_path / "v.mkv", [frame], **settings)
        assert np.abs(first_frame(path) - colour).max() <= 3


def test_high_dynamic_range_is_brought_down_to_a_screens(tmp_path):
    """HLG has white paper at three quarters of its signal, and a wider green than sRGB's."""
    frame = np.full((32, 32, 3), (90, 150, 90), np.uint8)
    settings = {"pix_fmt": "yuv420p10le", "color_trc": 18, "color_primaries": 9}
    red, green, _ = first_frame(write_video(tmp_path / "v.mkv", [frame], **settings))[0, 0]
    assert green - red > 70


def test_odd_sizes_transparency_and_gifs(tmp_path):
    odd = write_video(tmp_path / "v.webm", [numbered(5, (77, 45))], codec="libvpx-vp9")
    assert np.abs(first_frame(odd) - numbered(5, (77, 45))).mean() < 4
    clear = [np.zeros((9, 9, 4), np.uint8)]
    path = write_video(tmp_path / "v.mov", clear, codec="png", pix_fmt="rgba", options={})
    assert (first_frame(path) == 255).all()
    first, *rest = (Image.fromarray(numbered(number)) for number in range(4))
    first.save(gif := tmp_path / "v.gif", append_images=rest, duration=[100, 100, 300, 100])
    assert seen(gif) == [0, 1, 2, 2, 2, 3]


def test_a_cut_without_encoding_starts_at_its_first_shown_frame(tmp_path):
    """As `ffmpeg -ss -c copy` makes it: the frames since the key frame are kept, and hidden."""
    whole = write_video(tmp_path / "whole.mp4", 40)
    with av.open(str(whole)) as source, av.open(str(tmp_path / "cut.mp4"), "w") as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        for packet in [packet for packet in source.demux() if packet.size][12:]:
            shift = round(Fraction(17, 25) / packet.time_base)
            packet.pts, packet.dts, packet.stream = packet.pts - shift, packet.dts - shift, stream
            target.mux(packet)
    assert seen(tmp_path / "cut.mp4") == list(range(17, 40))


def test_broadcasts_may_start_anywhere_and_be_joined(tmp_path):
    content = write_video(tmp_path / "v.ts", 36).read_bytes()
    assert seen(content * 2) == list(range(36)) * 2
    assert seen(content[188 * (len(content) // 188 // 6) :]) == list(range(12, 36))


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("v.mp4", {}, "no index of its frames; it may be cut short"),
        ("v.mp4", {"container": {"movflags": "faststart"}}, r"holds \d.\d s of the 8.0 s"),
        ("v.mkv", {}, r"holds \d.\d s of the 8.0 s"),
        ("v.avi", {}, r"holds \d.\d s of the 8.\d s"),
    ],
)
def test_half_a_file_is_not_taken_for_the_whole(tmp_path, name, settings, cause):
    content = write_video(tmp_path / name, 200, **settings).read_bytes()
    with pytest.raises(InputError, match=cause):
        seen(content[: len(content) // 2])


@pytest.mark.parametrize(("spoilt", "outcome"), [([3], [0, 1, 2, 4, 4]), (range(2, 30), None)])
def test_damaged_frames_are_passed_over_unless_they_are_many(tmp_path, caplog, spoilt, outcome):
    path = write_video(tmp_path / "v.mov", 40, codec="png", pix_fmt="rgb24", options={})
    content = bytearray(path.read_bytes())
    with av.open(str(path)) as container:
        places = [packet.pos for packet in container.demux()]
    for number in spoilt:
        content[places[number] : places[number] + 20] = bytes(20)
    if outcome:
        assert seen(content)[:5] == outcome
        assert "video 1: passed over 1 damaged packets" in caplog.text
    else:
        with pytest.raises(InputError, match="packets cannot be decoded"):
            seen(content)


def test_frames_may_be_given_with_their_rate():
    frames = np.stack([numbered(number) for number in range(6)])
    as_array, as_list = (
        open_video((each, 3), 1) for each in (frames, [*map(Image.fromarray, frames)])
    )
    assert (as_array.reel.seconds, as_array.digest) == (2, as_list.digest)
    assert as_array.digest != open_video((frames, 4), 1).digest
    assert seen((frames, 3), [1, 4]) == [1, 4]


def test_what_is_no_video_is_refused_by_its_cause(tmp_path, monkeypatch):
    frames, playlist = [numbered(0)], b"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nv.ts\n"
    write_video(tmp_path / "days.mkv", 2, times=[0, 25 * 3_600_000])
    monkeypatch.setattr(source, "MAX_FRAME_PIXELS", 64 * 48)
    wide = write_video(tmp_path / "wide.mp4", [numbered(0, (66, 48))])
    for given, cause in [
        (b"", "video 1 is not video in a known format"),
        (playlist, "not video in a known format"),
        (film(tmp_path, "wav", {0: np.zeros(800, "f4")}), "has no video track"),
        (tmp_path / "absent.mp4", "cannot read"),
        (tmp_path / "days.mkv", "longer than the limit of 24 hours"),
        (wide, "frames of 66 by 48, more than the limit"),
        (frames, r"is a list, not a path, bytes or \(frames, frames a second\)"),
        ((frames, 0), "has the rate 0"),
        (([], 1), "has no frames"),
        ((frames[0], 1), r"is \[48, 64, 3\], not \[frames"),
        (([7], 1), "video 1: image 1 is a int"),
    ]:
        with pytest.raises(InputError, match=cause):
            seen(given)
