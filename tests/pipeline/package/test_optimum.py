"""Exports by Optimum and for transformers.js."""

import pytest

from greenroom.pipeline.errors import InputError, ModelError
from greenroom.pipeline.package.reader import read_package
from support import layouts
from support.layouts import AUDIO, IMAGE, digits, save, save_json

SELF_KV = ("past_key_values.0.decoder.{}", "present.0.decoder.{}")
CROSS_PAST, CROSS_PRESENT = '"past_key_values.0.encoder.key"', '"present.0.encoder.key"'
CROSS = "float[b, 1, frames, 1]"
SOUND = {"encoder__input_features": [[[1], [2]]]}


@pytest.fixture
def export(tmp_path):
    text = {"hidden_size": 4, "num_attention_heads": 4, "max_position_embeddings": 96}
    config = {"text_config": text, "image_token_index": IMAGE, "audio_token_id": AUDIO}
    save_json(tmp_path / "config.json", config)
    return tmp_path


@pytest.fixture
def speech(export):
    graph = layouts.encoder("input_features", "last_hidden_state", shape="[b, frames, 1]")
    save(export / "encoder_model.onnx", graph)
    return export


@pytest.fixture
def multimodal(export):
    vision = layouts.encoder("pixel_values", "image_features", shape="[images, 2, 1]")
    save(export / "onnx/vision_encoder.onnx", vision)
    save(export / "onnx/audio_encoder.onnx", layouts.encoder("input_features", "audio_features"))
    save(export / "onnx/embed_tokens.onnx", layouts.embedding())
    save(export / "onnx/decoder_model_merged.onnx", layouts.decoder(ids=None))
    return export


def test_a_text_model(export, generate):
    inputs = ", int64[b, total] attention_mask, int64 num_logits_to_keep"
    save(export / "onnx/model.onnx", layouts.decoder(head="size", inputs=inputs))
    save_json(export / "generation_config.json", {"eos_token_id": 2, "top_p": 0.5})
    spec = read_package(export)
    assert (spec.context, spec.eos_tokens, spec.generation["top_p"]) == (96, (2,), 0.5)
    assert (spec.io.mask, spec.io.logits_to_keep) == ("attention_mask", "num_logits_to_keep")
    assert generate(export, [3, 4]) == digits([3, 4], 4)


def test_a_merged_encoder_decoder(speech, generate):
    graph = layouts.decoder(
        *SELF_KV,
        inputs=f""", float[b, frames, 1] encoder_hidden_states, {CROSS} {CROSS_PAST},
            bool[1] use_cache_branch""",
        outputs=f", {CROSS} {CROSS_PRESENT}",
        nodes=f"""bias, {CROSS_PRESENT} = If(use_cache_branch) <
            then_branch = later() => (float kept, float[?, ?, ?, ?] junk) {{
                kept = ReduceSum<keepdims = 0>({CROSS_PAST}) junk = Neg({CROSS_PAST}) }},
            else_branch = first() => (float fresh, float[?, ?, ?, ?] made) {{
                made = Unsqueeze(encoder_hidden_states, ones)
                fresh = ReduceSum<keepdims = 0>(made) }}>""",
    )
    save(speech / "decoder_model_merged.onnx", graph)
    assert generate(speech, [1], **SOUND) == digits([1], 4, bias=6)


def test_an_unmerged_encoder_decoder(speech, generate):
    first = f"""(int64[b, new] input_ids, float[b, frames, 1] encoder_hidden_states)
        => ({CROSS} {CROSS_PRESENT}) <int64[1] ones = {{1}}>
        {{ {CROSS_PRESENT} = Unsqueeze(encoder_hidden_states, ones) }}"""
    nodes = f"bias = ReduceSum<keepdims = 0>({CROSS_PAST})"
    later = layouts.decoder(*SELF_KV, inputs=f", {CROSS} {CROSS_PAST}", nodes=nodes)
    save(speech / "decoder_model.onnx", first)
    save(speech / "decoder_with_past_model.onnx", later)
    assert generate(speech, [1], **SOUND) == digits([1], 4, bias=6)
    with pytest.raises(InputError, match="needs audio"):
        generate(speech, [1])


def test_features_are_written_over_their_placeholders(multimodal, generate):
    pixels = {"vision_encoder__pixel_values": [[[2], [4]]]}
    sound = {"audio_encoder__input_features": [[3]]}
    both = generate(multimodal, [IMAGE, IMAGE, 1, AUDIO], **pixels, **sound)
    assert both == digits([4, 8, 1, 6], 4)
    assert generate(multimodal, [AUDIO, 1], **sound) == digits([6, 1], 4)
    assert generate(multimodal, [7]) == digits([7], 4)
    with pytest.raises(InputError, match="3 image placeholders for 2 rows"):
        generate(multimodal, [IMAGE] * 3, **pixels)


def test_reading_writes_nothing_into_the_export(multimodal, greenroom_home):
    before = set(multimodal.rglob("*"))
    assert read_package(multimodal).components["splice"].path.is_relative_to(greenroom_home)
    assert set(multimodal.rglob("*")) == before


@pytest.mark.parametrize(
    ("variant", "decoder", "embedding"),
    [(None, "_fp16", ""), ("q4", "_q4", "_q4"), ("q8", "_quantized", "")],
)
def test_variants(export, variant, decoder, embedding):
    for suffix in ("_q4", "_quantized", "_fp16"):
        save(export / f"onnx/decoder_model_merged{suffix}.onnx", layouts.decoder(ids=None))
    for suffix in ("", "_q4"):
        save(export / f"onnx/embed_tokens{suffix}.onnx", layouts.embedding())
    chosen = [path.stem for path in read_package(export, variant).files]
    assert chosen == [f"decoder_model_merged{decoder}", f"embed_tokens{embedding}"]
    with pytest.raises(InputError, match=r"no variant 'fp32'; there are: fp16, q8, q4$"):
        read_package(export, "fp32")


def test_other_layouts_have_no_variants(tiny_llama):
    with pytest.raises(InputError, match="comes in one form only"):
        read_package(tiny_llama, "q4")


def test_an_encoder_of_text_is_refused(export):
    save(export / "encoder_model.onnx", layouts.embedding())
    save(export / "decoder_model_merged.onnx", layouts.decoder())
    with pytest.raises(ModelError, match="an encoder of text is not supported"):
        read_package(export)


def test_a_decoder_of_one_token_a_call_is_refused(export):
    save(export / "model.onnx", layouts.decoder().replace("int64[b, new]", "int64[b, 1]"))
    with pytest.raises(ModelError, match="takes one token a call"):
        read_package(export)


def test_features_need_a_placeholder_and_an_embedding(multimodal):
    (multimodal / "onnx/embed_tokens.onnx").unlink()
    with pytest.raises(ModelError, match=r"needs an embed_tokens\.onnx"):
        read_package(multimodal)
    save_json(multimodal / "config.json", {})
    with pytest.raises(ModelError, match="no image_token_id"):
        read_package(multimodal)
