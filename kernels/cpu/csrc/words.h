// Rows of I16. One whose Euclidean length is INT16_MAX has no code too large for a word. By Cauchy and Schwarz, its
// product with a column of up to twice that length cannot overflow 32 bits, however deep they are.
#pragma once

#include "tile.h"
#include "vector_math.h"

// From the squares of a row's numbers. NaN or infinity reaches the result through it.
INLINE float word_scale(const vec squares[PANEL_VECTORS]) {
    vec total = squares[0];
    for (int v = 1; v < PANEL_VECTORS; v++) total += squares[v];
    return sqrtf(lane_sum(total) + 0x1p-100f) / INT16_MAX;
}

// PANEL numbers, multiplied and rounded.
INLINE void store_words(int16_t *to, const float *x, float factor) {
    int32_t codes[PANEL];
    UNROLLED for (int i = 0; i < PANEL; i += LANES) {
        const vec shifted = fmadd(load(x + i), splat(factor), splat(ROUNDER));
        memcpy(codes + i, &shifted, sizeof shifted);
    }
    for (int i = 0; i < PANEL; i++) to[i] = codes[i];
}

// Turns a tile's integer sums into numbers. `column_scales` may be null.
INLINE void scale_sums(int rows, const float *row_scales, const float *column_scales, tile *out) {
    for (int r = 0; r < rows; r++) {
        UNROLLED for (int i = 0; i < PANEL; i += LANES) {
            const vec sums = __builtin_convertvector((ivec)load(&out->at[r][i]), vec);
            store(&out->at[r][i], sums * ((column_scales ? load(column_scales + i) : splat(1)) * row_scales[r]));
        }
    }
}
