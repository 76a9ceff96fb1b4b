#include "block_tile.h"

#include "dots.h"

// A line's codes, in the one or two parts that a dot product takes at once.
INLINE int line_parts(number_format format) { return format == Q4 || stages_words(format) ? 2 : 1; }

INLINE ivec line_part(number_format format, const void *from, int part) {
    const uwvec codes = (uwvec)load(from);
    if (format == Q4) return (ivec)((part ? codes >> 4 : codes) & 0x0f0f);
    if (stages_words(format)) return (ivec)(part ? codes >> 8 : codes & 0xff);
    return (ivec)(SIGNED_CODES ? codes ^ 0x8080 : codes);  // signed ones are less by 128
}

// Adds one block's product to `vectors` vectors of each row of `out`.
INLINE void add_block(number_format format, int rows, int vectors, const staged_block *left, const block_panel *block,
                      int column, int ahead, tile *out) {
    const bool words = stages_words(format);
    // Or the compiler keeps a tall `out` on the stack between blocks, and stores every sum twice.
    if (rows * PANEL_VECTORS > ACCUMULATORS / 2) __asm__ volatile("" : "+r"(out));
    ivec sums[TILE_ROWS][PANEL_VECTORS];
    UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] = (ivec){0};

    const char *x = (const char *)left->bytes;
    ROLLED for (int line = 0; line < block_lines(format); line++) {
        if (column == 0)
            for (int i = 0; i < PANEL * 4; i += CACHE_LINE) __builtin_prefetch(block->lines[line][0] + ahead + i);
        UNROLLED for (int part = 0; part < line_parts(format); part++, x += 4) {
            ivec codes[PANEL_VECTORS];
            UNROLLED for (int v = 0; v < vectors; v++) codes[v] = line_part(format, block->lines[line][column + v * LANES], part);
            UNROLLED for (int r = 0; r < rows; r++) {
                const ivec repeated = (ivec)repeat_lane(x + r * BLOCK * (words ? 2 : 1));
                UNROLLED for (int v = 0; v < vectors; v++) {
                    sums[r][v] = dot_codes(words, sums[r][v], codes[v], repeated);
                    KEEP_IN_REGISTER(sums[r][v]);
                }
            }
        }
    }

    UNROLLED for (int v = 0; v < vectors; v++) {
        const int first = column + v * LANES;
        const vec scales = from_f16(load_halves(block->scales + first));
        const vec minus_zeros = (format == Q8 && SIGNED_CODES ? 128.f : 0.f) - from_bytes(block->zeros + first);
        UNROLLED for (int r = 0; r < rows; r++) {
            const vec products = __builtin_convertvector(words ? sums[r][v] : byte_sums(sums[r][v]), vec);
            const vec steps = fmadd(products, splat(left->scale[r]), minus_zeros * left->sum[r]);
            store(&out->at[r][first], fmadd(steps, scales, load(&out->at[r][first])));
        }
    }
}

INLINE void multiply(number_format format, int rows, const staged_block *left, const char *panel, int blocks,
                     bool accumulate, int ahead, tile *out) {
    // Unpacking the codes takes registers that a float32 tile would give to sums.
    const int vectors = (rows + 1) * PANEL_VECTORS <= ACCUMULATORS || PANEL_VECTORS == 2 ? PANEL_VECTORS : PANEL_VECTORS / 2;
    if (!accumulate) clear_rows(rows, out);
    for (int b = 0; b < blocks; b++, panel += block_panel_bytes(format))
        ROLLED for (int column = 0; column < PANEL; column += vectors * LANES)
            add_block(format, rows, vectors, left + b, (const block_panel *)panel, column, ahead, out);
}

void multiply_block_tile(number_format format, int rows, const staged_block *left, const void *panel, int blocks,
                         bool accumulate, int ahead, tile *out) {
    if (format == Q8) WITH_CONSTANT_HEIGHT(rows, multiply(Q8, HEIGHT, left, panel, blocks, accumulate, ahead, out));
    if (format == Q4) WITH_CONSTANT_HEIGHT(rows, multiply(Q4, HEIGHT, left, panel, blocks, accumulate, ahead, out));
}
