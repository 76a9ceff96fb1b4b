// One vector type for all kernels. The library is built once for each instruction set, with one
// of GR_AVX512, GR_AVX2 and GR_NEON defined, or none for the portable path.
//
// Arithmetic uses the compiler's vector operators, built without contraction: a product is fused
// only where the code says `fmadd`, so a row's bits do not depend on which loop computed it.
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#define ROLLED _Pragma("GCC unroll 1")

// Integer sums may be reordered, and the compiler's order needs more registers than there are.
#if defined(__AVX2__)
#define KEEP_IN_REGISTER(v) __asm__("" : "+v"(v))
#define KEEP_IN_ORDER(v) __asm__ volatile("" : "+v"(v))
#else
#define KEEP_IN_REGISTER(v)
#define KEEP_IN_ORDER(v)
#endif

// A matrix tile is TILE_ROWS high and keeps at most ACCUMULATORS vectors in registers.
#if defined(GR_AVX512)
#include <immintrin.h>
enum { LANES = 16, TILE_ROWS = 12, ACCUMULATORS = 24 };
#elif defined(GR_AVX2)
#include <immintrin.h>
enum { LANES = 8, TILE_ROWS = 6, ACCUMULATORS = 12 };
#elif defined(GR_NEON)
#include <arm_neon.h>
enum { LANES = 4, TILE_ROWS = 6, ACCUMULATORS = 24 };
#else
enum { LANES = 4, TILE_ROWS = 3, ACCUMULATORS = 12 };
#endif

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));
typedef uint16_t hvec __attribute__((vector_size(2 * LANES)));

INLINE int min(int a, int b) { return a < b ? a : b; }
INLINE int max(int a, int b) { return a > b ? a : b; }
INLINE int ceil_div(int a, int b) { return (a + b - 1) / b; }

INLINE vec splat(float x) { return x - (vec){0}; }
INLINE vec blend(ivec mask, vec yes, vec no) { return (vec)((mask & (ivec)yes) | (~mask & (ivec)no)); }

// Both give b when either is NaN.
#if defined(GR_AVX512) && defined(__AVX512F__)
INLINE vec larger(vec a, vec b) { return _mm512_max_ps(a, b); }
INLINE vec smaller(vec a, vec b) { return _mm512_min_ps(a, b); }
#elif defined(GR_AVX2) && defined(__AVX2__)
INLINE vec larger(vec a, vec b) { return _mm256_max_ps(a, b); }
INLINE vec smaller(vec a, vec b) { return _mm256_min_ps(a, b); }
#else
INLINE vec larger(vec a, vec b) { return blend(a > b, a, b); }
INLINE vec smaller(vec a, vec b) { return blend(a < b, a, b); }
#endif

INLINE ivec lane_numbers(void) {
    ivec numbers;
    UNROLLED for (int i = 0; i < LANES; i++) numbers[i] = i;
    return numbers;
}

INLINE vec load(const void *from) {
    vec v;
    memcpy(&v, from, sizeof v);
    return v;
}

INLINE vec repeat_lane(const void *from) {
    uint32_t bits;
    memcpy(&bits, from, sizeof bits);
    return (vec)(bits + (uvec){0});
}

INLINE void store(float *to, vec v) { memcpy(to, &v, sizeof v); }

// For the end of a row: touch only `count` floats, when that is fewer than a vector holds.
INLINE vec load_or(const float *from, int count, float filler) {
    if (__builtin_expect(count >= LANES, 1)) return load(from);
    vec v = splat(filler);
    for (int i = 0; i < count; i++) v[i] = from[i];
    return v;
}

INLINE vec load_some(const float *from, int count) { return load_or(from, count, 0); }

INLINE void store_some(float *to, vec v, int count) {
    if (__builtin_expect(count >= LANES, 1))
        store(to, v);
    else
        for (int i = 0; i < count; i++) to[i] = v[i];
}

#if defined(GR_AVX512)

INLINE vec fmadd(vec a, vec b, vec c) { return (vec)_mm512_fmadd_ps((__m512)a, (__m512)b, (__m512)c); }
INLINE bool any(ivec mask) { return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask); }
INLINE vec from_f16(hvec h) { return (vec)_mm512_cvtph_ps((__m256i)h); }
INLINE hvec to_f16(vec v) { return (hvec)_mm512_cvtps_ph((__m512)v, _MM_FROUND_TO_NEAREST_INT); }

#if defined(GR_BF16)
// Each lane of a and b holds two bfloat16; adds both products to the lane of c.
INLINE vec dot_bf16(vec a, vec b, vec c) { return (vec)_mm512_dpbf16_ps((__m512)c, (__m512bh)a, (__m512bh)b); }
#endif

#elif defined(GR_AVX2)

INLINE vec fmadd(vec a, vec b, vec c) { return (vec)_mm256_fmadd_ps((__m256)a, (__m256)b, (__m256)c); }
INLINE bool any(ivec mask) { return _mm256_movemask_ps((__m256)mask); }
INLINE vec from_f16(hvec h) { return (vec)_mm256_cvtph_ps((__m128i)h); }
INLINE hvec to_f16(vec v) { return (hvec)_mm256_cvtps_ph((__m256)v, _MM_FROUND_TO_NEAREST_INT); }

#elif defined(GR_NEON)

INLINE vec fmadd(vec a, vec b, vec c) { return (vec)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b); }
INLINE bool any(ivec mask) { return vmaxvq_u32((uint32x4_t)mask); }
INLINE vec from_f16(hvec h) { return (vec)vcvt_f32_f16(vreinterpret_f16_u16((uint16x4_t)h)); }
INLINE hvec to_f16(vec v) { return (hvec)vreinterpret_u16_f16(vcvt_f16_f32((float32x4_t)v)); }

#else

INLINE vec fmadd(vec a, vec b, vec c) { return a * b + c; }
INLINE bool any(ivec mask) { return mask[0] | mask[1] | mask[2] | mask[3]; }

INLINE vec from_f16(hvec h) {
    uvec bits = __builtin_convertvector(h, uvec), magnitude = (bits & 0x7fff) << 13;
    vec finite = (vec)magnitude * 0x1p112f;  // moves the exponent's bias, and normalises
    vec value = blend(magnitude >= 0x0f800000, (vec)(magnitude | 0x7f800000), finite);
    return (vec)((uvec)value | (bits & 0x8000) << 16);
}

// For NaN and magnitudes up to 65504.
INLINE hvec to_f16(vec v) {
    uvec magnitude = (uvec)v & 0x7fffffff;
    uvec normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    uvec subnormal = (uvec)((vec)magnitude + 0.5f) - 0x3f000000;  // the sum rounds at 2^-24
    uvec bits = (uvec)blend((vec)magnitude < 0x1p-14f, (vec)subnormal, (vec)normal);
    bits |= (uvec)(v != v) & 0x7e00;
    return __builtin_convertvector((bits & 0x7fff) | ((uvec)v >> 16 & 0x8000), hvec);
}

#endif

INLINE hvec load_halves(const void *from) {
    hvec h;
    memcpy(&h, from, sizeof h);
    return h;
}

INLINE vec from_bytes(const uint8_t *from) {
#if defined(GR_AVX512) && defined(__AVX512F__)
    return (vec)_mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i *)from)));
#elif defined(GR_AVX2)
    return (vec)_mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)from)));
#else
    ivec widened;
    for (int i = 0; i < LANES; i++) widened[i] = from[i];
    return __builtin_convertvector(widened, vec);
#endif
}

INLINE vec from_bf16(hvec h) { return (vec)(__builtin_convertvector(h, uvec) << 16); }

INLINE hvec to_bf16(vec v) {
    uvec rounded = (uvec)v + 0x7fff + ((uvec)v >> 16 & 1);
    return __builtin_convertvector((uvec)blend(v == v, (vec)rounded, v) >> 16, hvec);
}

// Two vectors, one after the other.
INLINE void store_bf16(void *to, vec a, vec b) {
#if defined(__AVX512BF16__)
    const __m512bh halves = _mm512_cvtne2ps_pbh((__m512)b, (__m512)a);
#else
    const hvec halves[] = {to_bf16(a), to_bf16(b)};
#endif
    memcpy(to, &halves, sizeof halves);
}
