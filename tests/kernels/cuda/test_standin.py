"""The stand-in catches what it claims to, and the real CuPy has what the stand-in offers."""

import inspect
import re

import numpy as np
import pytest

from greenroom.kernels.capture import CaptureError
from greenroom.kernels.cuda import abi
from greenroom.kernels.cuda.device import Device
from greenroom.kernels.cuda.source import Kernel
from standin import cupy as fake
from standin.chip import ChipError, HostChip

COMMON = Kernel.of("cumsum").source().partition('#line 3 "cumsum.cu"')[0]


class Bench:
    """Runs a line of CUDA in two warps, over 64 floats that start as zeros."""

    def __init__(self, standin, body="out.data[threadIdx.x] += amount;"):
        self.device = Device()
        self.floats = self.device.zeros((1, 64), np.float32)
        self.view = abi.View(data=self.floats.address)
        source = f"{COMMON}\nKERNEL(64) trial(View out, float amount) {{ {body} }}"
        self.kernel = standin.RawKernel(source, "trial")
        self.kernel.compile()

    def launch(self, *arguments):
        with self.device.launching():
            self.kernel((1,), (64,), arguments or (self.view, np.float32(1)))

    def read(self):
        result = np.empty((1, 64), np.float32)
        self.device.copy(result, self.floats)
        return result[0]


@pytest.mark.parametrize(
    ("body", "report"),
    [
        ("out.data[threadIdx.x + 1] = 0;", "heap-buffer-overflow"),
        (
            "__shared__ float s[63]; float *p = s; p[threadIdx.x] = 0; *out.data = *s;",
            "global-buffer",
        ),
        ("*out.data = reinterpret_cast<uint4 *>(out.data + 1)->x;", "misaligned"),
        ("if (threadIdx.x % 2) lane_sum(amount);", "a warp diverged"),
        ("if (threadIdx.x < 32) __syncthreads();", "a block diverged"),
    ],
)
def test_a_faulty_kernel_stops_the_chip(standin, body, report):
    bench = Bench(standin, body)
    bench.launch()
    with pytest.raises(ChipError, match=report):
        bench.read()


@pytest.mark.parametrize("barrier", ["__syncthreads();", ""])
def test_a_missing_barrier_shows_as_nan(standin, barrier):
    write = "__shared__ float s[64]; s[threadIdx.x] = 1;"
    bench = Bench(standin, write + barrier + "out.data[threadIdx.x] = s[63 - threadIdx.x];")
    for _ in range(2):
        bench.launch()
        assert np.isnan(bench.read()).sum() == (0 if barrier else 32)


@pytest.mark.parametrize(("pending", "arrived"), [(0, True), (1, False)])
def test_a_copy_to_shared_memory_arrives_only_when_it_is_awaited(standin, pending, arrived):
    own = "threadIdx.x"
    copy = f"__shared__ float s[64]; start_copy(s + {own}, out.data + {own}); commit_copies();"
    bench = Bench(standin, f"{copy} await_copies<{pending}>(); out.data[{own}] = s[{own}] + 1;")
    bench.launch()
    assert (bench.read() == 1).all() == arrived


def test_arguments_must_match_the_signature(standin):
    bench = Bench(standin)
    one = np.float32(1)
    for wrong in [(bench.view,), (bench.view, 1.0), (bench.view, np.int32(1)), (abi.Norm(), one)]:
        with pytest.raises(TypeError):
            bench.launch(*wrong)


def test_a_capture_runs_nothing_and_freezes_its_arguments(standin):
    bench, amount = Bench(standin), np.array([2], np.float32)
    replay = bench.device.capture(lambda: bench.kernel((1,), (64,), (bench.view, amount)))
    assert not bench.read().any()
    amount[0], bench.view["data"] = 100, 0
    replay()
    replay()
    assert (bench.read() == 4).all()


def test_a_graph_does_not_keep_its_memory_alive(standin):
    bench = Bench(standin)
    replay = bench.device.capture(bench.launch)
    bench.floats = None
    standin.free_bytes()
    replay()
    with pytest.raises(ChipError, match="heap-use-after-free"):
        bench.device.wait()


@pytest.mark.parametrize(
    ("action", "do"),
    [
        ("allocation", lambda bench: bench.device.empty((1, 1), np.float32)),
        ("upload", lambda bench: bench.device.copy(bench.floats, np.ones((1, 64), np.float32))),
        ("download", Bench.read),
        ("wait", lambda bench: bench.device.wait()),
        ("compilation", lambda bench: bench.kernel.compile()),
    ],
)
def test_what_a_capture_refuses(standin, action, do):
    bench = Bench(standin)
    with pytest.raises(CaptureError, match=f"{action} during a capture"):
        bench.device.capture(lambda: do(bench))
    bench.launch()
    assert (bench.read() == 1).all()


def test_pinned_memory_is_read_when_the_stream_gets_there(standin):
    bench = Bench(standin)
    pinned = bench.device.pinned_zeros((1, 64), np.float32)
    bench.device.copy(bench.floats, pinned)
    pinned[:] = 7
    assert (bench.read() == 7).all()


def real_parameters(function):
    """Cython puts a compiled function's signature on the first line of its docstring."""
    try:
        names = list(inspect.signature(function).parameters)
    except ValueError:
        listed = re.search(r"\((.*)\)", function.__doc__.splitlines()[0])[1]
        names = [part.split("=")[0].split()[-1] for part in listed.split(",") if part]
    return [name.lstrip("*") for name in names if name != "self"]


def test_the_real_cupy_has_the_same_names_and_parameters():
    cupy = pytest.importorskip("cupy")
    cuda, standin = cupy.cuda, fake.StandIn(HostChip())
    pairs = [
        (standin.RawKernel, cupy.RawKernel),
        (fake.RawKernel.__call__, cupy.RawKernel.__call__),
        (fake.RawKernel.compile, cupy.RawKernel.compile),
        (fake.Graph.launch, cuda.Graph.launch),
    ]
    for ours, theirs, names in [
        (standin.cuda, cuda, ["Memory", "Stream", "Event", "alloc_pinned_memory"]),
        (fake.Stream, cuda.Stream, ["synchronize", "begin_capture", "end_capture"]),
        (fake.Event, cuda.Event, ["record", "synchronize"]),
        (
            fake.Runtime,
            cuda.runtime,
            [n for n, f in vars(fake.Runtime).items() if n[0] != "_" and callable(f)],
        ),
    ]:
        pairs += [(getattr(ours, name), getattr(theirs, name)) for name in names]
    for ours, theirs in pairs:
        offered = real_parameters(ours)
        assert offered == real_parameters(theirs)[: len(offered)], theirs
    assert fake.Runtime.memcpyDefault == cuda.runtime.memcpyDefault
    assert issubclass(cuda.compiler.CompileException, Exception)
    assert hasattr(cupy.RawKernel, "max_dynamic_shared_size_bytes")
    for name in ("CUDA_R_32F", "CUDA_R_16F", "CUDA_R_16BF"):
        assert getattr(fake.Runtime, name) == getattr(cuda.runtime, name)


def test_the_real_cublas_binding_has_the_same_parameters_and_constants():
    cupy = pytest.importorskip("cupy")
    try:
        real = cupy.cuda.cublas
    except ImportError:
        pytest.skip("cuBLAS is not installed")
    for name, ours in vars(fake.Cublas).items():
        if name.startswith("CUBLAS_"):
            assert ours == getattr(real, name)
        elif not name.startswith("_"):
            assert real_parameters(ours) == real_parameters(getattr(real, name))
