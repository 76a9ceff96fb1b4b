#include "short_tile.h"

#include "dots.h"

#if defined(GR_AVX2)

INLINE ivec widen_bytes(const void *from) { return (ivec)_mm256_cvtepu8_epi16(_mm_loadu_si128(from)); }
INLINE ivec nibbles(ivec codes, bool high) { return (ivec)((high ? (uwvec)codes >> 4 : (uwvec)codes) & 0x0f0f); }

// Adds one block's product to `vectors` vectors of each row of `out`.
INLINE void add_block(number_format format, int rows, int vectors, const short_block *left, const void *block, int column,
                      const char *fetched, tile *out) {
    const short_panel8 *bytes = block;
    const short_panel4 *fours = block;
    const int steps = short_steps(format), fetches = ceil_div(short_panel_bytes(format) * vectors / PANEL_VECTORS, CACHE_LINE);
    // Or the compiler keeps `out` and `left` on the stack between passes.
    __asm__ volatile("" : "+r"(out), "+r"(left));

    ivec sums[TILE_ROWS][PANEL_VECTORS];
    UNROLLED for (int v = 0; v < vectors; v++) {
        const wvec zeros = format == Q8_SHORT ? (wvec){0} + 1 : (wvec)widen_bytes(fours->zeros[column + v * LANES]);
        UNROLLED for (int r = 0; r < rows; r++) {
            sums[r][v] = (ivec)(zeros * (wvec)repeat_lane(left->minus_sums[r]));
            KEEP_IN_ORDER(sums[r][v]);
        }
    }

    UNROLLED for (int step = 0; step < steps; step++) {
        if (format != Q4_SPREAD)
            UNROLLED for (int i = fetches * step / steps; i < fetches * (step + 1) / steps; i++) __builtin_prefetch(fetched + i * CACHE_LINE);
        const int line = format == Q4_SHORT ? step / 2 : step, high = format == Q4_SHORT && step % 2;
        if (high && rows > 1) __asm__ volatile("" : "+r"(fours));  // no register can keep the line
        ivec codes[PANEL_VECTORS];
        UNROLLED for (int v = 0; v < vectors; v++) {
            const int at = column + v * LANES;
            codes[v] = (ivec)load(format == Q8_SHORT ? bytes->lines[line][at] : fours->lines[line][at]);
            if (format == Q4_SHORT) codes[v] = nibbles(codes[v], high);
        }
        UNROLLED for (int r = 0; r < rows; r++) {
            const ivec repeated = (ivec)repeat_lane(left->codes[r * steps + 8 * high + line]);
            UNROLLED for (int v = 0; v < vectors; v++) {
                sums[r][v] = dot_bytes(sums[r][v], codes[v], repeated);
                KEEP_IN_ORDER(sums[r][v]);
            }
        }
    }

    UNROLLED for (int v = 0; v < vectors; v++) {
        const int at = column + v * LANES;
        const ivec scales = format == Q8_SHORT ? widen_bytes(bytes->scales[at]) : (ivec)load(fours->scales[at]);
        UNROLLED for (int r = 0; r < rows; r++) {
            const vec products = __builtin_convertvector(dot_words((ivec){0}, sums[r][v], scales), vec);
            store(&out->at[r][at], fmadd(products, splat(left->scale[r]), load(&out->at[r][at])));
        }
    }
}

INLINE void multiply(number_format format, int rows, const char *left, const char *panel, int blocks, bool accumulate,
                     int ahead, tile *out) {
    const int vectors = rows <= 2 ? PANEL_VECTORS : PANEL_VECTORS / 2, bytes = short_panel_bytes(format);
    if (!accumulate) clear_rows(rows, out);
    for (int b = 0; b < blocks; b++, left += short_block_bytes(format), panel += bytes)
        ROLLED for (int column = 0; column < PANEL; column += vectors * LANES)
            add_block(format, rows, vectors, (const short_block *)left, panel, column, panel + ahead + column * bytes / PANEL, out);
}

void multiply_short_tile(number_format format, int rows, const void *left, const void *panel, int blocks, bool accumulate,
                         int ahead, tile *out) {
    if (format == Q8_SHORT) WITH_CONSTANT_HEIGHT(rows, multiply(Q8_SHORT, HEIGHT, left, panel, blocks, accumulate, ahead, out));
    if (format == Q4_SHORT) WITH_CONSTANT_HEIGHT(rows, multiply(Q4_SHORT, HEIGHT, left, panel, blocks, accumulate, ahead, out));
    if (format == Q4_SPREAD) WITH_CONSTANT_HEIGHT(rows, multiply(Q4_SPREAD, HEIGHT, left, panel, blocks, accumulate, ahead, out));
}

void spread_nibbles(const void *from, int blocks, void *to) {
    for (int b = 0; b < blocks; b++) {
        const short_panel4 *packed = (const void *)((const char *)from + b * short_panel_bytes(Q4_SHORT));
        short_panel4 *spread = (void *)((char *)to + b * short_panel_bytes(Q4_SPREAD));
        *spread = *packed;
        for (int line = 0; line < 8; line++) {
            UNROLLED for (int at = 0; at < PANEL; at += LANES) {
                const ivec codes = (ivec)load(packed->lines[line][at]);
                store((float *)spread->lines[line][at], (vec)nibbles(codes, false));
                store((float *)spread->lines[line + 8][at], (vec)nibbles(codes, true));
            }
        }
    }
}

#endif
