"""What a step asks of CUDA, as the stand-in counts it."""

from dataclasses import replace

import pytest

from greenroom.kernels.cuda.target import CudaTarget
from greenroom.kernels.draw import Draw, Penalties, Want
from greenroom.kernels.plan import FULL
from greenroom.kernels.step import Extent
from greenroom.kernels.storage import Capacity
from greenroom.pipeline.backends.native.compile.weights.precision import at_precision
from greenroom.pipeline.backends.seams import Limits
from greenroom.pipeline.backends.sizing import GIB, count_blocks, gpu_budget, gpu_chunk
from greenroom.pipeline.errors import InputError
from support.toy_decoder import CONTEXT, Toy
from toy_on_cuda import greedy, lowered, on_cuda, requests, unchecked


@pytest.mark.parametrize(("routed", "lengths"), [(False, [30]), (True, [30, 5, 45])], ids=str)
def test_a_step_is_one_upload_one_graph_and_one_download(tmp_path, standin, routed, lengths):
    cuda, batch = on_cuda(tmp_path, routed=routed, toy=Toy()), requests(*lengths)
    for request in batch:
        cuda.prefill(request)
    # Five kernels a layer; the feed, cos and sin, the second tensor's product, two takes, the head,
    # the draw and its score; two look-ups. No step reaches a new page, which would be an upload.
    kernels = 2 * 5 + 9 + (0 if routed else 2 * 2)
    for _ in range(2):
        standin.counts.clear()
        cuda.step(batch)
        assert standin.counts == {
            "upload": 1,
            "graph launch": 1,
            "download": 1,
            "replayed kernel": kernels,
        }


def test_filters_penalties_and_logprobs_bring_no_logits_back(tmp_path, standin):
    cuda, [request] = unchecked(tmp_path), requests(5)
    cuda.prefill(request)
    want = Want(Draw(1, 7, top_k=20, top_p=0.9), Penalties(1.1), alternatives=5)
    standin.counts.clear()
    cuda.decoder.step([replace(request.chunk(5, 6), wants=[want])]).picks()
    assert (standin.counts["upload"], standin.counts["download"]) == (1, 1)


def test_a_step_is_submitted_before_the_last_has_run(tmp_path, standin):
    cuda, [request] = unchecked(tmp_path), requests(5)
    cuda.prefill(request)
    first, second = (cuda.decoder.step([request.chunk(at, at + 1)]) for at in (5, 6))
    assert any(stream._queue for stream in standin.streams)
    tokens = [*request.answer, *(int(outcome.picks()[0, 0]) for outcome in (first, second))]
    assert [tokens] == greedy([request], 3)


def test_the_pool_fills_the_budget_and_stays_inside_it(tmp_path, standin):
    budget = 2 << 20
    cuda = on_cuda(tmp_path, limits=Limits(CONTEXT, 24, memory=budget, batch=4))
    assert 0.98 * budget < sum(standin.allocations.values()) < 1.02 * budget
    assert cuda.generate(requests(30), 2) == greedy(requests(30), 2)


@pytest.mark.parametrize("precision", ["auto", "int8", "int4"])
def test_the_footprint_is_what_a_load_allocates(tmp_path, standin, precision):
    plan, target = at_precision(lowered(tmp_path).plan, precision), CudaTarget(exact=False)
    capacity = Capacity(24, 4, 4, CONTEXT, {FULL: 0})
    expected = target.footprint(plan, capacity) + 3 * target.block_bytes(plan, FULL)
    assert not standin.allocations
    executor = target.load(plan, replace(capacity, blocks={FULL: 3}))
    executor.capture(plan.ops, Extent(1, 1, 1))
    assert sum(standin.allocations.values()) == expected


def test_the_default_budget_leaves_room_for_an_encoder():
    assert gpu_budget(80, 100, memory=None, share=None) == 60
    assert gpu_budget(80, 100, memory=None, share=0.5) == 45
    assert gpu_budget(80, 100, memory=70, share=0.5) == 70
    assert gpu_budget(10, 100, memory=70, share=None) == 9


@pytest.mark.parametrize(
    ("processors", "gib", "rows"),
    [(132, 60, 2048), (188, 70, 2048), (108, 30, 1024), (132, 3, 512), (28, 9, 256), (4, 1, 256)],
)
def test_chunks_grow_with_the_card_and_the_budget(processors, gib, rows):
    assert gpu_chunk(processors, gib * GIB) == rows


def test_a_budget_that_is_too_small_is_refused_with_the_numbers():
    assert count_blocks(Limits(4096, 1, memory=3 * GIB), {FULL: GIB // 4}, 2 * GIB)[1] == {FULL: 4}
    with pytest.raises(InputError, match=r"needs 2 GiB, and 1\.25 GiB .* budget is 3 GiB"):
        count_blocks(Limits(4096, 1, pages=5, memory=3 * GIB), {FULL: GIB // 4}, 2 * GIB)
