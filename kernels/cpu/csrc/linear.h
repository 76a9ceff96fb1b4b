// Products with packed weights, in any number format: stage some rows, then multiply them by panels.
#pragma once

#include "block_tile.h"
#include "short_tile.h"
#include "words.h"

// Both sides of a product are cut into blocks along its depth.
static inline int block_depth(number_format format) { return sums_in_shorts(format) ? 4 * short_steps(format) : BLOCK; }
static inline int block_count(number_format format, int depth) { return ceil_div(depth, block_depth(format)); }

// In a panel.
static inline size_t block_bytes(number_format format) {
    if (sums_in_shorts(format)) return short_panel_bytes(format);
    return is_quantized(format) ? block_panel_bytes(format) : BLOCK * PANEL * format_bytes(format);
}

// Where a block starts in a panel, which may begin with a scale for each column.
static inline size_t panel_offset(number_format format, int block) {
    return (format == I16 || sums_in_shorts(format) ? PANEL * sizeof(float) : 0) + block * block_bytes(format);
}

// Where a block starts in a staged tile, which in I16 begins with a scale for each row.
static inline size_t staged_offset(number_format format, int block) {
    if (sums_in_shorts(format)) return block * short_block_bytes(format);
    if (is_quantized(format)) return block * sizeof(staged_block);
    return (format == I16 ? PANEL * sizeof(float) : 0) + block * (multiplies_pairs(format) ? sizeof(tile) / 2 : sizeof(tile));
}

static inline size_t panel_bytes(number_format format, int depth) { return panel_offset(format, block_count(format, depth)); }

// Never more than in F32.
static inline size_t staged_tile_bytes(number_format format, int depth) {
    return ceil_div(staged_offset(format, block_count(format, depth)), CACHE_LINE) * CACHE_LINE;
}

// Normalises `x`, if `norm` has a weight, and makes it row `row` of some blocks of a staged tile.
void stage_blocks(number_format format, const float *x, int depth, const row_norm *norm, span blocks, void *staged, int row);

static inline void stage_row(number_format format, const float *x, int depth, const row_norm *norm, void *staged, int row) {
    stage_blocks(format, x, depth, norm, (span){0, block_count(format, depth)}, staged, row);
}

// out (+)= the first `rows` rows of a staged tile @ `weights`, which are those blocks of a panel.
// It adds to `out` unless they start at 0. How the depth is cut does not change the result.
static inline void multiply_blocks(number_format format, int rows, const void *staged, const void *weights, span blocks,
                                   int ahead, tile *out) {
    const int count = blocks.end - blocks.first;
    staged = (const char *)staged + staged_offset(format, blocks.first);
    if (sums_in_shorts(format))
        multiply_short_tile(format, rows, staged, weights, count, blocks.first > 0, ahead, out);
    else if (is_quantized(format))
        multiply_block_tile(format, rows, staged, weights, count, blocks.first > 0, ahead, out);
    else
        multiply_tile(format, rows, staged, weights, count * BLOCK, blocks.first > 0, ahead, out);
}

// After the last block.
static inline void apply_scales(number_format format, int rows, const void *staged, const void *panel, tile *out) {
    if (format == I16) scale_sums(rows, staged, panel, out);
    if (!sums_in_shorts(format)) return;
    for (int r = 0; r < rows; r++)
        UNROLLED for (int i = 0; i < PANEL; i += LANES) store(&out->at[r][i], load(&out->at[r][i]) * load((const float *)panel + i));
}

static inline void multiply_panel(number_format format, int rows, const void *staged, const char *panel, int depth,
                                  int ahead, tile *out) {
    multiply_blocks(format, rows, staged, panel + panel_offset(format, 0), (span){0, block_count(format, depth)}, ahead, out);
    apply_scales(format, rows, staged, panel, out);
}
