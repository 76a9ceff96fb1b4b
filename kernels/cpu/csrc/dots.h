// Integer dot products. Each adds, to every 32-bit lane of `sums`, the products within that lane.
//
//   dot_words   two signed words by two signed words
//   dot_bytes   four codes below 16 (any bytes with GR_VNNI or GR_NEON_DOT) by four signed bytes. It may
//               keep two 16-bit sums in a lane, which eight calls cannot overflow; byte_sums ends them.
#pragma once

#include "simd.h"

typedef int16_t wvec __attribute__((vector_size(4 * LANES)));
typedef uint16_t uwvec __attribute__((vector_size(4 * LANES)));

#if defined(GR_NEON_DOT)
enum { SIGNED_CODES = true };
#else
enum { SIGNED_CODES = false };
#endif

INLINE ivec add_words(ivec a, ivec b) { return (ivec)((uwvec)a + (uwvec)b); }  // unsigned, so they may wrap

#if defined(GR_VNNI)

INLINE ivec dot_words(ivec sums, ivec a, ivec b) { return (ivec)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)a, (__m512i)b); }
INLINE ivec dot_bytes(ivec sums, ivec codes, ivec x) { return (ivec)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)codes, (__m512i)x); }
INLINE ivec byte_sums(ivec sums) { return sums; }

#elif defined(GR_AVX512)

INLINE ivec dot_words(ivec sums, ivec a, ivec b) { return sums + (ivec)_mm512_madd_epi16((__m512i)a, (__m512i)b); }
INLINE ivec dot_bytes(ivec sums, ivec codes, ivec x) { return add_words(sums, (ivec)_mm512_maddubs_epi16((__m512i)codes, (__m512i)x)); }
INLINE ivec byte_sums(ivec sums) { return (ivec)_mm512_madd_epi16((__m512i)sums, _mm512_set1_epi16(1)); }

#elif defined(GR_AVX2)

INLINE ivec dot_words(ivec sums, ivec a, ivec b) { return sums + (ivec)_mm256_madd_epi16((__m256i)a, (__m256i)b); }
INLINE ivec dot_bytes(ivec sums, ivec codes, ivec x) { return add_words(sums, (ivec)_mm256_maddubs_epi16((__m256i)codes, (__m256i)x)); }
INLINE ivec byte_sums(ivec sums) { return (ivec)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1)); }

#elif defined(GR_NEON)

INLINE ivec dot_words(ivec sums, ivec a, ivec b) {
    const int32x4_t low = vmull_s16(vget_low_s16((int16x8_t)a), vget_low_s16((int16x8_t)b));
    return sums + (ivec)vpaddq_s32(low, vmull_high_s16((int16x8_t)a, (int16x8_t)b));
}

#if defined(GR_NEON_DOT)
INLINE ivec dot_bytes(ivec sums, ivec codes, ivec x) { return (ivec)vdotq_s32((int32x4_t)sums, (int8x16_t)codes, (int8x16_t)x); }
INLINE ivec byte_sums(ivec sums) { return sums; }
#else
INLINE ivec dot_bytes(ivec sums, ivec codes, ivec x) {
    const int16x8_t low = vmull_s8(vget_low_s8((int8x16_t)codes), vget_low_s8((int8x16_t)x));
    return add_words(sums, (ivec)vpaddq_s16(low, vmull_high_s8((int8x16_t)codes, (int8x16_t)x)));
}
INLINE ivec byte_sums(ivec sums) { return (ivec)vpaddlq_s16((int16x8_t)sums); }
#endif

#else

INLINE ivec low_words(ivec v) { return (ivec)((uvec)v << 16) >> 16; }
INLINE wvec low_bytes(ivec v) { return (wvec)((uwvec)v << 8) >> 8; }

INLINE ivec dot_words(ivec sums, ivec a, ivec b) { return sums + low_words(a) * low_words(b) + (a >> 16) * (b >> 16); }
INLINE ivec dot_bytes(ivec sums, ivec codes, ivec x) {
    return add_words(sums, (ivec)(low_bytes(codes) * low_bytes(x) + ((wvec)codes >> 8) * ((wvec)x >> 8)));
}
INLINE ivec byte_sums(ivec sums) { return low_words(sums) + (sums >> 16); }

#endif

// Two calls, not one through a chosen pointer: GCC does not always inline that.
INLINE ivec dot_codes(bool words, ivec sums, ivec codes, ivec x) {
    return words ? dot_words(sums, codes, x) : dot_bytes(sums, codes, x);
}
