// The matrix product for quantised weights on AVX2, whose product of bytes gives 16-bit sums.
//
// Widening each of those would halve the speed, so a whole block is summed in shorts: two for each column, in the
// halves of its lane. One more product then weighs both by integer scales. A short may wrap on the way, but its final
// value fits, because of how activations are scaled (see short_stage.c).
#pragma once

#include "tile.h"

// Q8_SHORT: 32 depths, rotated. Codes are 128 too high. Without that, each short's have a Euclidean length of at most
// 190 (see short_pack.c). Line l holds depths l, l + 8, l + 16 and l + 24.
typedef struct {
    uint8_t scales[PANEL][2];
    uint8_t lines[8][PANEL][4];
} short_panel8;

// Q4_SHORT: two blocks of 32 depths, one for each short. Line l holds depths l and l + 8 of each in the low nibbles,
// and l + 16 and l + 24 in the high ones. Q4_SPREAD has the high nibbles in eight more lines.
typedef struct {
    int16_t scales[PANEL][2];
    uint8_t zeros[PANEL][2];
    uint8_t lines[][PANEL][4];
} short_panel4;

// A block of a tile of activations. Each is close to its code times its row's scale.
typedef struct {
    float scale[TILE_ROWS];
    int16_t minus_sums[TILE_ROWS][2];  // of each short's codes; in Q8_SHORT, times 128
    int8_t codes[][4];                 // [TILE_ROWS][steps]
} short_block;

static inline int short_steps(number_format format) { return format == Q8_SHORT ? 8 : 16; }
static inline int short_block_bytes(number_format format) { return sizeof(short_block) + TILE_ROWS * short_steps(format) * 4; }

static inline int short_panel_bytes(number_format format) {
    return format == Q8_SHORT ? sizeof(short_panel8) : sizeof(short_panel4) + (format == Q4_SHORT ? 8 : 16) * PANEL * 4;
}

// Makes 32 numbers, or 64 in Q4_SHORT, row `row` of each of `blocks` blocks. It may change `x`.
void stage_shorts(number_format format, vec *x, int blocks, void *staged, int row);

// From Q4_SHORT to Q4_SPREAD, which gives the same bits sooner.
void spread_nibbles(const void *from, int blocks, void *to);

// out (+)= left @ panel, for the first `rows` rows, before the columns' own scales.
void multiply_short_tile(number_format format, int rows, const void *left, const void *panel, int blocks, bool accumulate,
                         int ahead, tile *out);
