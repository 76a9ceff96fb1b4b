"""How the C sources are compiled. `setup.py` reads this file by path, so it imports nothing."""

COMMON_FLAGS = ["-O3", "-std=gnu11", "-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden"]

_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
_AVX512 = [*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
_VNNI = [*_AVX512, "-mavx512vnni"]
_AMX = [*_VNNI, "-mavx512bf16", "-mamx-tile", "-mamx-int8", "-mamx-bf16"]  # GCC 11, Clang 12

# One library for each instruction set: its architecture, its macros and its compiler flags.
BUILDS: dict[str, tuple[str | None, list[str], list[str]]] = {
    "portable": (None, [], []),
    "avx2": ("x86_64", ["-DGR_AVX2"], _AVX2),
    "avx512": ("x86_64", ["-DGR_AVX512"], _AVX512),
    "avx512_vnni": ("x86_64", ["-DGR_AVX512", "-DGR_VNNI"], _VNNI),
    "avx512_bf16": ("x86_64", ["-DGR_AVX512", "-DGR_VNNI", "-DGR_BF16"], [*_VNNI, "-mavx512bf16"]),
    "amx": ("x86_64", ["-DGR_AVX512", "-DGR_VNNI", "-DGR_AMX"], _AMX),
    "neon": ("aarch64", ["-DGR_NEON"], []),
    "neon_dot": ("aarch64", ["-DGR_NEON", "-DGR_NEON_DOT"], ["-march=armv8.2-a+dotprod"]),
}
