"""What both back ends promise, against a NumPy model that has no cache."""

import numpy as np
import pytest

from greenroom.kernels.draw import Draw, Penalties, Want, adjusted, draw, pick_of
from greenroom.kernels.plan import FULL, CacheGroup
from support.checkpoints import TOKEN_IDS
from support.seam import Sequence, open_decoder, step
from support.toy_decoder import VOCABULARY, Toy

TOKENS = np.random.default_rng(0).integers(0, VOCABULARY, 150).tolist()
OTHER_TOKENS = TOKENS[::-1]
CHUNKS = [3, 1, 1, 30, 1, 60, *[1] * 30]

ARRANGEMENTS = [
    Toy(),
    Toy(head_norms=True, skip_norms=True, position_ids=True),
    Toy(packed_qkv=True, biases=True),
    Toy(packed_qkv=True, head_norms=True, interleaved=True),
    Toy(biases=True, head_norms=True, skip_norms=True),
]
WINDOWS = [
    (Toy(graph_windows=(5, 40)), 40, 0),
    (Toy(graph_windows=(32, 1)), 32, 0),
    (Toy(graph_windows=(5, None), manifest_window=5), None, 0),
    (Toy(manifest_window=5), None, 0),
    (Toy(manifest_window=1, sinks=0), 1, 0),
    (Toy(manifest_window=20, sinks=4), 20, 4),
    (Toy(manifest_window=8, sinks=33, position_ids=True), 8, 33),
]
EVERY_CACHE = [
    *((backend, toy) for backend in ("native", "ort") for toy in (Toy(), WINDOWS[0][0])),
    *((backend, Toy(manifest_window=20, sinks=4)) for backend in ("native", "ort")),
    ("ort", Toy(concat_kv=True)),
    ("ort", Toy(concat_kv=True, manifest_window=20, sinks=4)),
]

both_backends = pytest.mark.parametrize("backend", ["native", "ort"])
every_cache = pytest.mark.parametrize(("backend", "toy"), EVERY_CACHE, ids=str)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4)


@both_backends
@pytest.mark.parametrize("toy", ARRANGEMENTS, ids=str)
def test_each_arrangement_of_a_layer(tmp_path, backend, toy):
    sequence = Sequence(open_decoder(toy.write(tmp_path), backend), toy.extras)
    assert_close(sequence.feed(TOKENS, CHUNKS), toy.logits(TOKENS))


@both_backends
@pytest.mark.parametrize(("toy", "window", "sinks"), WINDOWS, ids=str)
def test_windows_and_sinks_with_their_freed_pages_gone(tmp_path, backend, toy, window, sinks):
    decoder = open_decoder(toy.write(tmp_path), backend)
    widest = CacheGroup("window", window, sinks) if window else FULL
    own = {CacheGroup("window", size) if size else FULL for size in toy.graph_windows}
    assert set(decoder.blocks) == (
        own if backend == "native" and any(toy.graph_windows) else {widest}
    )
    assert_close(Sequence(decoder, toy.extras).feed(TOKENS, CHUNKS), toy.logits(TOKENS))


@every_cache
def test_sequences_in_one_step_keep_apart(tmp_path, backend, toy):
    decoder = open_decoder(toy.write(tmp_path), backend)
    first, second = (Sequence(decoder, toy.extras, number) for number in range(2))
    ours, theirs = toy.logits(TOKENS), toy.logits(OTHER_TOKENS)
    prefill = step(decoder, first.chunk(TOKENS[:70], 1), second.chunk(OTHER_TOKENS[:2]))
    assert_close(prefill, [ours[69], *theirs[:2]])
    for n in range(3):
        both = step(decoder, second.chunk([OTHER_TOKENS[2 + n]]), first.chunk([TOKENS[70 + n]]))
        assert_close(both, [theirs[2 + n], ours[70 + n]])


@every_cache
@pytest.mark.parametrize("kept", [3, 64, 99])
def test_a_chunk_can_take_the_place_of_the_last(tmp_path, backend, toy, kept):
    sequence, tail = Sequence(open_decoder(toy.write(tmp_path), backend), toy.extras), TOKENS[-9:]
    sequence.feed(TOKENS[: kept + 40], [kept // 2, kept - kept // 2])
    del sequence.tokens[kept:]
    assert_close(sequence.feed(tail, [1, 7]), toy.logits(TOKENS[:kept] + tail)[kept:])


@every_cache
def test_a_lanes_next_sequence_starts_afresh_in_used_pages(tmp_path, backend, toy):
    decoder = open_decoder(toy.write(tmp_path), backend)
    Sequence(decoder, toy.extras).feed(TOKENS[:50])
    again = Sequence(decoder, toy.extras).feed(OTHER_TOKENS[:9], [1, 7])
    assert_close(again, toy.logits(OTHER_TOKENS[:9]))


@every_cache
def test_a_sequence_can_start_from_the_pages_of_one_that_is_gone(tmp_path, backend, toy):
    decoder = open_decoder(toy.write(tmp_path), backend)
    first, second = (Sequence(decoder, toy.extras, number) for number in range(2))
    first.feed(TOKENS[:100], [50, 1, 1])
    decoder.release(0)
    for group, pages in second.pages.items():
        pages[:3] = first.pages[group][:3]
    second.tokens, tail = TOKENS[:96], OTHER_TOKENS[:9]
    assert_close(second.feed(tail, [7, 1]), toy.logits(TOKENS[:96] + tail)[96:])


@both_backends
def test_a_chunk_gets_only_the_logits_that_it_asks_for(tmp_path, backend):
    toy = Toy()
    decoder = open_decoder(toy.write(tmp_path), backend)
    sequence, expected = Sequence(decoder, toy.extras), toy.logits(TOKENS)
    assert step(decoder, sequence.chunk(TOKENS[:9], 0)).shape == (0, VOCABULARY)
    assert step(decoder, sequence.chunk(TOKENS[9:10], 0)).shape == (0, VOCABULARY)
    assert_close(step(decoder, sequence.chunk(TOKENS[10:15], 1)), expected[14:15])
    assert_close(step(decoder, sequence.chunk(TOKENS[15:], 20)), expected[-20:])


@both_backends
def test_each_wanted_row_is_picked_from_as_it_asks(tmp_path, backend):
    toy = Toy()
    decoder = open_decoder(toy.write(tmp_path), backend)
    plain, fussy = (Sequence(decoder, toy.extras, number) for number in range(2))
    expected = toy.logits(TOKENS).astype(np.float32)
    for start, end in [(0, 70), *((n, n + 1) for n in range(70, 80))]:
        wants = (
            Want(Draw(1.5, end)),
            Want(Draw(1, end, 9, 0.8), Penalties(2, 1, 1, 60), alternatives=3),
        )
        both = zip((plain, fussy), wants, strict=True)
        picks = decoder.step([s.chunk(TOKENS[start:end], 1, want) for s, want in both]).picks()
        last = expected[end - 1]
        for pick, want in zip(picks, wants, strict=True):
            token = draw(adjusted(last, want, TOKENS[:end], ()), want.draw)
            assert_close(pick, pick_of(last, want, token))


@both_backends
def test_an_image_placeholder_is_never_drawn(tiny_vlm, backend):
    decoder = open_decoder(tiny_vlm, backend)
    extras, drawn = {"inputs_embeds": np.ones((1, 1, 64), np.float32)}, set()
    for key, bias in enumerate(100 * np.eye(len(TOKEN_IDS), dtype=np.float32)):  # each in turn
        want = Want(Draw(1, key), bias=bias)
        chunk = Sequence(decoder, lambda _: extras).chunk([0], want=want)
        drawn.add(decoder.step([chunk]).picks()[0, 0])
    assert set(TOKEN_IDS.values()) - drawn == {TOKEN_IDS["<image>"]}
