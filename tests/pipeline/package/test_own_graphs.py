"""A user's own graphs: the draft, the manual's example, undeclared ports and mistyped keys."""

import re
from pathlib import Path

import pytest
import yaml

from greenroom.pipeline.errors import InputError, ModelError
from greenroom.pipeline.package.layouts.draft import write_draft
from greenroom.pipeline.package.reader import read_package
from greenroom.pipeline.store.store import locate
from support import layouts
from support.layouts import IMAGE, digits, save

MANUAL = Path(__file__).parents[3] / "docs" / "guide" / "your-own-model.md"
KV = {
    "kv_inputs": ["past_key_values.0.key", "past_key_values.0.value"],
    "kv_outputs": ["present.0.key", "present.0.value"],
}


def describe(folder, **content):
    (folder / "inference_metadata.yaml").write_text(yaml.safe_dump(content))
    return folder


def test_the_manuals_example(tmp_path, monkeypatch, capsys):
    build, manifest, run, *_ = re.findall(r"```(?:python|yaml)\n(.*?)```", MANUAL.read_text(), re.S)
    monkeypatch.chdir(tmp_path)
    exec(build, {})
    assert write_draft(Path("digits")).read_text() == manifest
    exec(run, {})
    expected = []
    for _ in range(4):
        expected.append(sum(token + 3 for token in [1, 2, *expected]) % 10)
    assert capsys.readouterr().out == f"{expected}\n"
    assert run.endswith(f"# {expected}\n")


def test_a_draft_of_a_multimodal_model_runs(tmp_path, generate):
    inputs = ", int64[b, total] mask, int64[b, new] pos"
    save(tmp_path / "lm/model.onnx", layouts.decoder("a_{}", "b_{}", ids=None, inputs=inputs))
    save(tmp_path / "embed.v2.onnx", layouts.embedding(rows=IMAGE))
    save(tmp_path / "eye.onnx", layouts.encoder("pixel_values", "seen"))
    with pytest.raises(ModelError, match="--draft"):
        locate(tmp_path)
    write_draft(tmp_path)
    spec = read_package(tmp_path)
    assert [component.name for component in spec.order] == ["eye", "embed_v2", "lm"]
    assert (spec.io.mask, spec.io.positions) == ("mask", "pos")
    assert generate(tmp_path, [IMAGE, 1], eye__pixel_values=[[4]]) == digits([8, 1], 4)
    assert generate(tmp_path, [1]) == digits([1], 4)


def test_a_draft_overwrites_nothing(tmp_path):
    with pytest.raises(InputError, match="no ONNX graphs"):
        write_draft(tmp_path)
    save(tmp_path / "model.onnx", layouts.decoder())
    manifest = write_draft(tmp_path)
    manifest.write_text("mine")
    with pytest.raises(InputError, match="a package already"):
        write_draft(tmp_path)
    assert manifest.read_text() == "mine"


def test_undeclared_ports_are_found_by_shape_and_not_by_name(tmp_path):
    inputs = ", int64[b, total] position_ids, int64[b, new] attention_mask"
    save(tmp_path / "model.onnx", layouts.decoder(ids="a", inputs=inputs))
    with pytest.raises(ModelError, match=r"needs `io\.kv_inputs`"):
        read_package(describe(tmp_path, model={}))
    with pytest.raises(ModelError, match=r"`io\.token_input`: is it a or attention_mask"):
        read_package(describe(tmp_path, model={"io": KV}))
    io = read_package(describe(tmp_path, model={"io": KV | {"token_input": "a"}})).io
    assert (io.mask, io.positions, io.logits) == ("position_ids", "attention_mask", "logits")


@pytest.mark.parametrize(
    "io",
    [
        {"cross_kv_inputs": ["cross"], "cross_kv_outputs": ["made"]},
        {"encoder_hidden_states_input": "cross"},
    ],
)
def test_what_a_decoder_attends_to_needs_no_edge(tmp_path, generate, io):
    nodes = "bias = ReduceSum<keepdims = 0>(cross)"
    save(tmp_path / "d.onnx", layouts.decoder(inputs=", float[n, 1] cross", nodes=nodes))
    save(tmp_path / "e.onnx", layouts.encoder("sound", "made"))
    models = {
        "e": {"filename": "e.onnx", "io": {"audio_features_input": "sound"}},
        "d": {"filename": "d.onnx", "io": KV | io},
    }
    strategy = {"kind": "autoregressive", "decoder": "d"}
    describe(tmp_path, pipeline={"models": models, "strategy": strategy})
    assert generate(tmp_path, [1], e__sound=[[1], [2]]) == digits([1], 4, bias=6)
    with pytest.raises(InputError, match="needs audio"):
        generate(tmp_path, [1])


def test_a_mistyped_key_is_named_with_the_nearest_known_one(tmp_path, caplog):
    save(tmp_path / "model.onnx", layouts.decoder())
    model = {"io": KV | {"logit_output": "logits", "kv_update": "append"}, "zzz": 1}
    read_package(describe(tmp_path, model=model, schema_version="v1"))
    assert [message.partition(": ")[2] for message in caplog.messages] == [
        "the unknown key 'model.io.logit_output' is ignored; did you mean 'logits_output'?",
        "the unknown key 'model.zzz' is ignored",
    ]


def test_a_mistyped_key_is_named_even_when_the_manifest_then_fails(tmp_path, caplog):
    stages = [{"strategy": {"kind": "autoregressive", "decodr": "d"}}]
    pipeline = {"models": {"d": {"filenme": "d.onnx"}}, "strategy": {"stages": stages}}
    with pytest.raises(ModelError, match="filename: Field required"):
        read_package(describe(tmp_path, pipeline=pipeline))
    assert "'pipeline.models.d.filenme' is ignored; did you mean 'filename'?" in caplog.text
    assert "'pipeline.strategy.stages.0.strategy.decodr'" in caplog.text


def test_converted_packages_get_no_warning(tiny_llama, tiny_vlm, caplog):
    read_package(tiny_llama)
    read_package(tiny_vlm)
    assert caplog.messages == []
