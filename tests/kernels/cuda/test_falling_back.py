"""A wrong kernel declines the native back end, and a bad capture leaves the eager path."""

import pytest

from greenroom.pipeline.backends.seams import DeclinedError
from standin import cupy
from toy_on_cuda import greedy, on_cuda, requests

# What to replace in the kernels' source, with what, and the reason that must be given.
BREAKAGES = {
    "rotation": ("is_second ? sin : -sin", "is_second ? -sin : -sin", "in prefill, Attend was off"),
    "one-row product": ("[w][2 * lane + 1]", "[w][2 * lane]", "Linear was off the reference by"),
    "decode's new key": ("split == splits - 1", "split == splits", "a step of 1, Attend was off"),
    "noise": ("-logf(-log1pf", "logf(-log1pf", "Sample made another choice"),
    "syntax": ("return all;", "return all", "NVRTC cannot compile attend"),
}


@pytest.mark.parametrize(("old", "new", "reason"), BREAKAGES.values(), ids=BREAKAGES)
def test_a_broken_kernel_is_declined_at_load(tmp_path, standin, old, new, reason):
    standin.edit_source = lambda source: source.replace(old, new)
    with pytest.raises(DeclinedError, match=reason):
        on_cuda(tmp_path)


def test_a_card_that_is_full_is_declined(tmp_path, standin):
    standin.properties["totalGlobalMem"] = 100_000
    with pytest.raises(DeclinedError, match=r"the CUDA target failed: .*out of memory"):
        on_cuda(tmp_path)


def assert_runs_eagerly(cuda, reason, log):
    assert reason in cuda.decoder.why_eager
    assert reason in log.text
    assert cuda.generate(requests(30, 5), 4) == greedy(requests(30, 5), 4)
    assert (cuda.captured_steps, cuda.eager_steps) == (0, 3)


def test_a_failed_capture_leaves_the_eager_path(tmp_path, standin, monkeypatch, caplog):
    launch = cupy.RawKernel.__call__

    def launch_and_wait(*arguments):
        launch(*arguments)
        standin.cuda.runtime.deviceSynchronize()

    monkeypatch.setattr(cupy.RawKernel, "__call__", launch_and_wait)
    assert_runs_eagerly(on_cuda(tmp_path), "wait during a capture", caplog)


@pytest.mark.parametrize("dropped", [0, 4, -1], ids=["embedding", "layer", "draw"])
def test_a_replay_that_differs_leaves_the_eager_path(
    tmp_path, standin, monkeypatch, caplog, dropped
):
    end_capture = cupy.Stream.end_capture

    def lose_a_launch(stream):
        graph = end_capture(stream)
        del graph.launches[dropped]
        return graph

    monkeypatch.setattr(cupy.Stream, "end_capture", lose_a_launch)
    assert_runs_eagerly(on_cuda(tmp_path), "differed from an eager one", caplog)
