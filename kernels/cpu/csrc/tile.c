#include "tile.h"

#include "dots.h"

typedef vec sums[TILE_ROWS][PANEL_VECTORS];

// Lanes of the panel's line, widened to float32. A bfloat16 line holds two depths: `odd` picks one.
INLINE vec panel_lanes(number_format format, const char *line, int column, bool odd) {
    if (format == F16) return from_f16(load_halves(line + 2 * column));
    vec lanes = load(line + 4 * column);
    if (format != BF16) return lanes;
    return (vec)(odd ? (uvec)lanes & 0xffff0000 : (uvec)lanes << 16);
}

// One depth of the product (two where it multiplies pairs). `left` points at row 0's number for that depth.
INLINE void add_outer_product(number_format format, int rows, int vectors, const char *left, const char *line,
                              int column, bool odd, sums sums) {
    const int row_bytes = PANEL * (multiplies_pairs(format) ? 2 : 4);
    vec right[PANEL_VECTORS];
    UNROLLED for (int v = 0; v < vectors; v++) right[v] = panel_lanes(format, line, column + v * LANES, odd);
    UNROLLED for (int r = 0; r < rows; r++) {
        vec x = repeat_lane(left + r * row_bytes);
        UNROLLED for (int v = 0; v < vectors; v++) {
            if (format == I16) {
                sums[r][v] = (vec)dot_words((ivec)sums[r][v], (ivec)right[v], (ivec)x);
                KEEP_IN_REGISTER(sums[r][v]);
                continue;
            }
#if defined(GR_BF16)
            if (format == BF16_DOT) {
                sums[r][v] = dot_bf16(x, right[v], sums[r][v]);
                continue;
            }
#endif
            sums[r][v] = fmadd(x, right[v], sums[r][v]);
        }
    }
}

// The right side is one panel, or with `is_stack` a panel for each PANEL of the depth.
INLINE void multiply(number_format format, int rows, const char *left, const char *const *panels, bool is_stack,
                     int depth, bool accumulate, int ahead, tile *out) {
    const int vectors = takes_one_pass(rows) ? PANEL_VECTORS : PANEL_VECTORS / 2;
    const int depths_in_line = format >= BF16 ? 2 : 1, left_bytes = multiplies_pairs(format) ? 2 : 4;
    const int line_bytes = PANEL * depths_in_line * format_bytes(format), tile_bytes = TILE_ROWS * PANEL * left_bytes;
    // A full tile of I16 on AVX-512 has no slot to spare for a prefetch, and its panel is usually cached.
    const bool prefetches = format != I16 || LANES < 16 || rows < TILE_ROWS, takes_two = vectors < PANEL_VECTORS;
    if (rows == TILE_ROWS && !takes_two) ahead = FAR_BYTES;  // a constant, since such a tile has no register to spare
    // Each pass over a single block fetches half of the next, so that the memory works throughout.
    const int pace = takes_two && depth <= PANEL ? line_bytes / 2 : line_bytes;

    for (int column = 0; column < PANEL; column += vectors * LANES) {
        sums sums;
        UNROLLED for (int r = 0; r < rows; r++)
            UNROLLED for (int v = 0; v < vectors; v++)
                sums[r][v] = accumulate ? load(&out->at[r][column + v * LANES]) : (vec){0};

        const char *line = panels[0];
        for (int start = 0; start < depth; start += PANEL) {
            if (is_stack) line = panels[start / PANEL];
            const char *x = left + (size_t)start * TILE_ROWS * left_bytes;
            // A deep left side has left the first-level cache, and is read in an order that no prefetcher follows.
            if (rows == TILE_ROWS && column == 0 && depth > 8 * PANEL)
                for (int i = 0; i < tile_bytes; i += CACHE_LINE) __builtin_prefetch(x + 3 * tile_bytes + i);
            const char *end = x + min(PANEL, depth - start) * left_bytes;
            const char *fetched = line + ahead + (column ? (line_bytes - pace) * PANEL / depths_in_line : 0);
            for (; x < end; x += depths_in_line * left_bytes, line += line_bytes, fetched += pace) {
                if (prefetches) __builtin_prefetch(fetched);
                if (prefetches && line_bytes > CACHE_LINE) __builtin_prefetch(fetched + pace / 2);
                add_outer_product(format, rows, vectors, x, line, column, false, sums);
                if (format != BF16) continue;
                // With 16 registers, keeping the line for its odd depth would push sums out to the stack.
                if (ACCUMULATORS == 12 && rows * vectors > 8) __asm__ volatile("" : "+r"(line)::"memory");
                add_outer_product(format, rows, vectors, x + 4, line, column, true, sums);
            }
        }

        UNROLLED for (int r = 0; r < rows; r++)
            UNROLLED for (int v = 0; v < vectors; v++) store(&out->at[r][column + v * LANES], sums[r][v]);
    }
}

void multiply_tile(number_format format, int rows, const void *left, const void *panel, int depth, bool accumulate,
                   int ahead, tile *out) {
    const char *right = panel;
    if (format == F32)
        WITH_CONSTANT_HEIGHT(rows, multiply(F32, HEIGHT, left, &right, false, depth, accumulate, ahead, out));
    if (format == F16)
        WITH_CONSTANT_HEIGHT(rows, multiply(F16, HEIGHT, left, &right, false, depth, accumulate, ahead, out));
    if (format == BF16)
        WITH_CONSTANT_HEIGHT(rows, multiply(BF16, HEIGHT, left, &right, false, depth, accumulate, ahead, out));
    if (format == I16)
        WITH_CONSTANT_HEIGHT(rows, multiply(I16, HEIGHT, left, &right, false, depth, accumulate, ahead, out));
#if defined(GR_BF16)
    if (format == BF16_DOT)
        WITH_CONSTANT_HEIGHT(rows, multiply(BF16_DOT, HEIGHT, left, &right, false, depth, accumulate, ahead, out));
#endif
}

void multiply_stack(number_format format, int rows, const tile *left, const char *const *panels, int depth, int ahead,
                    tile *out) {
    if (format == F32)
        WITH_CONSTANT_HEIGHT(rows, multiply(F32, HEIGHT, (const char *)left, panels, true, depth, false, ahead, out));
    if (format == F16)
        WITH_CONSTANT_HEIGHT(rows, multiply(F16, HEIGHT, (const char *)left, panels, true, depth, false, ahead, out));
    if (format == I16)
        WITH_CONSTANT_HEIGHT(rows, multiply(I16, HEIGHT, (const char *)left, panels, true, depth, false, ahead, out));
}
