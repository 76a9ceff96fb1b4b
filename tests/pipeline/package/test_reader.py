"""Reading a package, and the one line that a broken one gets."""

import json
import shutil
from functools import reduce

import numpy as np
import onnx
import pytest
import yaml
from google.protobuf import text_format

from greenroom.pipeline.errors import InputError, ModelError
from greenroom.pipeline.package.fingerprint import weights_fingerprint
from greenroom.pipeline.package.reader import read_package
from support.checkpoints import TOKEN_IDS
from support.seam import Sequence, open_decoder
from support.toy_decoder import Toy

MANIFEST = "inference_metadata.yaml"
DECODER_IO = "pipeline.models.decoder.io"
EMBEDDING_IO = "pipeline.models.embedding.io"


@pytest.fixture
def package(tiny_vlm, tmp_path):
    return shutil.copytree(tiny_vlm, tmp_path / "package")


def put(content, keys, value):
    reduce(lambda inner, key: inner[key], keys[:-1], content)[keys[-1]] = value


def change(package, dotted_key, value):
    content = yaml.safe_load((package / MANIFEST).read_text())
    put(content, [int(key) if key.isdigit() else key for key in dotted_key.split(".")], value)
    (package / MANIFEST).write_text(yaml.safe_dump(content))


def change_graph(path, edit):
    model = onnx.load(path, load_external_data=False)
    edit(model.graph)
    path.write_bytes(model.SerializeToString())


def assert_refused(package, problem):
    with pytest.raises(ModelError, match=problem) as caught:
        read_package(package)
    assert "\n" not in str(caught.value)


def test_a_multimodal_package(tiny_vlm):
    spec = read_package(tiny_vlm)
    assert [(c.name, c.every_step, c.modality) for c in spec.order] == [
        ("vision_encoder", False, "image"),
        ("embedding", True, None),
        ("decoder", True, None),
    ]
    assert spec.per_token_inputs(spec.decoder) == ["inputs_embeds"]
    assert (spec.context, spec.vocab_size, spec.held_inputs) == (512, len(TOKEN_IDS), [])
    assert spec.placeholders == {"image": TOKEN_IDS["<image>"]}
    assert spec.eos_tokens == (TOKEN_IDS["<end_of_utterance>"],)


def test_an_input_is_supplied_or_routed_or_absent(tiny_vlm):
    spec, port = read_package(tiny_vlm), "embedding.image_features"
    routed = {"vision_encoder.image_features": np.ones((4, 64))}
    assert spec.resolve(port, routed | {port: np.ones((2, 64))}).shape == (2, 64)
    assert spec.resolve(port, routed).shape == (4, 64)
    assert spec.resolve(port, {}).shape == (0, 64)
    with pytest.raises(InputError, match=r"nothing feeds vision_encoder\.pixel_values"):
        spec.resolve("vision_encoder.pixel_values", {})


def test_the_context_ends_where_the_rotary_tables_do(package):
    change(package, "model.max_sequence_length", 100_000)
    assert read_package(package).context == 512


@pytest.mark.parametrize("backend", ["native", "ort"])
def test_a_graph_may_be_a_textproto(tmp_path, backend):
    toy = Toy()
    binary = toy.write(tmp_path) / "decoder.onnx"
    (tmp_path / "decoder.onnx.textproto").write_text(text_format.MessageToString(onnx.load(binary)))
    binary.unlink()
    change(tmp_path, "pipeline.models.decoder.filename", "decoder.onnx.textproto")
    logits = Sequence(open_decoder(tmp_path, backend), toy.extras).feed([1, 2, 3])
    np.testing.assert_allclose(logits, toy.logits([1, 2, 3]), 0, 1e-4)


@pytest.mark.parametrize(
    ("name", "dump", "encoding"),
    [
        (MANIFEST, yaml.safe_dump, "utf-16"),
        ("inference_metadata.yml", yaml.safe_dump, "utf-8-sig"),
        ("inference_metadata.json", json.dumps, "utf-8"),
    ],
)
def test_other_spellings_of_the_manifest(package, name, dump, encoding):
    before, content = read_package(package), yaml.safe_load((package / MANIFEST).read_text())
    (package / MANIFEST).unlink()
    content |= {"generation": None, "a_key_from_the_future": 1}
    (package / name).write_text(dump(content), encoding, newline="\r\n")
    assert read_package(package) == before


@pytest.mark.parametrize(
    ("key", "value", "problem"),
    [
        ("pipeline.dataflow.0.from", "vision_encoder.nothing", "an output that does not exist"),
        ("pipeline.dataflow.1.from", "nobody.inputs_embeds", "an output that does not exist"),
        ("pipeline.dataflow.0.to", "nobody.image_features", "an input that does not exist"),
        ("pipeline.dataflow.0.to", "decoder.inputs_embeds", "two edges end at"),
        ("pipeline.dataflow.0.to", "embedding.input_ids", r"joins float32\[\?, 64\] to int64"),
        ("pipeline.dataflow.0.to", "vision_encoder.pixel_values", r"to float32\[\?, 3, 32, 32\]"),
        ("pipeline.dataflow.0.dtype", "fp16", "is float32, but its edge says fp16"),
        ("pipeline.dataflow", [], "neither token ids nor embeddings reach decoder"),
        ("pipeline.strategy.decoder", "nobody", "'nobody' is not in `models`"),
        ("pipeline.strategy.kind", "single_pass", "one autoregressive stage, not 0"),
        ("pipeline.strategy.kind", "iterative", "strategy.kind: `iterative` is not supported"),
        ("pipeline.phases.nobody", {"run_on": "always"}, "`phases` names 'nobody'"),
        ("pipeline.phases.embedding.when_present", "image", "prompt-only components alone"),
        ("pipeline.phases.embedding.run_on", "on_demand", "`on_demand` is not supported"),
        ("pipeline.workflow", {}, "pipeline.workflow.components: Field required"),
        (f"{DECODER_IO}.logits_output", "scores", "decoder.onnx has no output named 'scores'"),
        (f"{DECODER_IO}.kv_inputs.0", "past", "decoder.onnx has no input named 'past'"),
        (f"{DECODER_IO}.kv_inputs.0", "attention_mask", r"not \[batch, heads, tokens, head size"),
        (f"{DECODER_IO}.kv_inputs.0", "inputs_embeds", "which the decode loop fills itself"),
        (f"{DECODER_IO}.kv_inputs.0", "past_key_values.0.value", "name a port twice"),
        (f"{DECODER_IO}.kv_outputs", [], "differ in length"),
        (f"{DECODER_IO}.token_input", "inputs_embeds", "not integers"),
        (f"{DECODER_IO}.static_cache", {"a": "b"}, "io.static_cache: this is not supported"),
        (f"{DECODER_IO}.kv_ownership", "shared", "`shared` is not supported"),
        (f"{EMBEDDING_IO}.kv_inputs", ["past"], "on the decoder alone"),
        (f"{EMBEDDING_IO}.optional_inputs.image_features.absent.shape", ["n", 64], "symbol 'n'"),
        (f"{EMBEDDING_IO}.token_input", "ids", "embedding.onnx has no input named 'ids'"),
        (f"{EMBEDDING_IO}.optional_inputs.image_features.absent.shape", [0, 9], r"it is \[0, 9\]"),
        ("tokens.eos_token_id", 9999, "token 9999 is outside the vocabulary"),
        ("model.attention.sliding_window", 0, "sliding_window: Input should be greater than 0"),
        ("required_capabilities", ["kv_cache", "telepathy"], "not supported: telepathy"),
        ("pipeline.models.decoder.filename", "other.onnx", "other.onnx is missing"),
        ("pipeline.models.decoder.filename", "x" * 300, "is missing"),
        ("pipeline.models.decoder.filename", "../decoder.onnx", "outside itself"),
        ("pipeline.models.decoder.filename", "/decoder.onnx", "outside itself"),
        ("pipeline.models.decoder.filename", "tokenizer.json", "not an ONNX graph"),
        ("pipeline.models.decoder.tokenizer", "../tokenizer.json", "outside itself"),
    ],
)
def test_a_wrong_manifest(package, key, value, problem):
    change(package, key, value)
    assert_refused(package, problem)


def test_a_newer_format_is_the_diagnosis_whatever_else_has_changed(package):
    change(package, "greenroom.format", 2)
    change(package, "pipeline.models", ["a", "new", "shape"])
    assert_refused(package, "package format 2 needs a newer greenroom")


def test_a_cycle(package):
    def accept_anything(graph):
        graph.input[0].type.tensor_type.ClearField("shape")

    change_graph(package / "vision_encoder.onnx", accept_anything)
    edge = {"from": "embedding.inputs_embeds", "to": "vision_encoder.pixel_values"}
    change(package, "pipeline.dataflow.1", edge)
    assert_refused(package, "cycle: embedding -> vision_encoder -> embedding")


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (b"model: [", "cannot parse"),
        (b"- a list", "should hold keys and values"),
        (b"\xff\x00\xfe", "cannot read"),
        (b"[" * 5000, "cannot parse"),
        (b"", "inference_metadata.yaml is empty"),
    ],
    ids=["unclosed", "list", "binary", "deep", "empty"],
)
def test_a_manifest_that_is_not_one(package, text, problem):
    (package / MANIFEST).write_bytes(text)
    assert_refused(package, problem)


@pytest.mark.parametrize("name", [MANIFEST, "embedding.onnx", "weights.data"])
def test_a_missing_file(package, name):
    (package / name).unlink()
    assert_refused(package, f"has no {name}|{name} is missing")


@pytest.mark.parametrize(
    ("name", "kept", "problem"),
    [
        ("weights.data", -1, "weights.data is truncated"),
        ("weights.data", 0, "weights.data is truncated: it has 0 bytes"),
        ("decoder.onnx", 1000, "decoder.onnx is not an ONNX graph"),
        ("decoder.onnx", 0, "decoder.onnx is not an ONNX graph"),
    ],
)
def test_a_truncated_file(package, name, kept, problem):
    (package / name).write_bytes((package / name).read_bytes()[:kept])
    assert_refused(package, problem)


@pytest.mark.parametrize(
    ("key", "value", "problem"),
    [("location", "../weights.data", "outside itself"), ("offset", "-64", "no valid place")],
)
def test_a_weight_in_a_wrong_place(package, key, value, problem):
    def move(graph):
        tensor = next(tensor for tensor in graph.initializer if tensor.external_data)
        tensor.external_data.add(key=key, value=value)

    shutil.copy(package / "weights.data", package.parent)
    change_graph(package / "decoder.onnx", move)
    assert_refused(package, problem)


@pytest.mark.parametrize("name", ["weights.data", "preprocessor_config.json", MANIFEST])
def test_a_link_that_leaves_the_package(package, name):
    (package / name).symlink_to((package / name).rename(package.parent / "elsewhere"))
    assert_refused(package, f"outside itself: '{name}'")


def test_a_function_may_not_name_a_file_outside_either(package):
    tensor = onnx.TensorProto(data_type=onnx.TensorProto.FLOAT, data_location="EXTERNAL")
    tensor.external_data.add(key="location", value="../elsewhere")
    model = onnx.load(package / "embedding.onnx", load_external_data=False)
    model.functions.add().node.append(onnx.helper.make_node("Constant", [], ["c"], value=tensor))
    (package / "embedding.onnx").write_bytes(model.SerializeToString())
    assert_refused(package, "outside itself: '../elsewhere'")


def test_the_links_of_the_hugging_face_cache_are_followed(package, tmp_path):
    snapshot, blobs = tmp_path / "snapshots" / "commit", package.rename(tmp_path / "blobs")
    snapshot.mkdir(parents=True)
    for blob in blobs.iterdir():
        (snapshot / blob.name).symlink_to(f"../../blobs/{blob.name}")
    assert snapshot / "weights.data" in read_package(snapshot).files


def test_the_fingerprint_follows_the_content_and_not_the_place(package, tiny_vlm, monkeypatch):
    monkeypatch.setattr("greenroom.pipeline.package.fingerprint._REMEMBER_FROM_BYTES", 0)
    original = weights_fingerprint(read_package(tiny_vlm))
    assert weights_fingerprint(read_package(package)) == original
    weights = package / "weights.data"
    weights.write_bytes(weights.read_bytes()[::-1])
    assert weights_fingerprint(read_package(package)) != original
