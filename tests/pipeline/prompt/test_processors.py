"""Each family's tensors against those of transformers, kept by tests/reference/media.py."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from greenroom import ModelError
from greenroom.pipeline.package.graph import Port
from greenroom.pipeline.prompt.processors import choice
from greenroom.pipeline.prompt.processors.base import Resolution
from greenroom.pipeline.prompt.tensors import bound
from support import media

REFERENCE = json.loads((Path(__file__).parents[2] / "reference" / "media.json").read_text())


def write(folder, **files):
    for stem, content in files.items():
        (folder / f"{stem}.json").write_text(json.dumps(content))
    return folder


def assert_matches(feeds, expected, tolerance):
    feeds = list(feeds)
    assert feeds[0].keys() == expected.keys()
    for name, theirs in expected.items():
        ours = media.sketch(np.concatenate([feed[name] for feed in feeds]))
        assert ours["shape"] == theirs["shape"]
        assert ours["sums"] == pytest.approx(theirs["sums"], abs=tolerance)


def assert_picture_matches(folder, case):
    image = Image.fromarray(media.picture(*case["size"]))
    feeds = choice.image_processor(folder).feeds(image, Resolution(**case["options"]))
    assert_matches(feeds, case["tensors"], 1e-6)


def assert_sound_matches(folder, case):
    feeds = choice.audio_processor(folder).feeds(media.sound(case["samples"]))
    assert_matches(feeds, case["tensors"], 1e-5)


def first_case(section, family):
    part = "image_processor" if section == "pictures" else "feature_extractor"
    return next(c for c in REFERENCE[section] if c["config"] == media.PROCESSORS[family][part])


@pytest.mark.parametrize("case", REFERENCE["pictures"])
def test_a_picture_becomes_transformers_tensors(tmp_path, case):
    assert_picture_matches(write(tmp_path, preprocessor_config=case["config"]), case)


@pytest.mark.parametrize("case", REFERENCE["sounds"])
def test_a_sound_becomes_transformers_tensors(tmp_path, case):
    config = {"feature_extractor": case["config"]}
    assert_sound_matches(write(tmp_path, processor_config=config), case)


def test_gemma4_hears_without_an_audio_config(tmp_path):
    write(tmp_path, preprocessor_config=media.PROCESSORS["gemma4"]["image_processor"])
    assert_sound_matches(tmp_path, first_case("sounds", "gemma4"))


def operations(**steps):
    return [{"operation": {"type": kind, "attrs": attrs}} for kind, attrs in steps.items()]


def write_genai(folder, family, **steps):
    model = {"type": family, "vision": {"config_filename": "eyes.json"}}
    eyes = {"processor": {"transforms": operations(DecodeImage={}, **steps)}}
    return write(folder, genai_config={"model": model}, eyes=eyes)


SQUARE_STEPS = {"Rescale": {}, "Normalize": {"mean": [0.5] * 3, "std": [0.25] * 3}, "Permute3D": {}}
GENAI_STEPS = {
    "gemma3": {"Resize": {"height": 16, "width": 24, "interpolation": "LINEAR"}, **SQUARE_STEPS},
    "gemma3n": {"Resize": {"height": 16, "width": 24, "smart_resize": 0}, **SQUARE_STEPS},
    "gemma4": {"Gemma4ImageTransform": {"patch_size": 4, "max_soft_tokens": 140}},
    "qwen": {
        "ConvertRGB": {},
        "Resize": {"width": 448, "smart_resize": 1, "min_pixels": 256, "max_pixels": 20_000},
        "Rescale": {"rescale_factor": 1 / 255},
        "Normalize": {
            "mean": [0.48145466, 0.4578275, 0.40821073],
            "std": [0.26862954, 0.26130258, 0.27577711],
        },
        "PatchImage": {"patch_size": 4},
    },
}


@pytest.mark.parametrize("family", GENAI_STEPS)
def test_genais_form_gives_the_same_pictures(tmp_path, family):
    write_genai(tmp_path, family, **GENAI_STEPS[family])
    assert_picture_matches(tmp_path, first_case("pictures", family))


def test_genais_form_gives_the_same_sounds(tmp_path):
    attributes = {"preemphasis": 0.9, "preemphasis_htk_flavor": 0, "frame_length_ms": 25.0}
    steps = operations(AudioDecoder={}, Gemma4LogMel=attributes)
    model = {"speech": {"config_filename": "ears.json"}}
    write(tmp_path, genai_config={"model": model}, ears={"feature_extraction": {"sequence": steps}})
    case = next(c for c in REFERENCE["sounds"] if c["config"].get("frame_length_ms") == 25)
    assert_sound_matches(tmp_path, case)


def test_an_unknown_operation_is_named(tmp_path):
    write_genai(tmp_path, "qwen", CenterCrop={}, **GENAI_STEPS["qwen"])
    with pytest.raises(choice.NoProcessorError, match="CenterCrop"):
        choice.image_processor(tmp_path)


def test_a_processor_config_outside_the_package_is_not_read(tmp_path):
    (folder := tmp_path / "package").mkdir()
    write_genai(tmp_path, "qwen", **GENAI_STEPS["qwen"])
    write(folder, genai_config={"model": {"vision": {"config_filename": "../eyes.json"}}})
    with pytest.raises(ModelError, match="outside itself"):
        choice.image_processor(folder)


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("qwen", "patch_size", 0),
        ("qwen", "max_pixels", 10**12),
        ("qwen", "image_std", [1, 0, 1]),
        ("gemma4", "do_resize", False),
        ("gemma3", "do_pan_and_scan", True),
    ],
)
def test_an_unsupported_setting_is_named(tmp_path, family, key, value):
    write(tmp_path, preprocessor_config=media.PROCESSORS[family]["image_processor"] | {key: value})
    with pytest.raises(ModelError, match=key):
        choice.image_processor(tmp_path)


@pytest.mark.parametrize("size", [(1, 1), (3, 3), (4000, 2), (2, 40_000), (150, 2), (451, 300)])
@pytest.mark.parametrize("max_pixels", [None, 1, 700, 5000])
@pytest.mark.parametrize(("family", "cell", "most"), [("qwen", 8, 312), ("gemma4", 12, 140)])
def test_any_shape_stays_within_its_budget(tmp_path, family, cell, most, size, max_pixels):
    processor = choice.image_processor(write(tmp_path, processor_config=media.PROCESSORS[family]))
    resolution = Resolution(max_pixels=max_pixels)
    tokens = processor.layout(size, resolution).text.count(processor.markup.placeholder)
    assert 1 <= tokens <= (max(1, max_pixels // cell**2) if max_pixels else most)
    [feed] = processor.feeds(Image.new("RGB", size, "white"), resolution)
    assert feed["pixel_values"].any(axis=-1).sum() == tokens * (cell // 4) ** 2


@pytest.mark.parametrize(
    ("size", "options", "tokens"),
    [
        ((451, 300), {}, (17, 11)),  # these three are transformers'
        ((3000, 2000), {}, (55, 37)),
        ((3, 3), {}, (1, 1)),
        ((2, 40_000), {}, (1, 55)),  # it would round this one's width to nothing
        ((3000, 2000), {"detail": "low"}, (19, 13)),
        ((2000, 3000), {"max_pixels": 6 * 28 * 28}, (2, 3)),
        ((3000, 2000), {"max_pixels": 1}, (1, 1)),
    ],
)
def test_pixtral_writes_a_picture_line_by_line(tmp_path, size, options, tokens):
    pixels = {"image_processor_type": "PixtralImageProcessorFast", "size": {"longest_edge": 1540}}
    config = {"image_processor": pixels, "patch_size": 14, "spatial_merge_size": 2}
    processor = choice.image_processor(write(tmp_path, processor_config=config))
    (columns, rows), resolution = tokens, Resolution(**options)
    text = "[IMG_BREAK]".join(["[IMG]" * columns] * rows) + "[IMG_END]"
    assert processor.layout(size, resolution).text == text
    [feed] = processor.feeds(Image.new("RGB", size), resolution)
    assert feed["pixel_values"].shape == (1, 3, 28 * rows, 28 * columns)


def test_tensors_take_the_names_types_and_ranks_of_the_ports():
    made = {"pixel_values": np.ones((1, 3, 4, 4), "f4"), "mask": np.ones((1, 4, 4), bool)}
    ports = {
        "seen": Port(np.dtype("i8"), (None, None, 4, 4)),
        "pixels": Port(np.dtype("f2"), (None, None, 3, 4, 4)),
    }
    found = {name: (array.dtype, array.shape) for name, array in bound(made, ports).items()}
    assert found == {"seen": ("i8", (1, 1, 4, 4)), "pixels": ("f2", (1, 1, 3, 4, 4))}
    with pytest.raises(ModelError, match="nothing for its encoder's depth"):
        bound(made, ports | {"depth": ports["pixels"]})
    with pytest.raises(ModelError, match=r"makes \[1, 3, 4, 4\] for pixel_values"):
        bound(made, {"pixel_values": Port(np.dtype("f4"), (None, 3, 8, 8))})
