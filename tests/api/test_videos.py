"""Videos in prompts: among pictures, at the edge of the context, and in the cache."""

from dataclasses import replace

import numpy as np
import pytest

import greenroom
from greenroom import InputError
from greenroom.pipeline.package.reader import read_package
from greenroom.pipeline.prompt.builder import PromptBuilder
from greenroom.pipeline.request import build_request
from support import media
from support.media import IMAGE, picture
from support.media_packages import with_video, write_package
from support.pipelines import stats
from support.videos import lossless, numbered

ENGINE = {"in_process": True, "device": "cpu", "threads": 1, "precision": "f32"}
VIDEO = media.AUDIO  # Qwen's tokenizer has <|video_pad|> in that place


@pytest.fixture(scope="module")
def qwen(tiny_vlm, tmp_path_factory):
    """A token is 8 by 8 pixels."""
    folder = write_package(tiny_vlm, tmp_path_factory.mktemp("qwen") / "package", "qwen")
    return with_video(folder, "Qwen2VLProcessor", max_pixels=10**6)


def prompt_in(context, folder, conversation="?", **options):
    spec = replace(read_package(folder), context=context)
    return build_request(spec, PromptBuilder(spec), conversation, options).prompt


def still(seed, count, side):
    return [picture(side, side + seed)[:side]] * count, 1


def test_a_file_its_bytes_and_its_frames_get_one_answer(tiny_watcher, tmp_path):
    path, frames = lossless(tmp_path / "v.mov", 15), np.stack([*map(numbered, range(15))])
    with greenroom.load(tiny_watcher, **ENGINE) as pipe:

        def answer(video, **options):
            return pipe.generate("?", videos=[video], max_tokens=8, **options).tokens

        assert answer(path) == answer(path.read_bytes())
        assert stats(pipe, "vision_encoder")["runs"] == 3
        assert answer(path, fps=1.01) == answer((frames, 5)) != answer((frames[::-1], 5))
        assert stats(pipe, "vision_encoder")["runs"] == 9
        pieces = pipe.stream("?", videos=[path], fps=2, max_tokens=1)
        assert [piece.progress for piece in pieces if piece.progress] == [(n, 6) for n in range(7)]


def test_features_fill_the_placeholders_in_the_prompts_order(qwen):
    """Two equal frames make the patches that a picture makes, and these positions are plain."""
    first, second, third = (still(seed, 2, 24) for seed in range(3))

    def chat(*kinds):
        given = zip(kinds, (first, second, third), strict=True)
        parts = [{"type": k, k: video if k == "video" else video[0][0]} for k, video in given]
        return [{"role": "user", "content": parts}]

    with greenroom.load(qwen, **ENGINE) as pipe:
        pictures = pipe.generate(chat("image", "image", "image"), max_tokens=6, logprobs=0)
        mixed = pipe.generate(chat("video", "image", "video"), max_tokens=6, logprobs=0)
    assert (mixed.input_ids.count(VIDEO), mixed.input_ids.count(IMAGE)) == (18, 9)
    assert mixed.logprobs == pictures.logprobs


def test_a_marker_that_a_user_types_stays_text(tiny_watcher, qwen):
    for package, typed in [(tiny_watcher, "<video><image>"), (qwen, "<|video_pad|>")]:
        prompt = prompt_in(999, package, typed, videos=[still(0, 2, 24)])
        assert typed.encode() in bytes(token for token in prompt.input_ids if token < 256)


@pytest.mark.parametrize(
    ("tokens", "slices", "side"),
    [(4000, 10, 20), (3999, 10, 19), (640, 10, 8), (200, 3, 8), (30, 1, 5)],
)
def test_frames_shrink_to_fit_and_then_grow_fewer(qwen, tokens, slices, side):
    options = {"videos": [still(0, 20, 160)], "max_tokens": 5}
    text = len(prompt_in(9999, qwen, **options).input_ids) - 4000
    prompt = prompt_in(text + tokens + 5, qwen, **options)
    assert prompt.media[0].grid == (slices, 2 * side, 2 * side)
    assert (
        sum(len(feed["pixel_values"]) for feed in prompt.media[0].feeds()) == slices * 4 * side**2
    )
    assert bool(prompt.warnings) == (tokens < 4000)


def test_a_long_video_gives_way_to_a_small_picture_and_to_the_answer(tiny_watcher):
    options = {"videos": [still(0, 60, 8)], "images": [picture(9, 9)], "max_tokens": 50}
    whole, fitted = (prompt_in(context, tiny_watcher, **options) for context in (9999, 700))
    assert [each.parts for each in whole.media] == [5, 60]
    assert fitted.media[0].digest == whole.media[0].digest
    assert 600 < len(fitted.input_ids) <= 650
    assert fitted.warnings[0].startswith("pictures and videos were shrunk")


@pytest.mark.parametrize(("option", "side"), [({"detail": "low"}, 16), ({"max_pixels": 6400}, 10)])
def test_the_bounds_on_a_picture_hold_for_each_frame(qwen, option, side):
    prompt = prompt_in(9999, qwen, videos=[still(0, 6, 160)], **option)
    assert prompt.media[0].grid == (3, 2 * side, 2 * side)


def test_mistakes_name_their_cause(tiny_llama, tiny_vlm, tiny_watcher):
    video = still(0, 2, 8)
    for package, options, cause in [
        (tiny_llama, {"videos": ["absent.mp4"]}, "takes no videos: it has no vision encoder"),
        (tiny_vlm, {"videos": [video]}, "takes no videos: its configs name no video processor"),
        (tiny_watcher, {"videos": "v.mp4"}, "videos must be a list"),
        (tiny_watcher, {"videos": (video[0], 2.5)}, "videos must be a list"),
        (tiny_watcher, {"videos": [video] * 65}, "65 videos, and the limit is 64"),
        *((tiny_watcher, {"fps": fps}, "fps") for fps in (0, -1, float("nan"), 1e9, "fast")),
    ]:
        with pytest.raises(InputError, match=cause):
            prompt_in(999, package, **options)
