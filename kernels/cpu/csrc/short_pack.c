// Rounding a matrix to the Q8_SHORT panels of short_tile.h.
#include "columns.h"
#include "short_tile.h"
#include "vector_math.h"

#define LONGEST_CODES 188.f  // of 16, before rounding adds up to 2 (see short_stage.c)

// The inverse of the transform that activations get, in each lane.
INLINE void rotate_back(vec x[BLOCK]) {
    UNROLLED for (int distance = 1; distance < BLOCK; distance *= 2)
        _Pragma("GCC unroll 32") for (int i = 0; i < BLOCK; i++) {
            if (i & distance) continue;
            const vec a = x[i], b = x[i + distance];
            x[i] = a + b, x[i + distance] = a - b;
        }
    for (int i = 0; i < BLOCK; i++) x[i] *= 1.f / BLOCK;
}

// The least scale at which a short's 16 numbers fit.
INLINE vec needed_scale(const vec *x) {
    vec squares = {0}, top = {0};
    for (int i = 0; i < BLOCK / 2; i++) squares = fmadd(x[i], x[i], squares), top = larger(larger(x[i], -x[i]), top);
    vec length;
    for (int lane = 0; lane < LANES; lane++) length[lane] = sqrtf(squares[lane]);
    return larger(top / 127, length / LONGEST_CODES);
}

INLINE vec rounded_up(vec x) {
    const vec nearest = (x + ROUNDER) - ROUNDER;
    return blend(nearest < x, nearest + 1, nearest);
}

// `rotated` is scratch for LANES columns. A block's scale is a whole number of its column's unit.
static void round_columns(const matrix_view *matrix, int column, float *rotated, float *units, short_panel8 *blocks) {
    const int count = ceil_div(matrix->depth, BLOCK), place = column % PANEL;
    vec x[BLOCK], largest = {0}, spoiled = {0};
    for (int b = 0; b < count; b++) {
        read_block(matrix, column, b, x);
        rotate_back(x);
        largest = larger(larger(needed_scale(x), needed_scale(x + BLOCK / 2)), largest);
        spoiled += x[0] * 0;  // NaN or infinity must reach the result
        memcpy(rotated + b * BLOCK * LANES, x, sizeof x);
    }
    const vec unit = largest / 255 + 0x1p-70f + spoiled;
    store(units + place, unit);

    for (int b = 0; b < count; b++) {
        memcpy(x, rotated + b * BLOCK * LANES, sizeof x);
        uvec scales = {0}, lines[8] = {0};
        UNROLLED for (int half = 0; half < 2; half++) {
            const vec *own = x + half * BLOCK / 2;
            const vec scale = smaller(larger(rounded_up(needed_scale(own) / unit), splat(1)), splat(255));
            const vec factor = 1 / (scale * unit);
            scales |= (uvec)__builtin_convertvector(scale, ivec) << 8 * half;
            _Pragma("GCC unroll 16") for (int i = 0; i < BLOCK / 2; i++)
                lines[i % 8] |= ((uvec)fmadd(own[i], factor, splat(ROUNDER + 128)) & 0xff) << 8 * (2 * half + i / 8);
        }
        const hvec pairs = __builtin_convertvector(scales, hvec);
        memcpy(blocks[b].scales[place], &pairs, sizeof pairs);
        for (int line = 0; line < 8; line++) memcpy(blocks[b].lines[line][place], &lines[line], sizeof(uvec));
    }
}

// The matrix is whole panels wide.
EXPORT void gr_round_to_shorts(const matrix_view *matrix, float *rotated, float *units, short_panel8 *blocks) {
    for (int column = 0; column < matrix->columns; column += LANES) {
        const int panel = column / PANEL;
        round_columns(matrix, column, rotated, units + panel * PANEL, blocks + panel * ceil_div(matrix->depth, BLOCK));
    }
}
