"""Prompts with pictures and sounds. The expected ids and positions are transformers'."""

import json
import wave
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import greenroom
from greenroom import InputError, ModelError
from greenroom.pipeline.package.reader import read_package
from greenroom.pipeline.package.spec import PipelineSpec
from greenroom.pipeline.prompt.builder import PromptBuilder
from greenroom.pipeline.prompt.messages import normalize
from greenroom.pipeline.request import build_request
from support import media
from support.media import AUDIO, IMAGE, picture, sound
from support.media_packages import MOST_PATCHES_ACROSS, write_package
from support.pipelines import stats

REFERENCE = json.loads((Path(__file__).parents[2] / "reference" / "media.json").read_text())
PROMPTS = {case["family"]: case for case in REFERENCE["prompts"]}
GRIDS = "vision_encoder.image_grid_thw"


@pytest.fixture(scope="module")
def packages(tiny_vlm, tmp_path_factory):
    root = tmp_path_factory.mktemp("families")
    return {family: write_package(tiny_vlm, root / family, family) for family in PROMPTS}


def prompt_for(folder, conversation=None, preprocessor=None, **options):
    spec = read_package(folder)
    if spec.port(GRIDS):  # as if the decoder took three axes
        spec = replace(spec, io=replace(spec.io, grids=GRIDS))
    return build_request(spec, PromptBuilder(spec, preprocessor), conversation, options).prompt


@pytest.mark.parametrize("family", PROMPTS)
@pytest.mark.parametrize("kind", ["parts", "strings", "text parts only"])
def test_a_chat_has_transformers_ids_with_any_kind_of_template(tiny_vlm, tmp_path, family, kind):
    loop = "{% for part in turn.content %}{{ part.text }}{% endfor %}"
    template = {
        "parts": media.parts_template(family),
        "strings": media.STRING_TEMPLATE,
        "text parts only": media.STRING_TEMPLATE.replace("{{ turn.content }}", loop),
    }[kind]
    folder = write_package(tiny_vlm, tmp_path / "package", family, template)
    assert prompt_for(folder, media.chat(family)).input_ids == PROMPTS[family]["input_ids"]


def test_media_are_in_order_and_start_at_their_first_placeholders(packages):
    ids = PROMPTS["gemma4"]["input_ids"]
    names = {IMAGE: "vision_encoder", AUDIO: "audio_encoder"}
    runs = [(n, names[t]) for n, t in enumerate(ids) if t in names and ids[n - 1] != t]
    prompt = prompt_for(packages["gemma4"], media.chat("gemma4"))
    assert [(each.start, each.encoder.name) for each in prompt.media] == runs
    assert len({digest for _, digest in prompt.content_hashes()}) == 4


def test_loose_media_go_before_the_text(packages):
    image, audio = picture(9, 9), sound(900)
    parts = [{"type": "image"}, {"type": "audio", "audio": audio}, {"type": "text", "text": "Hm?"}]
    loose = prompt_for(packages["gemma4"], "Hm?", images=[image], audio=[audio])
    placed = prompt_for(packages["gemma4"], [{"role": "user", "content": parts}], images=[image])
    assert loose.input_ids == placed.input_ids
    assert loose.content_hashes() == placed.content_hashes()


@pytest.mark.parametrize("family", ["qwen", "gemma4"])
@pytest.mark.parametrize("template", [None, media.STRING_TEMPLATE], ids=["parts", "strings"])
def test_typed_markers_stay_text_beside_real_ones(tiny_vlm, tmp_path, family, template):
    folder = write_package(tiny_vlm, tmp_path / "package", family, template)
    typed = "".join(media.TOKENS[family].values())
    ids, bare = (prompt_for(folder, t, images=[picture(9, 9)]).input_ids for t in (typed, ""))
    assert [t for t in ids if t >= IMAGE] == [t for t in bare if t >= IMAGE]
    assert typed in PromptBuilder(read_package(folder)).tokenizer.compiled.decode(ids)


def test_a_model_without_a_template_takes_media_before_plain_text(tiny_vlm, tmp_path):
    folder = write_package(tiny_vlm, tmp_path / "package", "qwen")
    (folder / "tokenizer_config.json").unlink()
    ids = prompt_for(folder, "ok", images=[picture(16, 16)]).input_ids
    assert ids == [IMAGE + 1, *[IMAGE] * 4, IMAGE + 2, *b"ok"]


@pytest.mark.parametrize(("size", "last"), [((400, 100), [59, 14]), ((2, 4000), [2, 59])])
def test_a_picture_shrinks_to_its_encoders_table_of_positions(packages, size, last):
    [image] = prompt_for(packages["gemma4"], images=[picture(*size)]).media
    places = next(image.feeds())["pixel_position_ids"][0]
    assert places.max(axis=0).tolist() == last
    assert places.max() < MOST_PATCHES_ACROSS


def test_positions_are_transformers_for_files_and_for_tensors(packages):
    case, folder = PROMPTS["qwen"], packages["qwen"]
    prompt = prompt_for(folder, media.chat("qwen"))
    assert prompt.positions.dtype == np.int64
    assert prompt.positions.tolist() == case["positions"]
    grids = np.concatenate([next(each.feeds())["image_grid_thw"] for each in prompt.media])
    supplied = prompt_for(folder, input_ids=case["input_ids"], tensors={GRIDS: grids})
    assert supplied.positions.tolist() == case["positions"]
    assert prompt_for(folder, "text").positions is None


@pytest.mark.parametrize(
    ("ids", "tensors", "cause"),
    [
        ([IMAGE] * 3, {GRIDS: [[1, 4, 4]]}, "3 image placeholders do not fit"),
        ([1], {GRIDS: [[1, 4, 4]]}, "0 image placeholders do not fit"),
        ([IMAGE], {GRIDS: [[1, 1, 4]]}, "do not fit"),
        ([IMAGE, 1, IMAGE], {GRIDS: [[1, 2, 4]]}, "2 placeholders in a row"),
        ([IMAGE] * 2, {GRIDS: [[2, 2, 2]]}, r"\[1, height, width\]"),
        ([IMAGE], {GRIDS: [[1, 2, 2], [1]]}, "rows differ"),
        ([IMAGE], {"embedding.image_features": np.ones((1, 64))}, f"need {GRIDS}"),
    ],
)
def test_grids_that_do_not_fit_are_refused(packages, ids, tensors, cause):
    with pytest.raises(InputError, match=cause):
        prompt_for(packages["qwen"], input_ids=ids, tensors=tensors)


def test_pictures_are_refused_where_their_positions_cannot_be_known(packages, monkeypatch):
    monkeypatch.setattr(PipelineSpec, "position_axes", 3)
    folder = packages["gemma4"]  # whose encoder takes no grid
    assert prompt_for(folder, "text", audio=[sound(900)]).positions is None
    for pictures in ({"images": [picture(9, 9)]}, {"input_ids": [IMAGE], "tensors": PICTURED}):
        with pytest.raises(InputError, match=r"takes no images: .* 3 axes, .*vision_encoder"):
            prompt_for(folder, **pictures)


PICTURED = {"embedding.image_features": np.ones((1, 64))}


@pytest.mark.parametrize(
    ("family", "options", "cause"),
    [
        ("qwen", {"audio": [sound(900)]}, "takes no audio: it has no audio encoder"),
        ("gemma4", {"audio": "clip.wav"}, "audio must be a list"),
        ("gemma4", {"audio": (sound(900), 8000)}, "audio must be a list"),
        ("gemma4", {"audio": [sound(160)]}, "audio 1 is too short"),
        ("gemma4", {"audio": [sound(900), sound(480_001)]}, "audio 2 .* limit of 30 seconds"),
        ("gemma4", {"audio": [sound(900)] * 65}, "65 sounds, and the limit is 64"),
        ("gemma4", {"audio": [sound(900)], "input_ids": [1]}, "stand alone"),
        ("gemma4", {"images": ["~no such user/a.png"]}, "cannot read ~no such user"),
        ("gemma4", {"input_ids": [IMAGE, AUDIO], "tensors": PICTURED}, "but no audio"),
    ],
)
def test_bad_media_are_refused(packages, family, options, cause):
    with pytest.raises(InputError, match=cause):
        prompt_for(packages[family], **options)


def test_a_model_without_vision_says_so(tiny_llama):
    with pytest.raises(InputError, match="takes no images: it has no vision encoder"):
        prompt_for(tiny_llama, "What is this?", images=[picture(9, 9)])


@pytest.mark.parametrize("case", REFERENCE["histories"], ids=["tools", "strings"])
def test_a_history_with_tools_is_rendered_as_transformers_renders_it(tiny_vlm, tmp_path, case):
    folder = write_package(tiny_vlm, tmp_path / "package", "qwen", case["template"])
    builder = PromptBuilder(read_package(folder))
    template, (messages, _) = builder.templates.default, normalize(media.TOOL_HISTORY, {}, None)
    assert template.render(messages, tools=media.TOOLS) == case["text"]
    ids = prompt_for(folder, media.TOOL_HISTORY, tools=media.TOOLS).input_ids
    sent = builder.tokenizer.compiled.decode(ids, skip_special_tokens=False)
    assert (sent == case["text"]) == ("tools" in case["template"])  # or else they are explained


def test_a_template_outside_the_package_is_not_read(tiny_vlm, tmp_path):
    folder = write_package(tiny_vlm, tmp_path / "package", "qwen")
    (tmp_path / "notes").write_text("private")
    (folder / "chat_template.jinja").symlink_to(tmp_path / "notes")
    with pytest.raises(ModelError, match="outside itself"):
        prompt_for(folder, "x")


def two_cells(image):
    patches = np.full((8, 96), np.asarray(image).mean())
    return {"pixel_values": patches, "image_grid_thw": [[1, 4, 2]]}, 2


def test_a_preprocessor_replaces_the_processor_and_keeps_its_markup(packages):
    images = [Image.new("RGB", (5, 5), colour) for colour in ("white", "black")]
    prompt = prompt_for(packages["qwen"], preprocessor=two_cells, images=images)
    white, black = prompt.media
    around = slice(white.start - 1, white.start + 3)
    assert prompt.input_ids[around] == [IMAGE + 1, IMAGE, IMAGE, IMAGE + 2]
    assert (prompt.positions[:, white.start + 1] - white.start).tolist() == [0, 1, 0]
    [feed] = white.feeds()
    assert feed["pixel_values"].dtype == np.float32
    assert (feed["pixel_values"] == 255).all()
    assert white.digest != black.digest


def test_a_package_with_an_unknown_processor_needs_a_preprocessor(tiny_vlm, tmp_path):
    folder = write_package(tiny_vlm, tmp_path / "package", "qwen", media.STRING_TEMPLATE)
    config = {"image_processor": {"image_processor_type": "OwlProcessor"}}
    (folder / "processor_config.json").write_text(json.dumps(config))
    for unhelpful in (None, lambda _: None):
        with pytest.raises(InputError, match="`preprocessor`: OwlProcessor is not supported"):
            prompt_for(folder, preprocessor=unhelpful, images=[picture(9, 9)])
    ids = prompt_for(folder, preprocessor=two_cells, images=[picture(9, 9)]).input_ids
    assert [token for token in ids if token >= IMAGE] == [IMAGE, IMAGE]


@pytest.mark.parametrize(
    ("preprocessor", "cause"),
    [
        (lambda _: 1 / 0, "failed on image 1: ZeroDivisionError"),
        (lambda image: two_cells(image)[0], "must return"),
        (lambda image: (two_cells(image)[0], 10**9), "1000000000 tokens, not 1 to 512"),
        (lambda _: ({"pixels": [1]}, 1), "no input 'pixels'; there are: pixel_values"),
        (lambda _: ({"pixel_values": [1]}, 1), r"pixel_values must be float32\[\?, 96\]"),
        (lambda _: ({"pixel_values": np.ones((4, 96))}, 1), "image_grid_thw is missing"),
    ],
)
def test_a_preprocessors_mistakes_are_named(packages, preprocessor, cause):
    with pytest.raises(InputError, match=cause):
        prompt_for(packages["qwen"], preprocessor=preprocessor, images=[picture(9, 9)])


def load(folder, **options):
    return greenroom.load(folder, in_process=True, device="cpu", backend="ort", **options)


def first_logprobs(pipe, **options):
    return pipe.generate("Hm?", max_tokens=1, temperature=0, logprobs=1, **options).logprobs


def encoder_runs(pipe):
    return [stats(pipe, name)["runs"] for name in ("vision_encoder", "audio_encoder")]


def test_each_encoder_runs_only_for_its_own_modality(packages, tmp_path):
    with wave.open(str(clip := tmp_path / "clip.wav"), "wb") as file:
        file.setparams((2, 2, 48_000, 0, "NONE", ""))
        file.writeframes((sound(9600) * 30_000).astype("<i2").tobytes())
    with load(packages["gemma4"]) as pipe:
        answers = [first_logprobs(pipe)]
        assert encoder_runs(pipe) == [0, 0]
        answers += [first_logprobs(pipe, audio=[each]) for each in (clip, sound(1600))]
        assert encoder_runs(pipe) == [0, 2]
        answers += [first_logprobs(pipe, images=[picture(9, 9)], audio=[clip, sound(5000)])]
        assert encoder_runs(pipe) == [1, 3]
    assert len(set(map(repr, answers))) == 4


def test_a_preprocessor_may_take_sounds_and_leave_pictures(packages):
    def loudness(content):
        if isinstance(content, Image.Image):
            return None
        level = np.abs(content.samples(8000, 5)).mean()
        return {"input_features": np.full((1, 1, 128), level), "input_features_mask": [[True]]}, 1

    with load(packages["gemma4"], preprocessor=loudness) as pipe:
        result = pipe.generate(images=[picture(1, 1)], audio=[sound(9000)], max_tokens=1)
    assert (result.input_ids.count(IMAGE), result.input_ids.count(AUDIO)) == (11 * 11, 1)


@pytest.mark.parametrize("family", ["idefics3", "gemma3", "gemma4", "qwen"])
def test_tiny_and_thin_pictures_get_an_answer(packages, tiny_vlm, family):
    with load(packages.get(family, tiny_vlm)) as pipe:
        for size in [(1, 1), (3, 3), (4000, 2)]:
            result = pipe.generate(images=[picture(*size)], max_tokens=2, ignore_eos=True)
            assert len(result.tokens) == 2
