"""Recurrent state, several axes of positions, cross-KV and no KV at all, on toy graphs."""

import numpy as np
import pytest

import greenroom
from greenroom.pipeline.backends.select import open_decoder
from greenroom.pipeline.options import EngineOptions
from greenroom.pipeline.package.reader import read_package
from support import toy_graphs
from support.pipelines import stats, together
from support.plain_ort import open_session
from support.seam import Sequence, step
from support.toy_graphs import PLACEHOLDER, answer


def load(folder, **options):
    return greenroom.load(folder, in_process=True, device="cpu", **options)


def hybrid_cases():
    """A picture of h x w tokens takes max(h, w) positions, so what follows it lags its index."""
    for height, width in [(0, 0), (2, 3), (4, 2)]:
        prompt = [*range(1, 36), *[PLACEHOLDER] * (height * width), 5]
        lag = height * width - max(height, width)
        grids = {"vision_encoder.image_grid_thw": [[1, 2 * height, 2 * width]]} if height else None
        expected = answer(prompt, 70, lambda ids, lag=lag: 2 * sum(ids) + 11 * (len(ids) - 1 - lag))
        yield {"input_ids": prompt, "tensors": grids, "max_tokens": 70}, expected


@pytest.mark.parametrize(
    "options", [{}, {"prefill_chunk": 3}, {"route_steps": True}, {"kv_pages": 6}], ids=str
)
async def test_each_request_keeps_its_own_state_and_position_offset(tmp_path, options):
    requests, expected = zip(*hybrid_cases(), strict=True)
    with load(toy_graphs.hybrid(tmp_path / "p"), **options) as pipe:
        for _ in ("first", "again"):
            results = await together(pipe, requests)
            assert [result.tokens for result in results] == list(expected)
        assert bool(stats(pipe)["preemptions"]) == ("kv_pages" in options)
        assert results[0].cached_tokens == 32 or "kv_pages" in options


def test_a_pictures_tokens_have_their_row_and_column(tmp_path):
    prompt, grids = [1, *[PLACEHOLDER] * 6], {"vision_encoder.image_grid_thw": [[1, 4, 6]]}
    with load(toy_graphs.hybrid(tmp_path / "p")) as pipe:
        [token] = pipe.generate(input_ids=prompt, tensors=grids, max_tokens=1).tokens
    assert token == (2 * sum(prompt) + 1 + 3 * (1 + 1) + 7 * (1 + 2)) % PLACEHOLDER


def test_the_seam_gives_a_plain_loops_bits_with_state_and_axes(tmp_path):
    folder = toy_graphs.hybrid(tmp_path / "p")
    decoder = open_decoder(read_package(folder), EngineOptions(device="cpu")).component
    session, start = open_session(folder / "decoder.onnx"), 0
    past, state = np.zeros((1, 1, 0, 1), "f4"), np.zeros((1, 1), "i8")
    sequence = Sequence(decoder, lambda tokens: {"ids": np.array([tokens])})
    for tokens in ([1, 2, 3], [6], [15]):
        ids, positions = np.array([tokens]), np.tile(start + np.arange(len(tokens)), (3, 1, 1))
        feeds = {"ids": ids, "position_ids": positions, "past": past, "state": state}
        logits, past, state = session.run(None, feeds)
        assert step(decoder, sequence.chunk(tokens)).tobytes() == logits.tobytes()
        start += len(tokens)


@pytest.mark.parametrize("tokens_a_call", ["any", 1])
async def test_each_request_attends_to_its_own_sound(tmp_path, tokens_a_call):
    def hearing(first):
        tensors = {"encoder.sound": [[first, 40.0, 2.0]], "encoder.is_real": [[True, False, True]]}
        return {"input_ids": prompt, "tensors": tensors, "max_tokens": 9}

    prompt = list(range(40))
    with load(toy_graphs.cross_attending(tmp_path / "p", tokens_a_call)) as pipe:
        results = [*await together(pipe, [hearing(1), hearing(5)]), pipe.generate(**hearing(1))]
        with pytest.raises(greenroom.InputError, match="needs audio"):
            pipe.generate(input_ids=prompt)
    expected = [answer(prompt, 9, lambda ids, heard=h: sum(ids) + heard) for h in (3, 7, 3)]
    assert [result.tokens for result in results] == expected
    assert results[2].cached_tokens == 32


def test_a_decoder_without_kv_sees_the_whole_sequence_each_step(tmp_path):
    prompt = list(range(40))
    with load(toy_graphs.forgetful(tmp_path / "p"), prefill_chunk=7) as pipe:
        results = [pipe.generate(input_ids=prompt, max_tokens=6).tokens for _ in range(2)]
    assert results == [answer(prompt, 6, sum)] * 2


def test_a_declined_decoder_says_why_once(tmp_path, caplog):
    load(toy_graphs.forgetful(tmp_path / "p")).close()
    [warning] = [r.getMessage() for r in caplog.records if r.name.startswith("greenroom")]
    assert warning.startswith("decoder runs on ort: node 'winner' (Mod)")
