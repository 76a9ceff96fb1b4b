"""The forms that a checkpoint comes in, and those that are refused."""

import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from greenroom.pipeline.convert import convert, weight_file
from greenroom.pipeline.errors import ModelError
from greenroom.pipeline.package.reader import read_package
from support.checkpoints import TOKEN_IDS, write_idefics3, write_llama

LINEAR = {"rope_type": "linear", "factor": 2}


@pytest.fixture
def checkpoint(tmp_path):
    return write_llama(tmp_path / "checkpoint")


def package_of(checkpoint):
    package = checkpoint.with_name("package")
    convert(checkpoint, package, "toy")
    return package


def assert_refused(checkpoint, problem):
    with pytest.raises(ModelError, match=problem) as caught:
        package_of(checkpoint)
    assert "\n" not in str(caught.value)


def assert_same_model(package, other):
    for name in ("model.onnx", "weights.data"):
        assert (package / name).read_bytes() == (other / name).read_bytes()


def update(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, np.float32])
@pytest.mark.parametrize("family", ["llama", "idefics3"])
def test_a_package_is_about_its_checkpoints_size(tmp_path, family, dtype, tied):
    checkpoint, options = tmp_path / "checkpoint", {"dtype": dtype, "tie_word_embeddings": tied}
    if family == "llama":
        write_llama(checkpoint, vocab_size=16000, **options)
    else:
        write_idefics3(checkpoint, text={"vocab_size": 16000}, **options)
    before, after = (
        sum(file.stat().st_size for file in folder.iterdir())
        for folder in (checkpoint, package_of(checkpoint))
    )
    assert 0.95 < after / before < 1.05


def test_shards_and_links_give_the_same_package(checkpoint, tiny_llama, tmp_path):
    tensors = load_file(checkpoint / "model.safetensors")
    (checkpoint / "model.safetensors").unlink()
    shard_of = {name: f"model-{n % 2}.safetensors" for n, name in enumerate(tensors)}
    for shard in set(shard_of.values()):
        save_file({n: t for n, t in tensors.items() if shard_of[n] == shard}, tmp_path / shard)
        (checkpoint / shard).symlink_to(tmp_path / shard)
    (checkpoint / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
    assert_same_model(package_of(checkpoint), tiny_llama)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_with_nulls_for_defaults(checkpoint, tiny_llama, encoding):
    path = checkpoint / "config.json"
    update(path, rope_theta=None, rope_scaling=None, head_dim=None, tie_word_embeddings=None)
    path.write_text(json.dumps(json.loads(path.read_text()), indent=2), encoding, newline="\r\n")
    assert_same_model(package_of(checkpoint), tiny_llama)


def test_a_nested_config_may_leave_out_transformers_defaults(tmp_path):
    checkpoint = write_idefics3(tmp_path / "checkpoint", text={"num_attention_heads": 32})
    config = json.loads((checkpoint / "config.json").read_text())
    del config["text_config"]["num_attention_heads"]
    update(checkpoint / "config.json", **config)
    assert read_package(package_of(checkpoint)).vocab_size == len(TOKEN_IDS)


def test_the_generation_config_gives_the_stop_tokens_and_the_sampling_defaults(checkpoint):
    settings = {"do_sample": True, "temperature": 0.6, "top_p": 0.9, "top_k": None}
    update(checkpoint / "generation_config.json", eos_token_id=[0, 7], **settings)
    spec = read_package(package_of(checkpoint))
    assert spec.eos_tokens == (0, 7)
    assert spec.generation == {"temperature": 0.6, "top_p": 0.9, "top_k": 50}


def test_without_a_generation_config_it_is_greedy_and_stops_where_the_config_says(checkpoint):
    (checkpoint / "generation_config.json").unlink()
    spec = read_package(package_of(checkpoint))
    assert (spec.eos_tokens, spec.generation) == ((TOKEN_IDS["<|im_end|>"],), {"temperature": 0})


def test_without_a_generation_config_it_samples_as_the_config_says(tmp_path):
    text = {"do_sample": True, "temperature": 0.6}
    checkpoint = write_idefics3(tmp_path / "checkpoint", text=text, eos_token_id=7)
    (checkpoint / "generation_config.json").unlink()
    spec = read_package(package_of(checkpoint))
    assert spec.generation["temperature"] == 0.6
    assert spec.eos_tokens == (7, TOKEN_IDS["<end_of_utterance>"])  # the tokenizer's ends a turn


def test_an_end_token_that_cannot_be_drawn_is_left_out(checkpoint):
    update(checkpoint / "generation_config.json", eos_token_id=[7, 151645])
    assert read_package(package_of(checkpoint)).eos_tokens == (7,)


def test_a_llama_ends_where_transformers_would_start_to_forget(checkpoint):
    update(checkpoint / "config.json", sliding_window=46)
    assert read_package(package_of(checkpoint)).context == 46


def test_a_tied_head_that_is_saved_twice_is_stored_once(tmp_path):
    checkpoint = write_llama(tmp_path / "checkpoint", tie_word_embeddings=True)
    convert(checkpoint, tmp_path / "once", "toy")
    tensors = load_file(checkpoint / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].copy()
    save_file(tensors, checkpoint / "model.safetensors")
    assert_same_model(package_of(checkpoint), tmp_path / "once")


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"model_type": "mamba"}, "unsupported architecture 'mamba'; .*llama"),
        ({"quantization_config": {"bits": 4}}, "quantised"),
        ({"hidden_act": "relu"}, "hidden_act: Input should be 'silu'"),
        ({"rope_scaling": {"rope_type": "ntk"}}, "rope_scaling.rope_type: .* 'ntk'"),
        ({"rope_scaling": {"type": "dynamic"}, "rope_parameters": {"type": "default"}}, "dynamic"),
        ({"rope_scaling": {"type": "llama3", "factor": 8}}, "needs a low_freq_factor"),
        ({"rope_scaling": LINEAR, "partial_rotary_factor": 0.5}, "partial_rotary_factor 0.5"),
        ({"rope_parameters": {"full_attention": LINEAR}}, "by type of layer: full_attention"),
        ({"rope_scaling": {"type": "longrope"}}, "needs a short_factor"),
        ({"rope_scaling": {"type": "longrope", "short_factor": [1], "long_factor": [2]}}, "have 8"),
        ({"is_causal": False}, "is_causal: .* False"),
        ({"per_layer_config": {"0": {"rms_norm_eps": 1}}}, "per_layer_config"),
        ({"transformers_weights": "new.safetensors"}, "transformers_weights: .*new.safetensors"),
        ({"rope_scaling": "linear"}, "rope_scaling: Input should be"),
        ({"rope_theta": float("inf")}, "rope_theta: Input should be a finite number"),
        ({"head_dim": 15}, "size 15 cannot be rotated"),
        ({"num_attention_heads": 128}, "size 0 cannot be rotated"),
        ({"num_key_value_heads": 3}, "does not divide"),
        ({"hidden_size": "wide"}, "hidden_size: Input should be"),
        ({"intermediate_size": 96}, r"shape \(112, 64\), but the config says \(96, 64\)"),
        ({"num_hidden_layers": 3}, "has no tensor model.layers.2"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers: .* 1024"),
        ({"num_hidden_layers": 1}, "has more layers than the config's 1"),
    ],
    ids=str,
)
def test_a_config_that_cannot_be_followed(checkpoint, changes, problem):
    update(checkpoint / "config.json", **changes)
    assert_refused(checkpoint, problem)


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"scale_factor": 3}, "scale_factor does not divide"),
        ({"vision": {"num_attention_heads": 3}}, "does not divide its width"),
        ({"text": {"model_type": "qwen2"}}, "text_config.model_type"),
        ({"image_token_id": 9999}, "token 9999 is outside the vocabulary"),
    ],
    ids=str,
)
def test_an_idefics3_that_cannot_be_followed(tmp_path, changes, problem):
    assert_refused(write_idefics3(tmp_path / "checkpoint", **changes), problem)


def test_missing_weights(checkpoint):
    (checkpoint / "model.safetensors").rename(checkpoint / "pytorch_model.bin")
    assert_refused(checkpoint, "model.safetensors is missing; only safetensors")


@pytest.mark.parametrize("kept", [0, 100, -1])
def test_truncated_weights(checkpoint, kept):
    path = checkpoint / "model.safetensors"
    path.write_bytes(path.read_bytes()[:kept])
    assert_refused(checkpoint, "model.safetensors is damaged")


@pytest.mark.parametrize(("dtype", "name"), [(np.int8, "I8"), (ml_dtypes.float8_e4m3fn, "F8_E4M3")])
def test_weights_of_another_type(tmp_path, dtype, name):
    assert_refused(write_llama(tmp_path / "checkpoint", dtype=dtype), f"weight is {name}; F32")


@pytest.mark.parametrize(
    ("weight_map", "problem"),
    [
        ({"w": "../model.safetensors"}, "outside its folder"),
        ({"w": "second.safetensors"}, "second.safetensors is missing"),
        (["model.safetensors"], "should map tensors to files"),
    ],
)
def test_a_wrong_index(checkpoint, weight_map, problem):
    (checkpoint / "model.safetensors").unlink()
    (checkpoint / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    assert_refused(checkpoint, problem)


@pytest.mark.parametrize("last_row", [0, 1])
def test_the_size_of_the_pieces_changes_no_byte(tmp_path, monkeypatch, last_row):
    """The head differs from the table that it is tied to in the last piece, or not at all."""
    checkpoint = write_llama(tmp_path / "checkpoint", tie_word_embeddings=True)
    tensors = load_file(checkpoint / "model.safetensors")
    head = tensors["model.embed_tokens.weight"].copy()
    head[-1] += last_row
    save_file(tensors | {"lm_head.weight": head}, checkpoint / "model.safetensors")
    convert(checkpoint, tmp_path / "whole", "toy")
    monkeypatch.setattr(weight_file, "_PIECE_BYTES", 1000)
    monkeypatch.setattr(weight_file, "_TILE", 3)
    convert(checkpoint, tmp_path / "pieces", "toy")
    whole, pieces = (
        (tmp_path / name / "weights.data").read_bytes() for name in ("whole", "pieces")
    )
    assert whole == pieces
    assert (head.T.tobytes() in pieces) == bool(last_row)
