// Stands in for the compiler's header, so that the x86 kernels build and run on any processor.
#define SIMDE_NO_NATIVE
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>

// SIMDe 0.7 lacks the 512-bit half-precision conversions: make each from two of 256 bits.
typedef union {
    simde__m512 whole;
    simde__m256 parts[2];
} split_floats;

typedef union {
    simde__m256i whole;
    simde__m128i parts[2];
} split_halves;

static inline simde__m512 widen_in_parts(split_halves h) {
    return (split_floats){.parts = {simde_mm256_cvtph_ps(h.parts[0]), simde_mm256_cvtph_ps(h.parts[1])}}.whole;
}

static inline simde__m256i narrow_in_parts(split_floats f) {
    return (split_halves){.parts = {simde_mm256_cvtps_ph(f.parts[0], 0), simde_mm256_cvtps_ph(f.parts[1], 0)}}.whole;
}

#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#define _mm512_cvtph_ps(h) widen_in_parts((split_halves){h})
#define _mm512_cvtps_ph(v, rounding) narrow_in_parts((split_floats){v})

// Its alias for this one has the wrong number of arguments.
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16

// Products fill the unrolled loops. Inlined, SIMDe's would take minutes to compile.
#define OUT_OF_LINE(type, name, intrinsic) \
    __attribute__((noinline, unused)) static type name(type a, type b, type c) { return simde##intrinsic(a, b, c); }

OUT_OF_LINE(simde__m512i, add_byte_products, _mm512_dpbusd_epi32)
OUT_OF_LINE(simde__m512i, add_word_products, _mm512_dpwssd_epi32)

#undef _mm512_dpbusd_epi32
#undef _mm512_dpwssd_epi32
#define _mm512_dpbusd_epi32 add_byte_products
#define _mm512_dpwssd_epi32 add_word_products

#if defined(GR_AMX)
#include "amx_registers.h"

// SIMDe lacks these two. The kernels reduce only towards minus infinity.
static inline simde__m512 fractions(simde__m512 x) {
    for (int i = 0; i < 16; i++) x[i] = isinf(x[i]) ? 0 : x[i] - floorf(x[i]);
    return x;
}

static inline void store_chosen_words(void *to, uint32_t mask, simde__m512i words) {
    for (int i = 0; i < 32; i++)
        if (mask >> i & 1) memcpy((char *)to + 2 * i, (char *)&words + 2 * i, 2);
}

#undef _mm512_reduce_ps
#undef _mm512_mask_storeu_epi16
#define _mm512_reduce_ps(x, rounding) fractions(x)
#define _mm512_mask_storeu_epi16 store_chosen_words
#endif
