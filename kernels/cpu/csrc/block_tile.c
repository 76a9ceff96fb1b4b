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

// What is multiplied at once: `rows` rows of a tile from `row`, by `vectors` vectors of a panel from `column`.
typedef struct {
    int row, rows, column, vectors;
} patch;

typedef ivec block_sums[TILE_ROWS][PANEL_VECTORS];
typedef vec row_totals[PANEL_VECTORS];

INLINE void add_line(number_format format, patch own, const staged_block *left, const block_panel *block, int line, int ahead,
                     block_sums sums) {
    const bool words = stages_words(format);
    const int row_bytes = BLOCK * (words ? 2 : 1);
    const char *x = (const char *)left->bytes + own.row * row_bytes + line * line_parts(format) * 4;
    if (own.row == 0 && own.column == 0)
        for (int i = 0; i < PANEL * 4; i += CACHE_LINE) __builtin_prefetch(block->lines[line][0] + ahead + i);
    UNROLLED for (int part = 0; part < line_parts(format); part++, x += 4) {
        ivec codes[PANEL_VECTORS];
        UNROLLED for (int v = 0; v < own.vectors; v++) codes[v] = line_part(format, block->lines[line][own.column + v * LANES], part);
        UNROLLED for (int r = 0; r < own.rows; r++) {
            const ivec repeated = (ivec)repeat_lane(x + r * row_bytes);
            UNROLLED for (int v = 0; v < own.vectors; v++) {
                sums[r][v] = dot_codes(words, sums[r][v], codes[v], repeated);
                KEEP_IN_REGISTER(sums[r][v]);
            }
        }
    }
}

INLINE void add_scaled(number_format format, patch own, const staged_block *left, const block_panel *block, block_sums sums,
                       row_totals *totals) {
    enum { TOGETHER = LANES == 16 ? 2 : 1 };  // vectors that share the loads of a row's scale and sum, as registers allow
    UNROLLED for (int lead = 0; lead < own.vectors; lead += TOGETHER) {
        vec scales[TOGETHER], minus_zeros[TOGETHER];
        UNROLLED for (int v = 0; v < TOGETHER; v++) {
            const int first = own.column + (lead + v) * LANES;
            scales[v] = from_f16(load_halves(block->scales + first));
            minus_zeros[v] = (format == Q8 && SIGNED_CODES ? 128.f : 0.f) - from_bytes(block->zeros + first);
        }
        UNROLLED for (int r = 0; r < own.rows; r++) {
            const vec scale = splat(left->scale[own.row + r]), sum = splat(left->sum[own.row + r]);
            UNROLLED for (int v = 0; v < TOGETHER; v++) {
                const ivec exact = stages_words(format) ? sums[r][lead + v] : byte_sums(sums[r][lead + v]);
                vec *total = &totals[r][own.column / LANES + lead + v];
                *total = fmadd(fmadd(__builtin_convertvector(exact, vec), scale, minus_zeros[v] * sum), scales[v], *total);
            }
        }
    }
}

// `totals` are those of the patch's own rows.
INLINE void add_block(number_format format, patch own, bool unrolls, const staged_block *left, const void *block, int ahead,
                      row_totals *totals) {
    // Or the compiler keeps tall totals on the stack between blocks, and stores every sum twice.
    if (own.rows * PANEL_VECTORS > ACCUMULATORS / 2) __asm__ volatile("" : "+r"(totals));
    block_sums sums;
    UNROLLED for (int r = 0; r < own.rows; r++) UNROLLED for (int v = 0; v < own.vectors; v++) sums[r][v] = (ivec){0};
    if (unrolls) {
        UNROLLED for (int line = 0; line < block_lines(format); line++) add_line(format, own, left, block, line, ahead, sums);
    } else {
        ROLLED for (int line = 0; line < block_lines(format); line++) add_line(format, own, left, block, line, ahead, sums);
    }
    add_scaled(format, own, left, block, sums, totals);
}

// Loads and stores bound a full tile of AVX-512. Half of one leaves registers for its totals, and so needs fewer.
INLINE void add_to_half(number_format format, int row, const staged_block *left, const char *panel, int blocks, row_totals *out) {
    const patch half = {row, TILE_ROWS / 2, 0, PANEL_VECTORS};
    row_totals totals[TILE_ROWS / 2];
    UNROLLED for (int r = 0; r < half.rows; r++) UNROLLED for (int v = 0; v < half.vectors; v++) totals[r][v] = out[row + r][v];
    for (int b = 0; b < blocks; b++, panel += block_panel_bytes(format))
        add_block(format, half, true, left + b, panel, FAR_BYTES, totals);  // a constant, or each prefetch takes a register
    UNROLLED for (int r = 0; r < half.rows; r++) UNROLLED for (int v = 0; v < half.vectors; v++) out[row + r][v] = totals[r][v];
}

INLINE void multiply(number_format format, int rows, const staged_block *left, const char *panel, int blocks,
                     bool accumulate, int ahead, tile *out) {
    row_totals *totals = (row_totals *)out->at;
    if (!accumulate) clear_rows(rows, out);
    if (LANES == 16 && rows == TILE_ROWS) {
        add_to_half(format, 0, left, panel, blocks, totals);
        add_to_half(format, TILE_ROWS / 2, left, panel, blocks, totals);
        return;
    }
    // Unpacking the codes takes registers that a float32 tile would give to sums.
    const int vectors = (rows + 1) * PANEL_VECTORS <= ACCUMULATORS || PANEL_VECTORS == 2 ? PANEL_VECTORS : PANEL_VECTORS / 2;
    for (int b = 0; b < blocks; b++, panel += block_panel_bytes(format))
        ROLLED for (int column = 0; column < PANEL; column += vectors * LANES)
            add_block(format, (patch){0, rows, column, vectors}, false, left + b, panel, ahead, totals);
}

void multiply_block_tile(number_format format, int rows, const staged_block *left, const void *panel, int blocks,
                         bool accumulate, int ahead, tile *out) {
    if (format == Q8) WITH_CONSTANT_HEIGHT(rows, multiply(Q8, HEIGHT, left, panel, blocks, accumulate, ahead, out));
    if (format == Q4) WITH_CONSTANT_HEIGHT(rows, multiply(Q4, HEIGHT, left, panel, blocks, accumulate, ahead, out));
}
