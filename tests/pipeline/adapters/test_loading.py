"""What in an adapter's folder is used, and what is refused by name."""

import json
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file, save_file

import greenroom
from greenroom import InputError, ModelError
from greenroom.actors.identity import fingerprint
from greenroom.opening import open_package
from greenroom.pipeline.adapters.changes import changes_to
from greenroom.pipeline.adapters.loading import base_of
from greenroom.pipeline.options import EngineOptions
from greenroom.pipeline.package.graph import Graph
from support import checkpoints
from support.adapters import ADAPTERS, ASKED, ENGINE, WEIGHTS, recorded, write_adapter

MODULES, ANSWERS = recorded("llama").values()
QUERY = "base_model.model.model.layers.0.self_attn.q_proj"
STORED = Path(__file__).parents[2] / "release" / "stored"


@pytest.fixture
def adapter(tmp_path):
    return write_adapter(tmp_path / "adapter", MODULES, *ADAPTERS["whole"])


def configure(adapter, **changes):
    path = adapter / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def amend(adapter, tensors):
    merged = load_file(adapter / WEIGHTS) | tensors
    save_file({name: t for name, t in merged.items() if t is not None}, adapter / WEIGHTS)


def opened(model, adapter, **options):
    return open_package(model, EngineOptions.resolve(None, adapters={"a": adapter}, **options))


def answer(model, adapter, **asked):
    with greenroom.load(model, adapters={"a": adapter}, **ENGINE) as pipe:
        return pipe.generate(adapter="a", **(asked or ASKED))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *[("use_dora", True), ("bias", "all"), ("lora_bias", True), ("fan_in_fan_out", True)],
        *[("modules_to_save", ["lm_head"]), ("trainable_token_indices", [0])],
        *[("layer_replication", [[0, 2]]), ("alora_invocation_tokens", [5]), ("next_year", 2)],
        *[("init_lora_weights", "pissa"), ("peft_type", "IA3"), ("task_type", "SEQ_CLS")],
        *[("r", 0), ("lora_alpha", "much"), ("rank_pattern", {"(": 2})],
        *[("target_modules", ["q_proj"]), ("exclude_modules", ".*mlp.*")],
    ],
)
def test_a_field_that_would_not_be_obeyed(tiny_llama, adapter, key, value):
    configure(adapter, **{key: value})
    with pytest.raises(ModelError, match=f"the adapter 'a' in .*{key}"):
        opened(tiny_llama, adapter)


def test_layers_to_transform_must_have_every_layer_with_factors(tmp_path, tiny_llama):
    adapter = write_adapter(tmp_path / "adapter", MODULES, {"r": 2}, r".*\.1\..*q_proj")
    configure(adapter, target_modules=["q_proj"], layers_to_transform=1, layers_pattern="layers")
    opened(tiny_llama, adapter)
    for layers in ([0], 0):
        configure(adapter, layers_to_transform=layers)
        with pytest.raises(ModelError, match="layers_to_transform leaves out"):
            opened(tiny_llama, adapter)


def pair(module, outputs=64, inputs=64, up=1):
    name = f"base_model.model.model.{module}.lora_{{}}.weight"
    return {
        name.format("A"): np.ones((4, inputs), "f4"),
        name.format("B"): np.full((outputs, 4), up, "f4"),
    }


@pytest.mark.parametrize(
    ("tensors", "named"),
    [
        ({f"{QUERY}.lora_magnitude_vector": np.ones(64, "f4")}, "lora_magnitude_vector"),
        ({f"{QUERY}.lora_B.bias": np.ones(64, "f4")}, "lora_B.bias"),
        ({f"{QUERY}.lora_B.weight": None}, "q_proj has no lora_B"),
        ({"base_model.model.model.embed_tokens.lora_embedding_A": np.ones(4, "f4")}, "embed_tok"),
        ({"base_model.model.lm_head.base_layer.weight": np.ones((306, 64), "f4")}, "lm_head.base"),
        (pair("layers.2.self_attn.q_proj"), "layers.2.self_attn.q_proj"),
        (pair("layers.0.mlp.experts.0.up_proj"), "experts.0.up_proj"),
        (pair("vision_model.encoder.layers.0.self_attn.q_proj"), "vision_model"),
        (pair("layers.0.self_attn.q_proj", outputs=96), r"\(96, 4\), not \(64, 4\).* another base"),
        (pair("layers.0.self_attn.q_proj", up=np.nan), "q_proj.lora_B.weight holds NaN"),
        ({f"{QUERY}.lora_A.weight": np.ones((5, 64), "f4")}, "another rank"),
    ],
)
def test_a_tensor_that_would_not_be_applied(tiny_llama, adapter, tensors, named):
    amend(adapter, tensors)
    with pytest.raises(ModelError, match=named):
        answer(tiny_llama, adapter)


def test_a_copy_of_the_head_may_have_been_rounded_for_training(tmp_path, adapter):
    checkpoint = checkpoints.write_llama(tmp_path / "base", dtype=np.float32)
    head = load_file(checkpoint / "model.safetensors")["lm_head.weight"]
    for rounded in (head.astype(ml_dtypes.bfloat16), head.astype("f2").astype("f4")):
        amend(adapter, {"base_model.model.lm_head.base_layer.weight": rounded})
        opened(checkpoint, adapter)
    rounded[-1, -1] += 1e-3
    amend(adapter, {"base_model.model.lm_head.base_layer.weight": rounded})
    with pytest.raises(ModelError, match=r"lm_head\.base_layer"):
        opened(checkpoint, adapter)


def test_what_changes_nothing_is_let_through(tmp_path, adapter):
    checkpoint = checkpoints.write_llama(tmp_path / "base")
    head = load_file(checkpoint / "model.safetensors")["lm_head.weight"].astype("f4")
    amend(adapter, {"base_model.model.lm_head.base_layer.weight": head})
    amend(adapter, pair("vision_model.encoder.layers.0.self_attn.q_proj", up=0))
    configure(adapter, use_dora=False, lora_dropout=0.1, loftq_config={}, next_year=None)
    configure(adapter, target_modules=".*(_proj|head)", qalora_group_size=16)
    configure(adapter, merge_weights=True, unsloth_training_method="qlora")
    shutil.copy(checkpoint / "tokenizer.json", adapter)
    assert answer(checkpoint, adapter).tokens == ANSWERS["whole"]["tokens"]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_factors_in_16_bits(tmp_path, tiny_llama, dtype):
    narrow = write_adapter(tmp_path / "narrow", MODULES, *ADAPTERS["mixed"], dtype=dtype)
    wide = shutil.copytree(narrow, tmp_path / "wide")
    amend(wide, {name: t.astype("f4") for name, t in load_file(narrow / WEIGHTS).items()})
    assert answer(tiny_llama, narrow).logprobs == answer(tiny_llama, wide).logprobs


def test_it_has_its_own_template_and_end_token_and_the_base_has_not(tiny_llama, adapter):
    (adapter / "tokenizer_config.json").write_text('{"eos_token": "<|endoftext|>"}')
    asked = {"max_tokens": 2, "logit_bias": {checkpoints.TOKEN_IDS["<|endoftext|>"]: 100}}
    (adapter / "chat_template.jinja").write_text("{{ bos_token }}{{ messages[0].content }}!")
    with greenroom.load(tiny_llama, adapters={"a": adapter}, **ENGINE) as pipe:
        own, plain = (pipe.generate("Q", adapter=name, **asked) for name in ("a", None))
    assert own.input_ids == [checkpoints.TOKEN_IDS["<|im_start|>"], *b"Q!"]
    assert bytes(plain.input_ids[1:3]) == b"us"  # of "user"
    assert (own.text, own.finish_reason, plain.finish_reason) == ("", "stop", "length")


def test_files_and_bases_that_cannot_serve(tmp_path, tiny_llama, adapter):
    with pytest.raises(InputError, match="backend is ort"):
        opened(tiny_llama, adapter, backend="ort")
    with pytest.raises(ModelError, match="as Whisper does"):
        opened(checkpoints.write_whisper(tmp_path / "whisper"), adapter)
    graph = onnx.load(tiny_llama / "model.onnx", load_external_data=False)
    graph.producer_name = "pytorch"
    onnx.save(graph, shutil.copytree(tiny_llama, tmp_path / "export") / "model.onnx")
    with pytest.raises(ModelError, match="is an ONNX export"):
        opened(tmp_path / "export", adapter)
    with pytest.raises(ModelError, match="is not an adapter"):
        opened(tiny_llama, tiny_llama)
    (adapter / "chat_template.jinja").write_text("{% if")
    with pytest.raises(ModelError, match=r"the adapter 'a' .* template is broken"):
        opened(tiny_llama, adapter)
    tokens = ["<think>", *checkpoints.SPECIAL_TOKENS]
    (adapter / "tokenizer.json").write_text(json.dumps(checkpoints.tokenizer(tokens)))
    with pytest.raises(ModelError, match="the token '<think>'"):
        opened(tiny_llama, adapter)
    (adapter / WEIGHTS).write_bytes((adapter / WEIGHTS).read_bytes()[:-9])
    with pytest.raises(ModelError, match="is damaged"):
        opened(tiny_llama, adapter)
    (adapter / WEIGHTS).rename(adapter / "adapter_model.bin")
    with pytest.raises(ModelError, match="pickle"):
        opened(tiny_llama, adapter)


def test_given_as_the_model_it_finds_its_base(tiny_llama, adapter, tmp_path):
    with pytest.raises(ModelError, match="no base_model_name_or_path"):
        greenroom.load(adapter, **ENGINE)
    configure(adapter, base_model_name_or_path=str(adapter))
    with pytest.raises(ModelError, match="is an adapter too"):
        greenroom.load(adapter, **ENGINE)
    configure(adapter, base_model_name_or_path=str(tiny_llama))
    with pytest.raises(InputError, match="draft model cannot be an adapter"):
        greenroom.load(tiny_llama, **ENGINE | {"draft": adapter, "speculate": "auto"})
    other = write_adapter(tmp_path / "other", MODULES, *ADAPTERS["mixed"])
    with greenroom.load(adapter, adapters={"other": other}, **ENGINE) as pipe:
        assert pipe.generate(**ASKED).tokens == ANSWERS["whole"]["tokens"]
        assert pipe.generate(adapter="other", **ASKED).tokens == ANSWERS["mixed"]["tokens"]
        with pytest.raises(InputError, match="no adapter ''; there are: other"):
            pipe.generate(adapter="", **ASKED)


@pytest.mark.parametrize(
    ("noted", "revision", "pulled"),
    [
        ("owner/toy", "v2", ("owner/toy", "v2")),
        ("unsloth/toy", "unsloth", ("unsloth/toy", None)),
        ("unsloth/toy-1b-bnb-4bit", "v2", ("unsloth/toy-1b", None)),
        ("unsloth/toy-unsloth-bnb-4bit", None, ("unsloth/toy", None)),
        (f"/gone/hub/models--owner--toy/snapshots/{'a' * 40}", None, ("owner/toy", "a" * 40)),
    ],
)
def test_a_base_as_its_trainer_noted_it(tiny_llama, adapter, noted, revision, pulled):
    configure(adapter, base_model_name_or_path=noted, revision=revision)
    assert base_of(adapter, lambda *asked: {pulled: tiny_llama}[asked]) == tiny_llama


def test_files_that_change_after_they_were_hashed_are_not_read(tiny_llama, adapter):
    spec = opened(tiny_llama, adapter)
    [changes] = changes_to(graph := Graph(spec.decoder.path), spec.adapters)
    amend(adapter, pair("layers.0.self_attn.q_proj"))
    for read in (changes.popitem()[1].load, lambda: changes_to(graph, spec.adapters)):
        with pytest.raises(ModelError, match="have changed"):
            read()


def test_a_package_of_the_first_release_takes_one(tmp_path):
    modules = {n.replace("model.", "model.text_model."): shape for n, shape in MODULES.items()}
    adapter = write_adapter(tmp_path / "adapter", modules, *ADAPTERS["whole"])
    assert (
        answer(STORED / "package-1", adapter).tokens
        == recorded("idefics3")["answers"]["whole"]["tokens"]
    )


def test_the_fingerprint_follows_its_content_and_not_its_place(tmp_path, tiny_llama, adapter):
    def of(folder):
        return fingerprint(opened(tiny_llama, folder), EngineOptions())

    first = of(adapter)
    assert of(shutil.copytree(adapter, tmp_path / "moved")) == first
    configure(adapter, lora_alpha=7)
    assert of(adapter) != first
