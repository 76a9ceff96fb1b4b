"""The back ends against a plain ONNX Runtime loop over separate state."""

import numpy as np
import pytest

from greenroom.kernels.reference.target import ReferenceTarget
from greenroom.pipeline.backends import select
from greenroom.pipeline.backends.native.compile.decoder import lower_decoder
from greenroom.pipeline.backends.native.run.decoder import NativeDecoder
from greenroom.pipeline.backends.seams import Limits
from greenroom.pipeline.package.reader import read_package
from support import plain_ort
from support.checkpoints import TOKEN_IDS
from support.seam import Sequence, engine_options, open_decoder, step
from support.toy_decoder import EXTRA, Toy

IMAGE = TOKEN_IDS["<image>"]
PROMPT = list(b"A prompt that is longer than one page of keys.")


@pytest.mark.parametrize("toy", [Toy(concat_kv=True), Toy()], ids=["Concat", "GroupQueryAttention"])
def test_ort_gives_bit_equal_logits_with_a_routed_extra_input(tmp_path, toy):
    decoder = open_decoder(toy.write(tmp_path), "ort")
    plain, random = plain_ort.Decoder(tmp_path / "decoder.onnx"), np.random.default_rng(0)

    def extras(tokens):  # no function of the tokens, so only routing can supply it
        return toy.extras(tokens) | {"extra": random.random((1, len(tokens), EXTRA), np.float32)}

    sequence = Sequence(decoder, extras)
    for tokens in ([3, 7, 11], [5], [5]):
        chunk = sequence.chunk(tokens)
        assert step(decoder, chunk).tobytes() == plain.step(**chunk.extras).tobytes()


@pytest.mark.parametrize(("precision", "tolerance"), [("f32", 1e-4), ("auto", 0.25)])
def test_native_logits(tiny_llama, precision, tolerance):
    sequence = Sequence(open_decoder(tiny_llama, "native", precision=precision, threads=2))
    expected = plain_ort.Model(tiny_llama).step(PROMPT)
    np.testing.assert_allclose(sequence.feed(PROMPT, [30, 1, 1, 1]), expected, 0, tolerance)


def test_fewer_bits_cost_more_accuracy_but_keep_the_model(tiny_llama):
    expected = plain_ort.Model(tiny_llama).step(PROMPT)

    def error(precision):
        logits = Sequence(open_decoder(tiny_llama, "native", precision=precision)).feed(
            PROMPT, [30]
        )
        return np.linalg.norm(logits - expected) / np.linalg.norm(expected)

    assert error("f32") < error("int8") / 100 < 0.05 / 100
    assert 4 * error("int8") < error("int4") < 0.5


def test_ort_says_that_it_does_not_quantise(tiny_llama, caplog):
    open_decoder(tiny_llama, "ort", precision="int4")
    assert "int4 does not apply" in caplog.text


def generate(decoder, prompt_extras, prompt, count):
    """Greedy tokens, the logits behind them, and how many steps were replays."""
    sequence = Sequence(decoder)
    chunk, tokens, logits, replays = sequence.chunk(prompt, 1), [], [], 0
    chunk.extras = prompt_extras
    while len(tokens) < count:
        outcome = decoder.step([chunk])
        replays += outcome.was_captured
        logits.append(decoder.logits())
        tokens.append(int(outcome.picks()[0, 0]))
        chunk = sequence.chunk(tokens[-1:])
    return tokens, np.concatenate(logits), replays


def test_capture_changes_no_bit_and_replays_every_step(tiny_llama):
    on, off = (
        generate(open_decoder(tiny_llama, "native", capture=capture), {}, PROMPT, 24)
        for capture in (True, False)
    )
    assert on[0] == off[0] == plain_ort.greedy(tiny_llama, PROMPT, 24)
    assert on[1].tobytes() == off[1].tobytes()
    assert (on[2], off[2]) == (24, 0)


def test_a_replay_sees_fresh_routed_tensors(tmp_path):
    toy = Toy()
    decoder = open_decoder(toy.write(tmp_path), "native", route_steps=True)
    sequence, plain = Sequence(decoder, toy.extras), plain_ort.Decoder(tmp_path / "decoder.onnx")
    for token in (3, 7, 11):
        assert decoder.step([sequence.chunk([token])]).was_captured
        expected = plain.step(**toy.extras([token]))
        np.testing.assert_allclose(decoder.logits(), expected, 0, 1e-4)


def on_numpy(folder):
    lowered = lower_decoder(read_package(folder), with_embedding=True)
    return NativeDecoder(lowered, ReferenceTarget(), Limits(256, 64, pages=8), capture=True)


def test_the_numpy_target_runs_a_whole_model(tiny_llama):
    tokens, _, _ = generate(on_numpy(tiny_llama), {}, PROMPT, 12)
    assert tokens == plain_ort.greedy(tiny_llama, PROMPT, 12)


@pytest.mark.parametrize("target", ["cpu", "numpy"])
def test_the_decoder_embeds_its_own_tokens_after_a_picture(tiny_vlm, target):
    decoder = on_numpy(tiny_vlm) if target == "numpy" else open_decoder(tiny_vlm, "native")
    pixels = np.random.default_rng(0).uniform(-1, 1, (1, 3, 32, 32)).astype(np.float32)
    prompt = [*b"See ", *[IMAGE] * 4, *b"?"]
    vision, embedding = (
        plain_ort.open_session(tiny_vlm / f"{name}.onnx")
        for name in ("vision_encoder", "embedding")
    )
    [features] = vision.run(None, {"pixel_values": pixels})
    [embeds] = embedding.run(None, {"input_ids": [prompt], "image_features": features})
    assert decoder.embeds_tokens
    tokens, _, _ = generate(decoder, {"inputs_embeds": embeds}, prompt, 12)
    assert tokens == plain_ort.greedy(tiny_vlm, prompt, 12, {"vision_encoder.pixel_values": pixels})


@pytest.mark.parametrize("backend", ["native", "ort"])
def test_the_embedding_is_bit_equal(tiny_vlm, backend):
    spec = read_package(tiny_vlm)
    options = engine_options(backend, precision="auto")
    session = select.open_session(spec, spec.components["embedding"], options).component
    plain, random = plain_ort.open_session(tiny_vlm / "embedding.onnx"), np.random.default_rng(0)
    assert session.engine.backend == backend
    prompts = [[5], [IMAGE], [5, IMAGE, IMAGE, 6, IMAGE], [*[IMAGE, 7] * 300], list(range(99)), [6]]
    for prompt in prompts:
        features = random.standard_normal((prompt.count(IMAGE), 64), np.float32)
        feeds = {"input_ids": np.array([prompt]), "image_features": features}
        [expected], actual = plain.run(None, feeds), session.run(feeds)["inputs_embeds"]
        assert (actual.shape, actual.tobytes()) == (expected.shape, expected.tobytes())
