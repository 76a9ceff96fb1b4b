#include "amx.h"

#include "dots.h"

#if defined(GR_AMX)

// Registers 0 to 3 hold the sums, two by two, 4 and 5 the left side's rows, and 6 and 7 the halves of a block.

enum { LINE_BYTES = PANEL * 4, MEMORY_PAGE = 4096, MOST_ROWS_IN_VECTORS = 2 };

void amx_open(int rows) {
    struct {
        uint8_t palette, reserved[15];
        uint16_t bytes[16];
        uint8_t lines[16];
    } shapes = {.palette = 1};
    for (int i = 0; i < 8; i++) shapes.bytes[i] = CACHE_LINE, shapes.lines[i] = i < 6 ? min(rows, AMX_LINES) : AMX_LINES;
    SETTLE(&shapes);
    _tile_loadconfig(&shapes);
    SETTLE(&shapes);
}

void amx_close(void) { _tile_release(); }

// The codes of Q8_AMX for half a panel: a block's line `line`, and the one that shares its bytes.
INLINE void widen_line(const amx_nibbles *block, int line, int column, ivec codes[2]) {
    const uwvec grids = (uwvec)load(block->grids[column]), nibbles = (uwvec)load(block->lines[line][column]);
    const uwvec steps = grids & 0xff, lowest = grids >> 8 | (grids & 0xff00);
    codes[0] = (ivec)((nibbles & 0x0f0f) * steps + lowest);  // two at once, since neither passes 255
    codes[1] = (ivec)((nibbles >> 4 & 0x0f0f) * steps + lowest);
}

INLINE void widen_block(const amx_nibbles *restrict from, amx_block *restrict to) {
    UNROLLED for (int line = 0; line < AMX_LINES / 2; line++) {
        UNROLLED for (int column = 0; column < PANEL; column += LANES) {
            ivec codes[2];
            widen_line(from, line, column, codes);
            memcpy(to->lines[line][column], &codes[0], sizeof(ivec));
            memcpy(to->lines[line + AMX_LINES / 2][column], &codes[1], sizeof(ivec));
        }
    }
}

void amx_widen(const amx_nibbles *from, int blocks, amx_block *to) {
    for (int b = 0; b < blocks; b++) widen_block(from + b, to + b);
}

// What is not wanted soon is left in the second-level cache.
INLINE void run_errand(amx_errand *errand, int bytes, bool is_wanted_soon) {
    for (errand->credit += bytes; errand->credit > 0 && errand->at < errand->end; errand->credit -= ERRAND_RUNS * CACHE_LINE) {
        UNROLLED for (int run = 0; run < ERRAND_RUNS; run++) {
            const char *line = errand->at + run * errand->stride;
            if (line >= errand->end) break;
            is_wanted_soon ? __builtin_prefetch(line) : __builtin_prefetch(line, 0, 2);
        }
        if ((errand->at += CACHE_LINE) < errand->turn) continue;
        errand->at += (ERRAND_RUNS - 1) * errand->stride;
        errand->turn = errand->at + errand->stride;
    }
}

amx_errand amx_read_ahead(number_format format, const char *first, const char *end) {
    const int skew = (uintptr_t)first % MEMORY_PAGE;  // the processor's own prefetcher stops at a page's end
    amx_errand errand = {first - skew, first - skew + MEMORY_PAGE, end, MEMORY_PAGE, amx_block_bytes(format)};
    run_errand(&errand, ERRAND_RUNS * MEMORY_PAGE + skew, true);
    return errand;
}

#define ADD_PRODUCT(sums, left, right)       \
    do {                                     \
        if (format == BF16_DOT)              \
            _tile_dpbf16ps(sums, left, right); \
        else                                 \
            _tile_dpbsud(sums, left, right); \
    } while (0)

// With `is_stack`, `weights` lists the blocks' addresses.
INLINE void multiply(number_format format, amx_left left, const void *weights, bool is_stack, int blocks, bool accumulate,
                     amx_errand *errand, float *sums) {
    const bool is_tall = left.count > AMX_LINES;
    amx_errand own = errand ? *errand : (amx_errand){0};
    float *lower_sums = is_tall ? sums + AMX_LINES * PANEL : NULL;
    SETTLE(sums);
    if (accumulate) {
        _tile_loadd(0, sums, LINE_BYTES);
        _tile_loadd(1, sums + LANES, LINE_BYTES);
        if (is_tall) _tile_loadd(2, lower_sums, LINE_BYTES);
        if (is_tall) _tile_loadd(3, lower_sums + LANES, LINE_BYTES);
    } else {
        _tile_zero(0);
        _tile_zero(1);
        if (is_tall) _tile_zero(2);
        if (is_tall) _tile_zero(3);
    }

    // Nibbles are widened a block ahead, because a register cannot be loaded from stores that are under way.
    _Alignas(CACHE_LINE) amx_block widened[format == Q4_AMX ? 4 : 1];
    if (format == Q4_AMX) widen_block(weights, widened);
    for (int b = 0; b < blocks; b++, left.lines += CACHE_LINE) {
        if (format == Q4_AMX && b + 1 < blocks) widen_block((const amx_nibbles *)weights + b + 1, &widened[(b + 1) % 4]);
        const amx_block *block = format == Q4_AMX ? &widened[b % 4] : (const amx_block *)weights + b;
        if (!is_tall) run_errand(&own, own.pace / 2, true);
        if (is_stack) block = ((const void *const *)weights)[b];
        SETTLE(block);
        if (is_tall)  // many rows pass the same blocks, and must not push them out of the first-level cache
            _tile_stream_loadd(4, left.lines, left.stride);
        else
            _tile_loadd(4, left.lines, left.stride);
        _tile_loadd(6, block->lines[0][0], LINE_BYTES);
        ADD_PRODUCT(0, 4, 6);
        _tile_loadd(7, block->lines[0][LANES], LINE_BYTES);
        ADD_PRODUCT(1, 4, 7);
        if (is_tall) {
            _tile_stream_loadd(5, left.lines + AMX_LINES * left.stride, left.stride);
            ADD_PRODUCT(2, 5, 6);
            ADD_PRODUCT(3, 5, 7);
        }
        if (is_tall)
            run_errand(&own, own.pace, false);
        else
            run_errand(&own, own.pace / 2, true);
    }
    if (errand) *errand = own;

    _tile_stored(0, sums, LINE_BYTES);
    _tile_stored(1, sums + LANES, LINE_BYTES);
    if (is_tall) _tile_stored(2, lower_sums, LINE_BYTES);
    if (is_tall) _tile_stored(3, lower_sums + LANES, LINE_BYTES);
    SETTLE(sums);
}

void amx_multiply(number_format format, amx_left left, const void *weights, int blocks, bool accumulate, amx_errand *errand,
                  float *sums) {
    if (format == BF16_DOT) multiply(BF16_DOT, left, weights, false, blocks, accumulate, errand, sums);
    if (format == Q8_AMX) multiply(Q8_AMX, left, weights, false, blocks, accumulate, errand, sums);
    if (format == Q4_AMX) multiply(Q4_AMX, left, weights, false, blocks, accumulate, errand, sums);
}

void amx_multiply_stack(amx_left left, const void *const *blocks, int count, float *sums) {
    multiply(BF16_DOT, left, blocks, true, count, false, NULL, sums);
}

INLINE void read_lines(number_format format, const void *block, int line, int column, ivec codes[2]) {
    if (format == Q4_AMX)
        widen_line(block, line, column, codes);
    else
        UNROLLED for (int i = 0; i < 2; i++) codes[i] = (ivec)load(((const amx_block *)block)->lines[line + i * AMX_LINES / 2][column]);
}

// The same integers, for so few rows that vectors keep up with the memory.
INLINE void multiply_in_vectors(number_format format, int rows, amx_left left, const char *block, int blocks, amx_errand *errand,
                                float *sums) {
    amx_errand own = *errand;
    ivec totals[MOST_ROWS_IN_VECTORS][PANEL_VECTORS][2] = {0};
    for (; blocks; blocks--, block += amx_block_bytes(format), left.lines += CACHE_LINE) {
        UNROLLED for (int line = 0; line < AMX_LINES / 2; line++) {
            if (line % 2 == 0) run_errand(&own, own.pace / 4, true);
            UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
                ivec codes[2];
                read_lines(format, block, line, v * LANES, codes);
                UNROLLED for (int i = 0; i < 2 * rows; i++) {
                    const ivec x = (ivec)repeat_lane(left.lines + i / 2 * left.stride + 4 * line + i % 2 * CACHE_LINE / 2);
                    totals[i / 2][v][i % 2] = dot_bytes(totals[i / 2][v][i % 2], codes[i % 2], x);
                    KEEP_IN_REGISTER(totals[i / 2][v][i % 2]);
                }
            }
        }
    }
    *errand = own;
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < PANEL_VECTORS; v++)
            store(sums + r * PANEL + v * LANES, (vec)((uvec)totals[r][v][0] + (uvec)totals[r][v][1]));
}

void amx_scale(number_format format, int rows, const char *staged, size_t stride, const void *panel, float *sums) {
    if (format == BF16_DOT) return;
    const vec units[] = {load(panel), load((const float *)panel + LANES)};
    for (int r = 0; r < rows; r++, staged += stride) {
        const amx_row row = *(const amx_row *)staged;
        UNROLLED for (int v = 0; v < PANEL_VECTORS; v++, sums += LANES) {
            const ivec exact = (ivec)((uvec)load(sums) - (uint32_t)row.excess);  // either may have wrapped
            store(sums, __builtin_convertvector(exact, vec) * (units[v] * row.scale));
        }
    }
}

void amx_multiply_panel(number_format format, int rows, const char *staged, const char *panel, int depth, amx_errand *errand,
                        float *sums) {
    const amx_left left = {staged + sizeof(amx_row), amx_row_bytes(format, depth), rows};
    const void *weights = panel + amx_offset(format, 0);
    const int blocks = amx_blocks(format, depth);
    if (format == Q4_AMX && rows == 1)
        multiply_in_vectors(Q4_AMX, 1, left, weights, blocks, errand, sums);
    else if (format == Q4_AMX && rows == 2)
        multiply_in_vectors(Q4_AMX, 2, left, weights, blocks, errand, sums);
    else if (format == Q8_AMX && rows == 1)
        multiply_in_vectors(Q8_AMX, 1, left, weights, blocks, errand, sums);
    else
        amx_multiply(format, left, weights, blocks, false, errand, sums);
    amx_scale(format, rows, staged, left.stride, panel, sums);
}

#endif
