"""Where an answer's tokens end, however its steps went, against plain ONNX Runtime and NumPy."""

import numpy as np
import pytest

from greenroom.pipeline.backends.select import open_decoder
from greenroom.pipeline.decode.aligner import cheapest_path
from greenroom.pipeline.decode.loop import DecodeLoop
from support.alignment import add_job, aligned_whisper, ends_of, plain_ends, plain_path
from support.seam import engine_options


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    return aligned_whisper(tmp_path_factory.mktemp("aligned"), max_target_positions=64)


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (9, 1), (7, 30), (30, 7)], ids=str)
def test_the_path_is_the_cheapest(shape):
    for costs in np.random.default_rng(0).normal(size=(10, *shape)):
        assert cheapest_path(costs) == plain_path(costs)


@pytest.mark.parametrize("backend", ["native", "ort"])
def test_answers_that_share_steps_or_are_taken_up_again(spec, backend):
    decoder = open_decoder(spec, engine_options(backend, prefill_chunk=8)).component
    loop = DecodeLoop(decoder, None, share_prefixes=True)
    jobs = [add_job(loop, spec, number, count) for number, count in enumerate([45, 12, 4])]
    while loop.turn():
        pass
    jobs.append(add_job(loop, spec, 0, 45, jobs[0].sequence.tokens[3:-5]))  # its pages are cached
    while loop.turn():
        pass
    assert [ends_of(job) for job in jobs] == [plain_ends(spec, job) for job in jobs]


@pytest.mark.parametrize(
    ("heads", "config", "why"),
    [
        (None, {}, "no valid `alignment_heads`"),
        ([[10, 1]], {}, "head 1 of layer 10, which it does not have"),
        ([[0, 1]], {"median_filter_width": 4}, "no valid `median_filter_width`"),
    ],
)
def test_a_package_without_usable_heads_opens_and_says_why(tmp_path, heads, config, why):
    assert why in aligned_whisper(tmp_path, heads, **config).io.alignment
