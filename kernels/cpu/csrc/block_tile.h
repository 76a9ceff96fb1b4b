// The matrix product for quantised weights, in integers.
#pragma once

#include "tile.h"

// BLOCK depths of a panel. A line gives each column four bytes: in Q8 four depths, and in Q4 four
// depths in the low nibbles and the next four in the high ones.
typedef struct {
    uint16_t scales[PANEL];  // float16
    uint8_t zeros[PANEL];
    uint8_t lines[][PANEL][4];
} block_panel;

static inline int block_lines(number_format format) { return format == Q8 ? BLOCK / 4 : BLOCK / 8; }
static inline int block_panel_bytes(number_format format) { return sizeof(block_panel) + block_lines(format) * PANEL * 4; }

// BLOCK depths of a tile of activations. Each is close to its code times its row's scale.
typedef struct {
    float scale[TILE_ROWS], sum[TILE_ROWS];
    union {
        int8_t bytes[TILE_ROWS][BLOCK];
        int16_t words[TILE_ROWS][BLOCK];  // each four in the order 0, 2, 1, 3, as a line's bytes unpack
    };
} staged_block;
_Static_assert(sizeof(staged_block) <= sizeof(tile) && (int)BLOCK == (int)PANEL, "a block fits where a tile would");

// Without an instruction for four bytes at once, products of full-range bytes would overflow.
#if defined(GR_VNNI) || defined(GR_NEON_DOT)
static inline bool stages_words(number_format format) { return false; }
#else
static inline bool stages_words(number_format format) { return format == Q8; }
#endif

// out (+)= left @ panel, for the first `rows` rows. Sums within a block are exact and blocks are added
// in order, so a row's result is the same whatever `rows` is.
void multiply_block_tile(number_format format, int rows, const staged_block *left, const void *panel, int blocks,
                         bool accumulate, int ahead, tile *out);
