// Products with packed weights, in any number format: stage some rows, then multiply them by panels.
#pragma once

#include "block_tile.h"
#include "words.h"

// Room for TILE_ROWS staged rows, whatever the format.
static inline size_t staged_tile_bytes(int depth) { return ceil_div(depth, PANEL) * sizeof(tile); }

// In I16, both a panel and a staged tile start with their scales, and a product needs scale_sums at its end.
static inline size_t scales_bytes(number_format format) { return format == I16 ? PANEL * sizeof(float) : 0; }

static inline size_t panel_bytes(number_format format, int depth) {
    const size_t block_bytes = is_quantized(format) ? block_panel_bytes(format) : BLOCK * PANEL * format_bytes(format);
    return scales_bytes(format) + ceil_div(depth, BLOCK) * block_bytes;
}

// Normalises `x`, if `norm` has a weight, and makes it row `row` of a staged tile.
void stage_row(number_format format, const float *x, int depth, const row_norm *norm, void *staged, int row);

// out (+)= the first `rows` rows of a staged tile @ panel, over `count` blocks of depth from block `first`.
// It adds to `out` unless `first` is 0. How the depth is cut does not change the result.
static inline void multiply_blocks(number_format format, int rows, const void *staged, const void *panel, int first,
                                   int count, int ahead, tile *out) {
    panel = (const char *)panel + panel_bytes(format, first * BLOCK);
    if (is_quantized(format)) {
        multiply_block_tile(format, rows, (const staged_block *)staged + first, panel, count, first > 0, ahead, out);
    } else {
        staged = (const char *)staged + scales_bytes(format) + first * (multiplies_pairs(format) ? sizeof(tile) / 2 : sizeof(tile));
        multiply_tile(format, rows, staged, panel, count * BLOCK, first > 0, ahead, out);
    }
}

static inline void multiply_panel(number_format format, int rows, const void *staged, const void *panel, int depth,
                                  int ahead, tile *out) {
    multiply_blocks(format, rows, staged, panel, 0, ceil_div(depth, BLOCK), ahead, out);
    if (format == I16) scale_sums(rows, staged, panel, out);
}
