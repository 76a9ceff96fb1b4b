"""How the C sources are compiled. `setup.py` reads this file by path, so it imports nothing."""

COMMON_FLAGS = ["-O3", "-std=gnu11", "-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden"]

_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
_AVX512 = [*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]

# One library for each instruction set: its architecture, its macros and its compiler flags.
BUILDS: dict[str, tuple[str | None, list[str], list[str]]] = {
    "portable": (None, [], []),
    "avx2": ("x86_64", ["-DGR_AVX2"], _AVX2),
    "avx512": ("x86_64", ["-DGR_AVX512"], _AVX512),
    "avx512_bf16": ("x86_64", ["-DGR_AVX512", "-DGR_BF16"], [*_AVX512, "-mavx512bf16"]),
    "neon": ("aarch64", ["-DGR_NEON"], []),
}
