"""What Qwen's families with vision do beyond their recipes."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import greenroom
from greenroom.pipeline.backends.ort.blocked_attention import attend_in_blocks
from greenroom.pipeline.backends.ort.session import OrtSession
from greenroom.pipeline.convert import convert, read_recipe
from greenroom.pipeline.errors import InputError, ModelError
from greenroom.pipeline.package.graph import Graph
from support.families import RECIPES
from support.plain_ort import open_session
from support.recipes import ANSWER_TOKENS, MEDIA, read_record


def package_of(folder, name, edit=lambda tensors: tensors):
    checkpoint = RECIPES[name].write(folder / "checkpoint", read_record(name))
    weights = checkpoint / "model.safetensors"
    save_file(edit(load_file(weights)), weights)
    convert(checkpoint, folder / "package", name)
    return folder / "package"


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen2_5_vl", "qwen2_5_vl-published"])
def test_packed_pictures_and_frames_get_the_features_that_each_gets_alone(tmp_path, name):
    tower = open_session(package_of(tmp_path, name) / "vision_encoder.onnx")
    merge = RECIPES[name].config["vision_config"].get("spatial_merge_size", 2)
    grids = np.array([[1, 4, 7], [3, 5, 2], [1, 1, 1], [2, 6, 6]]) * [1, merge, merge]
    frames = [(1, height, width) for count, height, width in grids for _ in range(count)]
    rng, columns = np.random.default_rng(0), tower.get_inputs()[0].shape[1]
    pixels = [rng.standard_normal((h * w, columns), np.float32) for _, h, w in frames]

    def features(pixels, grids):
        return tower.run(None, {"pixel_values": pixels, "image_grid_thw": grids})[0]

    alone = [features(each, np.array([frame])) for each, frame in zip(pixels, frames, strict=True)]
    np.testing.assert_allclose(features(np.vstack(pixels), grids), np.vstack(alone), atol=1e-4)


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen2_5_vl"])
def test_on_ort_no_mask_is_whole_and_the_features_are_the_same(tmp_path, name):
    path = package_of(tmp_path, name) / "vision_encoder.onnx"
    plain, graph = open_session(path), Graph(path)
    assert attend_in_blocks(graph)
    assert not {"MultiHeadAttention", "And"} & {node.op_type for node in graph.model.graph.node}
    blocked = OrtSession(graph, threads=1, edited=True)
    for grids in ([[1, 2, 2]], [[1, 16, 16]], [[1, 18, 22], [3, 10, 6]]):  # 256 are a block
        shape = np.prod(grids, 1).sum(), plain.get_inputs()[0].shape[1]
        pixels = np.random.default_rng(0).standard_normal(shape, np.float32)
        feeds = {"pixel_values": pixels, "image_grid_thw": np.array(grids)}
        [features] = blocked.run(feeds).values()
        np.testing.assert_allclose(features, plain.run(None, feeds)[0], atol=1e-5)


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_vl", "qwen2_vl-published"])
def test_without_its_tower_a_checkpoint_is_a_language_model(tmp_path, name):
    package = package_of(tmp_path, name, lambda t: {n: t[n] for n in t if "visual" not in n})
    with greenroom.load(package, in_process=True, backend="native", precision="f32") as pipe:
        question = RECIPES[name].questions[0]
        result = pipe.generate(**question, max_tokens=ANSWER_TOKENS, ignore_eos=True)
        assert result.tokens == read_record(name)["answers"][0]["tokens"]
        with pytest.raises(InputError, match="no vision encoder"):
            pipe.generate("What is it?", images=[MEDIA / "docs/pictures/cat.png"])


def test_experts_that_were_published_transposed_give_the_same_weights(tmp_path):
    def transposed(tensors):
        return {n: t.swapaxes(1, 2).copy() if ".experts." in n else t for n, t in tensors.items()}

    saved = package_of(tmp_path / "saved", "qwen3_vl_moe")
    published = package_of(tmp_path / "published", "qwen3_vl_moe", transposed)
    assert (saved / "weights.data").read_bytes() == (published / "weights.data").read_bytes()


@pytest.mark.parametrize(
    ("name", "section", "keys", "cause"),
    [
        ("qwen3_5", "vision_config", {"out_hidden_size": 48}, "tower gives 48 columns"),
        ("qwen3_5", "vision_config", {"num_heads": 16}, "cannot be rotated"),
        ("qwen3_vl", "vision_config", {"in_channels": 1}, "in_channels"),
        ("qwen3_vl", "vision_config", {"rope_parameters": {"rope_type": "yarn"}}, "rope_type"),
        ("qwen2_5_vl", "vision_config", {"window_size": 7}, "window_size"),
        ("qwen2_vl", "text_config", {"rope_parameters": {}}, r"mrope_section \[16, 24, 24\]"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused_by_name(tmp_path, name, section, keys, cause):
    config = read_record(name)["config"]
    config[section] |= keys
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ModelError, match=cause):
        read_recipe(tmp_path, name)
