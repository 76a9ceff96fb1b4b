// Activations for short_tile.h, each block scaled so that no short can overflow.
#include "dots.h"
#include "short_tile.h"
#include "vector_math.h"

#if defined(GR_AVX2)

// Before rounding, which adds at most 2 to a length of 16 codes, and 16 to a sum of 32.
#define LONGEST_CODES 170.f   // 172 * 190 fits a short, so by Cauchy and Schwarz a sum in Q8_SHORT does
#define LARGEST_TOTAL 2168.f  // of magnitudes: 2184 * 15 fits a short, so a sum in Q4_SHORT does

INLINE vec magnitude(vec x) { return (vec)((uvec)x & 0x7fffffff); }

// Hadamard's transform of 32 numbers. It spreads an outlier over its block, which then needs no more range than others.
INLINE void rotate(vec x[4]) {
    const vec a = x[0] + x[1], b = x[0] - x[1], c = x[2] + x[3], d = x[2] - x[3];
    x[0] = a + c, x[1] = b + d, x[2] = a - c, x[3] = b - d;
    UNROLLED for (int distance = 1; distance < LANES; distance *= 2) {
        const vec signs = blend((lane_numbers() & distance) != 0, splat(-1), splat(1));
        UNROLLED for (int v = 0; v < 4; v++) x[v] = fmadd(x[v], signs, swap_lanes(x[v], distance));
    }
}

// The sum of a's lanes in every even lane, and of b's in every odd one.
INLINE vec two_sums(vec a, vec b) {
    vec sums = _mm256_blend_ps(a, b, 0xaa) + swap_lanes(_mm256_blend_ps(b, a, 0xaa), 1);
    sums += swap_lanes(sums, 2);
    return sums + swap_lanes(sums, 4);
}

// The largest lane of `least` and `needed`. A NaN or an infinity in `needed` reaches the result through it.
INLINE float scale_for(vec least, vec needed) {
    ivec top = (ivec)magnitude(larger(larger(least, splat(0x1p-100f)), needed));
    UNROLLED for (int half = LANES / 2; half; half /= 2) top = (ivec)_mm256_max_epi32((__m256i)top, (__m256i)swap_lanes((vec)top, half));
    return ((vec)top)[0];
}

// A lane's four bytes are the codes of that lane of a, b, c and d.
INLINE ivec as_codes(vec a, vec b, vec c, vec d, float factor) {
    const vec numbers[] = {a, b, c, d};
    uvec codes = {0};
    UNROLLED for (int i = 0; i < 4; i++) codes |= ((uvec)fmadd(numbers[i], splat(factor), splat(ROUNDER)) & 0xff) << 8 * i;
    return (ivec)codes;
}

INLINE void store_minus_sums(ivec sums, int16_t *to) {
    UNROLLED for (int half = LANES / 2; half; half /= 2) sums = add_words(sums, (ivec)swap_lanes((vec)sums, half));
    const uwvec negated = -(uwvec)sums;
    memcpy(to, &negated, 4);
}

// The instruction saturates a pair's products, so beside codes of up to 255 a pair must not add up to more than 128.
INLINE vec pair_range(vec a, vec b) { return larger(magnitude(a + b), larger(magnitude(a), magnitude(b))); }

INLINE float scale_for_bytes(const vec x[4]) {
    const vec lengths = _mm256_sqrt_ps(two_sums(fmadd(x[0], x[0], x[1] * x[1]), fmadd(x[2], x[2], x[3] * x[3])));
    const vec range = larger(pair_range(x[0], x[1]), pair_range(x[2], x[3]));
    return scale_for(range * (1.f / INT8_MAX), lengths * (1 / LONGEST_CODES));
}

INLINE float scale_for_nibbles(const vec x[8]) {
    vec top = {0}, totals[2] = {0};
    UNROLLED for (int v = 0; v < 8; v++) {
        top = larger(magnitude(x[v]), top);
        totals[v / 4] += magnitude(x[v]);
    }
    return scale_for(top * (1.f / INT8_MAX), two_sums(totals[0], totals[1]) * (1 / LARGEST_TOTAL));
}

INLINE void store_for_bytes(const vec x[4], short_block *out, int row) {
    const ivec codes = as_codes(x[0], x[1], x[2], x[3], 1 / out->scale[row]);
    memcpy(out->codes[row * 8], &codes, sizeof codes);
    store_minus_sums(dot_bytes((ivec){0}, (ivec)((uvec){0} + 0x80808080), codes), out->minus_sums[row]);
}

INLINE void store_for_nibbles(const vec x[8], short_block *out, int row) {
    const float factor = 1 / out->scale[row];
    const ivec codes[] = {as_codes(x[0], x[1], x[4], x[5], factor), as_codes(x[2], x[3], x[6], x[7], factor)};
    const ivec ones = (ivec){0} + 0x01010101;
    memcpy(out->codes[row * 16], codes, sizeof codes);
    store_minus_sums(dot_bytes(dot_bytes((ivec){0}, ones, codes[0]), ones, codes[1]), out->minus_sums[row]);
}

INLINE short_block *block_at(number_format format, char *staged, int number) {
    return (short_block *)(staged + number * short_block_bytes(format));
}

// A loop for each step, since a block's steps wait for one another, and neighbouring blocks' do not.
void stage_shorts(number_format format, vec *x, int blocks, void *staged, int row) {
    if (format == Q8_SHORT) {
        for (int b = 0; b < blocks; b++) rotate(x + 4 * b);
        for (int b = 0; b < blocks; b++) block_at(format, staged, b)->scale[row] = scale_for_bytes(x + 4 * b);
        for (int b = 0; b < blocks; b++) store_for_bytes(x + 4 * b, block_at(format, staged, b), row);
    } else {
        for (int b = 0; b < blocks; b++) block_at(format, staged, b)->scale[row] = scale_for_nibbles(x + 8 * b);
        for (int b = 0; b < blocks; b++) store_for_nibbles(x + 8 * b, block_at(format, staged, b), row);
    }
}

#endif
