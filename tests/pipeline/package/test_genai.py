"""Folders with a genai_config.json."""

import json

import pytest

from greenroom.pipeline.errors import InputError, ModelError
from greenroom.pipeline.package.reader import read_package
from greenroom.pipeline.store.store import locate
from support import layouts
from support.layouts import AUDIO, IMAGE, digits, save, save_json

CONFIG = "genai_config.json"


def write(folder, graph=None, entry=(), **model):
    save(folder / "model.onnx", graph or layouts.decoder())
    decoder = {"filename": "model.onnx", "num_hidden_layers": 7, "head_size": 1, **dict(entry)}
    search = {"do_sample": True, "top_k": 3, "num_beams": 1}
    save_json(folder / CONFIG, {"model": {"decoder": decoder, **model}, "search": search})
    return folder


@pytest.fixture
def multimodal(tmp_path):
    save(tmp_path / "eye/model.onnx", layouts.encoder("pixel_values", "seen"))
    save(tmp_path / "ear/model.onnx", layouts.encoder("samples", "audio_features"))
    save(tmp_path / "embed.onnx", layouts.embedding(image_features=IMAGE, heard=AUDIO))
    return write(
        tmp_path,
        layouts.decoder(ids=None),
        vision={"filename": "eye/model.onnx", "outputs": {"image_features": "seen"}},
        speech={"filename": "ear/model.onnx"},
        embedding={"filename": "embed.onnx", "inputs": {"audio_features": "heard"}},
        image_token_id=3,  # the graph knows better
    )


def test_a_decoder_with_its_own_port_names(tmp_path, generate):
    graph = layouts.decoder("old_{}_5", "new_{}_5", ids="words", head="size")
    inputs = {"input_ids": "words", "past_key_names": "old_key_%d"}
    inputs["past_value_names"] = "old_value_%d"
    outputs = {"present_key_names": "new_key_%d", "present_value_names": "new_value_%d"}
    write(tmp_path, graph, {"inputs": inputs, "outputs": outputs}, eos_token_id=[4, 5])
    spec = read_package(locate(tmp_path))
    assert (spec.eos_tokens, spec.generation) == ((4, 5), {"top_k": 3, "temperature": 1.0})
    assert generate(tmp_path, [1, 2]) == digits([1, 2], 4)


@pytest.mark.parametrize(
    ("past", "present"),
    [("past.2.conv", "present.2.conv"), ("past_key_values.2.conv_state", "present.2.conv_state")],
)
def test_state_that_the_config_does_not_list(tmp_path, generate, past, present):
    graph = layouts.decoder(
        inputs=f', float[b, 1, 1] "{past}"',
        outputs=f', float[b, 1, 1] "{present}"',
        nodes=f"""again = CumSum(x, one) bias = Add(again, "{past}")
            "{present}" = ReduceMax(bias, ones)""",
    )
    assert read_package(write(tmp_path, graph)).io.state == {past: present}
    assert generate(tmp_path, [1, 2]) == [6, 8, 4, 2]  # the state counts each token a second time


def test_pictures_and_sound(multimodal, generate):
    assert read_package(multimodal).placeholders == {"image": IMAGE, "audio": AUDIO}
    media = {"vision_encoder__pixel_values": [[2], [4]], "audio_encoder__samples": [[3]]}
    assert generate(multimodal, [IMAGE, IMAGE, 1, AUDIO], **media) == digits([4, 8, 1, 6], 4)
    assert generate(multimodal, [7]) == digits([7], 4)


def test_features_must_match_their_placeholders(multimodal, generate):
    with pytest.raises(InputError, match="1 image placeholders for 2 rows"):
        generate(multimodal, [IMAGE, 1], vision_encoder__pixel_values=[[2], [4]])


def test_an_encoder_may_be_left_out(multimodal, generate):
    config = json.loads((multimodal / CONFIG).read_text())
    del config["model"]["speech"]
    save_json(multimodal / CONFIG, config)
    assert generate(multimodal, [IMAGE], vision_encoder__pixel_values=[[2]]) == digits([4], 4)


def test_cross_kv_comes_from_the_encoder_and_cannot_be_absent(tmp_path, generate):
    save(tmp_path / "e.onnx", layouts.encoder("audio_features", "made_0", shape="[b, 1, 2, 1]"))
    graph = layouts.decoder(
        inputs=", float[b, 1, 2, 1] cross_0", nodes="bias = ReduceSum<keepdims = 0>(cross_0)"
    )
    encoder = {"filename": "e.onnx", "outputs": {"cross_present_key_names": "made_%d"}}
    write(tmp_path, graph, {"inputs": {"cross_past_key_names": "cross_%d"}}, encoder=encoder)
    assert generate(tmp_path, [1], encoder__audio_features=[[[[1], [2]]]]) == digits([1], 4, bias=6)
    with pytest.raises(InputError, match="needs audio"):
        read_package(tmp_path).resolve("decoder.cross_0", {})


@pytest.mark.parametrize(
    ("lookup", "context"),
    [
        ("bias = Gather(table, position_ids)", 6),
        ("s = Shape<start = 2, end = 3>(past_key) e = Add(s, ones) bias = Slice(table, s, e)", 6),
        ("bias = Gather(table, input_ids)", 100),
        ("bucket = Min(position_ids, one) bias = Gather(table, bucket)", 100),
    ],
    ids=["by position", "by cache length", "by token", "by bucket"],
)
def test_the_context_ends_with_a_table_of_positions(tmp_path, lookup, context):
    graph = layouts.decoder(
        "past_{}",
        "present_{}",
        inputs=", int64[b, new] position_ids",
        constants=", float[6, 1] table = {0, 0, 0, 0, 0, 0}",
        nodes=lookup,
    )
    assert read_package(write(tmp_path, graph, context_length=100)).context == context


def test_positions_with_several_axes_follow_the_grids(multimodal):
    save(
        multimodal / "model.onnx", layouts.decoder(ids=None, inputs=", int64[3, b, n] position_ids")
    )
    save(
        multimodal / "eye/model.onnx",
        "(float[n, 1] pixel_values, int64[i, 3] thw) => (float[n, 1] seen) {"
        "seen = Identity(pixel_values) }",
    )
    spec = read_package(multimodal)
    assert (spec.position_axes, spec.io.grids) == (3, "vision_encoder.thw")


@pytest.mark.parametrize(
    ("graph", "entry", "problem"),
    [
        ({}, {"pipeline": [{"a": {}}]}, "model.decoder.pipeline: this is not supported"),
        ({}, {"session_options": {"custom_ops_library": "x.so"}}, "custom_ops_library: this is"),
        ({}, {"filename": "../model.onnx"}, "outside itself"),
        ({}, {"filename": None}, "model.decoder.filename: Field required"),
        ({"head": "size"}, {"head_size": None}, r"not \[batch, heads, tokens, head size\]"),
        ({"inputs": ", int32[b] cache_indirection"}, {}, "'cache_indirection', which is not"),
        ({"inputs": ", int64[a, b, new] position_ids"}, {}, "no fixed number of axes"),
        ({"inputs": ", int64[1] use_cache_branch"}, {}, "use_cache_branch is not a bool"),
        (
            {"inputs": ", float[b, n] past_conv", "outputs": ", float[b, n] present_conv"},
            {},
            "only its first axis may vary",
        ),
        (
            {"inputs": ", float[b, 2] past_conv", "outputs": ", float[b, 3] present_conv"},
            {},
            r"but present_conv is float32\[\?, 3\]",
        ),
        (
            {"inputs": ", float[b,1,8,1] past_key", "outputs": ", float[b,1,8,1] present_key"},
            {},
            "a static cache of 8",
        ),
    ],
)
def test_what_is_refused(tmp_path, graph, entry, problem):
    with pytest.raises(ModelError, match=f"{CONFIG}: .*{problem}"):
        read_package(write(tmp_path, layouts.decoder(**graph), entry))


def test_a_config_may_not_be_a_link_out_of_the_package(tmp_path):
    config = write(tmp_path / "package") / CONFIG
    config.symlink_to(config.rename(tmp_path / "elsewhere.json"))
    with pytest.raises(ModelError, match="outside itself"):
        read_package(config.parent)


def test_the_end_of_text_comes_from_the_files_beside_it(tmp_path):
    assert read_package(write(tmp_path)).eos_tokens == ()
    words = {"type": "WordLevel", "vocab": dict(zip("abcdefghi", range(9), strict=True))}
    save_json(tmp_path / "tokenizer.json", {"model": words | {"unk_token": "a"}})
    save_json(tmp_path / "tokenizer_config.json", {"eos_token": {"content": "<end>"}})
    assert read_package(tmp_path).eos_tokens == (9,)
    save_json(tmp_path / "generation_config.json", {"eos_token_id": [7, 8]})
    assert read_package(tmp_path).eos_tokens == (7, 8)
