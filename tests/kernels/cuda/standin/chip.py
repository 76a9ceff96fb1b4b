"""The emulated GPU's process, and the compiler of its kernels.

It is a process of its own so that it can run under AddressSanitizer, and so that the host code
cannot touch device memory by mistake.
"""

import ctypes
import hashlib
import os
import struct
import subprocess
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
BUILDS = HERE.parents[3] / "build" / "emulated"
_ALLOCATE, _FREE, _WRITE, _READ, _LOAD, _LAUNCH = range(6)

_COMMON = ["-std=c++17", "-fno-exceptions", "-w", f"-I{HERE}"]
_SANITIZERS = "-fsanitize=address,alignment,bounds,signed-integer-overflow,integer-divide-by-zero"
_KERNEL_FLAGS = [
    *("-Og", "-g1", "-shared", "-fPIC", "-include", "dialect.h"),
    *("-pipe", "-nostdlib"),  # the chip has the libraries, which take long to link
    *(_SANITIZERS, "-fno-sanitize-recover=all", "-fsanitize-sections=shared_memory"),
    # Local arrays are left to `bounds`, which saves a third of the time to compile and to run.
    *("--param=asan-stack=0", "-fno-sanitize-address-use-after-scope"),
]
# The scheduler jumps between stacks, so it links the sanitizers without being instrumented.
_CHIP_FLAGS = ["-O2", "-rdynamic", "-Wl,--no-as-needed", "-lasan", "-lubsan", "-ldl"]


class CompileError(Exception):
    pass


class ChipError(RuntimeError):
    """The chip has stopped for good, as a CUDA context does after an illegal access."""


def _build(source, flags):
    """Kept between runs, under a hash of all that goes in."""
    headers = [path.read_text() for path in sorted(HERE.glob("*.h"))]
    recipe = repr((source, flags, _COMMON, headers, os.uname().machine))
    path = BUILDS / hashlib.sha256(recipe.encode()).hexdigest()[:24]
    if not path.exists():
        BUILDS.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}")
        command = ["g++", *_COMMON, "-xc++", "-", "-o", partial, *flags]
        result = subprocess.run(command, input=source, text=True, capture_output=True)
        if result.returncode:
            raise CompileError(result.stderr)
        partial.replace(path)
    return path


class Chip:
    def __init__(self):
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115  (`close` closes it)
        self._process = subprocess.Popen(
            [_build((HERE / "chip.cpp").read_text(), _CHIP_FLAGS)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env={"ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0"},
        )
        self._entries = {}

    @property
    def is_running(self):
        return self._process.poll() is None

    def close(self):
        self._process.kill()
        self._process.communicate()
        self._log.close()

    def allocate(self, size):
        return self._ask(_ALLOCATE, 0, size)[0]

    def free(self, address):
        self._ask(_FREE, address, 0)

    def write(self, address, data):
        self._ask(_WRITE, address, len(data), data)

    def read(self, address, size):
        return self._ask(_READ, address, size, expect=size)[1]

    def load(self, source, name):
        if (source, name) not in self._entries:
            path = bytes(_build(f"{source}\nENTRY({name})\n", _KERNEL_FLAGS))
            self._entries[source, name] = self._ask(_LOAD, 0, len(path), path)[0]
        return self._entries[source, name]

    def launch(self, entry, grid, block, arguments):
        self._ask(_LAUNCH, entry, len(arguments), struct.pack("6I", *grid, *block) + arguments)

    def _ask(self, verb, address, size, payload=b"", expect=0):
        answer = b""
        if self.is_running:
            self._process.stdin.write(struct.pack("3Q", verb, address, size) + payload)
            self._process.stdin.flush()
            answer = self._process.stdout.read(expect + 8)
        if len(answer) < expect + 8:
            self._process.wait()
            self._log.seek(0)
            raise ChipError(self._log.read(3000))
        return struct.unpack("Q", answer[expect:])[0], answer[:expect]


class HostChip:
    """Device memory in this process, where ONNX Runtime's CPU provider can use it. No kernels."""

    is_running = True

    def __init__(self):
        self._buffers = {}

    def allocate(self, size):
        buffer = ctypes.create_string_buffer(b"\xff" * size, size)
        self._buffers[ctypes.addressof(buffer)] = buffer
        return ctypes.addressof(buffer)

    def free(self, address):
        del self._buffers[address]

    def write(self, address, data):
        ctypes.memmove(address, data, len(data))

    def read(self, address, size):
        return ctypes.string_at(address, size)
