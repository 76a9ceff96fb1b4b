// Which builds of this library the processor and the OS can run. Ask the portable build.
#include "kernel.h"

#if defined(__x86_64__)

#include <cpuid.h>

static int has_f16c(void) {
    unsigned eax, ebx, ecx, edx;
    return __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
}

static int has_avx512_bf16(void) {
    unsigned eax, ebx, ecx, edx;
    return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & 1 << 5);
}

// Names separated by spaces, fastest first.
EXPORT const char *gr_instruction_sets(void) {
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !has_f16c()) return "portable";
    if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
        !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl"))
        return "avx2 portable";
    if (!has_avx512_bf16()) return "avx512 avx2 portable";
    // Intel's bfloat16 dot product is no faster than its two float32 multiply-adds.
    return __builtin_cpu_is("amd") ? "avx512_bf16 avx512 avx2 portable" : "avx512 avx512_bf16 avx2 portable";
}

#elif defined(__aarch64__)

EXPORT const char *gr_instruction_sets(void) { return "neon portable"; }

#else

EXPORT const char *gr_instruction_sets(void) { return "portable"; }

#endif
