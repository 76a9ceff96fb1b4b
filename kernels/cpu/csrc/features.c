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

#if defined(__linux__)
#include <sys/syscall.h>
#include <unistd.h>

// Linux keeps AMX's registers only for a process that has asked, and it may refuse.
static bool has_amx(void) {
    enum { BF16_TILES_AND_INT8 = 1 << 22 | 1 << 24 | 1 << 25, REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    unsigned eax, ebx, ecx, edx;
    return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (edx & BF16_TILES_AND_INT8) == BF16_TILES_AND_INT8 &&
           !syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA);
}
#else
static bool has_amx(void) { return false; }
#endif

// Names separated by spaces, fastest first.
EXPORT const char *gr_instruction_sets(void) {
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !has_f16c()) return "portable";
    if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
        !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl"))
        return "avx2 portable";
    if (!__builtin_cpu_supports("avx512vnni")) return "avx512 avx2 portable";
    if (!has_avx512_bf16()) return "avx512_vnni avx512 avx2 portable";
    if (has_amx()) return "amx avx512_vnni avx512_bf16 avx512 avx2 portable";
    // Intel's bfloat16 dot product is no faster than its two float32 multiply-adds.
    return __builtin_cpu_is("amd") ? "avx512_bf16 avx512_vnni avx512 avx2 portable"
                                   : "avx512_vnni avx512_bf16 avx512 avx2 portable";
}

#elif defined(__aarch64__)

#if defined(__linux__)
#include <sys/auxv.h>
static int has_dot_product(void) { return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0; }
#elif defined(__ARM_FEATURE_DOTPROD)  // as on every Apple processor
static int has_dot_product(void) { return 1; }
#else
static int has_dot_product(void) { return 0; }
#endif

EXPORT const char *gr_instruction_sets(void) { return has_dot_product() ? "neon_dot neon portable" : "neon portable"; }

#else

EXPORT const char *gr_instruction_sets(void) { return "portable"; }

#endif
