// The matrix product on Intel's AMX, whose registers are matrices of up to 16 lines of 64 bytes.
//
// A sum stays in its register down the whole depth, where no scale can reach it. So the integer formats have only one
// scale for each row and each column. That is enough once both sides are rotated, which spreads outliers evenly.
// A register's rows never mix and integer sums are exact, so a row's bits do not depend on the others.
#pragma once

#include "tile.h"

#if defined(GR_AMX)
static inline bool runs_on_amx(number_format format) { return format == BF16_DOT || format == Q8_AMX || format == Q4_AMX; }
#else
#define runs_on_amx(format) false  // so that nothing calls what this build lacks, even unoptimised
#endif

enum { AMX_LINES = 16, AMX_ROWS = 2 * AMX_LINES, AMX_ZERO = 128 };

// 32 depths of a panel in BF16_DOT, or 64 in Q8_AMX, whose codes are AMX_ZERO too high.
typedef struct {
    uint8_t lines[AMX_LINES][PANEL][4];
} amx_block;

// The same in Q4_AMX, with lines 8 to 15 in the high nibbles. Each half of a lane has a grid for its 32 nibbles,
// on which they stand for the codes of Q8_AMX: lowest + nibble * step.
typedef struct {
    struct {
        uint8_t step, lowest;
    } grids[PANEL][2];
    uint8_t lines[AMX_LINES / 2][PANEL][4];
} amx_nibbles;

// A row of activations. Those of a step lie one after another, so that a product may start at any.
typedef struct {
    float scale;
    int32_t excess;  // what AMX_ZERO adds to each of its sums
    char padding[CACHE_LINE - 8], lines[][CACHE_LINE];
} amx_row;

static inline int amx_blocks(number_format format, int depth) { return ceil_div(depth, format == BF16_DOT ? BLOCK : 2 * BLOCK); }
static inline size_t amx_block_bytes(number_format format) { return format == Q4_AMX ? sizeof(amx_nibbles) : sizeof(amx_block); }

// An odd number of lines, or a register's would compete for a few sets of the cache.
static inline size_t amx_row_bytes(number_format format, int depth) { return ((1 + amx_blocks(format, depth)) | 1) * CACHE_LINE; }

// A panel of integers begins with a scale for each column.
static inline size_t amx_offset(number_format format, int block) {
    return (format == BF16_DOT ? 0 : PANEL * sizeof(float)) + block * amx_block_bytes(format);
}

static inline size_t amx_panel_bytes(number_format format, int depth) { return amx_offset(format, amx_blocks(format, depth)); }

// Some rows, from the line at which a product starts.
typedef struct {
    const char *lines;
    size_t stride;
    int count;
} amx_left;

// Memory that products send for while they run. It comes a third faster from several pages at once, so four runs of
// `stride` bytes are read side by side, and then the next four.
typedef struct {
    const char *at, *turn, *end;
    size_t stride;
    int pace, credit;  // in bytes; each block of a product earns `pace`
} amx_errand;

enum { ERRAND_RUNS = 4 };

// For weights that are about to be multiplied, from first to last. It sends for the first of them at once.
amx_errand amx_read_ahead(number_format format, const char *first, const char *end);

// GCC does not know what memory AMX's instructions read and write.
#define SETTLE(memory) __asm__ volatile("" : : "r"(memory) : "memory")

// A task's products lie between these two, since other code on its thread may use the registers too.
// They take AMX_LINES or AMX_ROWS rows at once, whatever follows the last, unless `rows` is fewer.
void amx_open(int rows);
void amx_close(void);

// Normalises `x`, if `norm` has a weight, and rounds it. Meanwhile it fetches the row at `next`.
void amx_stage(number_format format, const float *x, const float *next, int depth, const row_norm *norm, amx_row *row);

// sums (+)= left @ some blocks of a panel. The rows of `sums` are PANEL apart. But for BF16_DOT they hold integers.
void amx_multiply(number_format format, amx_left left, const void *weights, int blocks, bool accumulate, amx_errand *errand,
                  float *sums);

// sums = left @ blocks of BF16_DOT that lie apart.
void amx_multiply_stack(amx_left left, const void *const *blocks, int count, float *sums);

// After the last block.
void amx_scale(number_format format, int rows, const char *staged, size_t stride, const void *panel, float *sums);

// From Q4_AMX to Q8_AMX.
void amx_widen(const amx_nibbles *from, int blocks, amx_block *to);

// All of the above, for a few staged rows and a panel that comes from memory.
void amx_multiply_panel(number_format format, int rows, const char *staged, const char *panel, int depth, amx_errand *errand,
                        float *sums);
