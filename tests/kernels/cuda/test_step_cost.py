"""What a step asks of CUDA, as the stand-in counts it."""

from dataclasses import replace

import numpy as np
import pytest

from greenroom.kernels.cuda.target import CudaTarget
from greenroom.kernels.executor import Capacity
from greenroom.pipeline.backends.native.compile.precision import at_precision
from greenroom.pipeline.backends.seams import Limits
from greenroom.pipeline.backends.sizing import GIB, count_pages, gpu_budget
from greenroom.pipeline.errors import InputError
from support.toy_decoder import CONTEXT, Toy
from toy_on_cuda import greedy, lowered, on_cuda, requests


@pytest.mark.parametrize("routed", [False, True])
@pytest.mark.parametrize("lengths", [[30], [30, 5, 45]], ids=str)
def test_a_step_is_one_upload_one_graph_and_one_download(tmp_path, standin, routed, lengths):
    cuda, batch = on_cuda(tmp_path, routed=routed, toy=Toy()), requests(*lengths)
    for request in batch:
        cuda.prefill(request)
    # Five kernels a layer; the second tensor's product, the head and the draw; two look-ups.
    kernels = 2 * 5 + 3 + (0 if routed else 2 * 2)
    for _ in range(4):
        standin.counts.clear()
        cuda.step(batch)
        assert standin.counts == {
            "upload": 1,
            "graph launch": 1,
            "download": 1,
            "replayed kernel": kernels,
        }


def test_logits_come_back_only_for_the_rows_that_need_them(tmp_path, standin):
    cuda, batch = on_cuda(tmp_path, exact=True), requests(1, 1, 1)
    cuda.decoder.step([request.chunk(0, 1) for request in batch])
    standin.counts.clear()
    tokens = cuda.decoder.sample([None, np.argmax, None])
    assert [[token] for token in tokens] == greedy(batch, 1)
    assert standin.counts == {"download": 2}


def test_the_pool_fills_the_budget_and_stays_inside_it(tmp_path, standin):
    budget = 2 << 20
    cuda = on_cuda(tmp_path, limits=Limits(CONTEXT, 24, memory=budget, batch=4))
    assert 0.98 * budget < sum(standin.allocations.values()) < 1.02 * budget
    assert cuda.generate(requests(30), 2) == greedy(requests(30), 2)


@pytest.mark.parametrize("precision", ["auto", "int8", "int4"])
def test_the_footprint_is_what_a_load_allocates(tmp_path, standin, precision):
    plan, target = at_precision(lowered(tmp_path).plan, precision), CudaTarget(exact=False)
    capacity = Capacity(24, 4, 0, CONTEXT)
    expected = target.footprint(plan, capacity) + 3 * target.page_bytes(plan)
    assert not standin.allocations
    executor = target.load(plan, replace(capacity, pages=3))
    executor.capture(plan.ops, 1)
    assert sum(standin.allocations.values()) == expected


def test_the_default_budget_leaves_room_for_an_encoder():
    assert gpu_budget(80, 100, memory=None, share=None) == 60
    assert gpu_budget(80, 100, memory=None, share=0.5) == 45
    assert gpu_budget(80, 100, memory=70, share=0.5) == 70
    assert gpu_budget(10, 100, memory=70, share=None) == 9


def test_a_budget_that_is_too_small_is_refused_with_the_numbers():
    assert count_pages(Limits(4096, 1, memory=3 * GIB), GIB // 4, 2 * GIB) == 4
    with pytest.raises(InputError, match=r"needs 2 GiB, and 1\.25 GiB .* budget is 3 GiB"):
        count_pages(Limits(4096, 1, pages=5, memory=3 * GIB), GIB // 4, 2 * GIB)
