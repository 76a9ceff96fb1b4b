// Fitting blocks of codes to a matrix (see quantize.py, and reference/fitting.py for the same in NumPy).
//
// Each lane has a column of its own, and no product is fused, so every build gives the same codes.
#include "kernel.h"
#include "simd.h"
#include "vector_math.h"

#define TINY 1e-30f

typedef struct {
    const char *matrix;
    int64_t depth_stride, column_stride;  // in bytes
    int32_t depth, columns, format, bits;
    const float *ranges;
    int32_t range_count;
    const float *gains, *importance;  // padded to whole blocks
    uint8_t *codes;                   // these three are blocks.py's Blocks
    uint16_t *scales;
    uint8_t *zeros;
} fit_args;

// A number is (code - zero) * scale, and code - zero is its step.
typedef struct {
    vec scale, zero;
} grid;

INLINE vec nearest(vec x) { return (x + ROUNDER) - ROUNDER; }
INLINE vec within(vec x, vec low, vec high) { return smaller(larger(x, low), high); }
INLINE vec step_of(vec x, grid grid, float top_code) {
    return nearest(within(x * (1 / grid.scale), -grid.zero, top_code - grid.zero));
}

// Past the matrix's edges there are zeros.
INLINE void read_block(number_format format, const fit_args *op, int first_column, int block, vec *numbers) {
    union {
        vec floats[BLOCK];
        hvec halves[BLOCK];
    } raw = {0};
    const int size = format_bytes(format), depths = min(BLOCK, op->depth - block * BLOCK);
    const int64_t stride = op->depth_stride;
    for (int lane = 0; lane < min(LANES, op->columns - first_column); lane++) {
        const char *from = op->matrix + (first_column + lane) * op->column_stride + block * BLOCK * stride;
        for (int i = 0; i < depths; i++) memcpy((char *)&raw + (i * LANES + lane) * size, from + i * stride, size);
    }
    for (int i = 0; i < BLOCK; i++) {
        const vec x = format == F32 ? raw.floats[i] : format == F16 ? from_f16(raw.halves[i]) : from_bf16(raw.halves[i]);
        numbers[i] = x * op->gains[block * BLOCK + i];
    }
}

// The grid with the least weighted squared error.
static grid search(const fit_args *op, const vec *numbers, const float *importance, float top_code) {
    vec low = {0}, high = {0}, best_fit = splat(-1);
    for (int i = 0; i < BLOCK; i++) low = smaller(numbers[i], low), high = larger(numbers[i], high);

    grid best = {splat(1), splat(0)};
    for (int r = 0; r < op->range_count; r++) {
        grid tried = {.scale = larger((high - low) * (op->ranges[r] / top_code), splat(TINY))};
        tried.zero = nearest(within((top_code - (high + low) / tried.scale) / 2, splat(0), splat(top_code)));
        vec agreement = {0}, squares = {0};
        for (int i = 0; i < BLOCK; i++) {
            const vec step = step_of(numbers[i], tried, top_code), weighted = step * importance[i];
            agreement += weighted * numbers[i];
            squares += weighted * step;
        }
        const vec scale = agreement / larger(squares, splat(TINY)), explained = agreement * scale;  // least squares
        const ivec is_better = explained > best_fit;
        best_fit = blend(is_better, explained, best_fit);
        best = (grid){blend(is_better, scale, best.scale), blend(is_better, tried.zero, best.zero)};
    }
    return best;
}

INLINE void fit_block(int bits, const fit_args *op, int first_column, int block, const vec *numbers) {
    const float top_code = (1 << bits) - 1;
    grid best = search(op, numbers, op->importance + block * BLOCK, top_code);
    const hvec stored = to_f16(within(best.scale, splat(0x1p-24f), splat(65504)));
    best.scale = from_f16(stored);

    uvec words[BLOCK / 4] = {0};  // each lane's codes, the first in the lowest bits
    for (int word = 0; word < bits; word++) {
        UNROLLED for (int i = 0; i < 32 / bits; i++) {
            const vec code = step_of(numbers[word * 32 / bits + i], best, top_code) + best.zero;
            words[word] |= (uvec)__builtin_convertvector(code, ivec) << i * bits;
        }
    }
    for (int lane = 0; lane < min(LANES, op->columns - first_column); lane++) {
        const int64_t at = (int64_t)(first_column + lane) * ceil_div(op->depth, BLOCK) + block;
        op->scales[at] = stored[lane];
        op->zeros[at] = best.zero[lane];
        for (int word = 0; word < bits; word++) {
            const uint32_t codes = words[word][lane];
            memcpy(op->codes + (at * bits + word) * sizeof codes, &codes, sizeof codes);
        }
    }
}

EXPORT void gr_fit(const fit_args *op) {
    enum { BAND = 64 };  // of columns: whichever way the matrix lies, a cache line is then fetched once
    for (int band = 0; band < op->columns; band += BAND)
        for (int block = 0; block * BLOCK < op->depth; block++)
            for (int column = band; column < min(band + BAND, op->columns); column += LANES) {
                vec numbers[BLOCK];
                if (op->format == F32) read_block(F32, op, column, block, numbers);
                if (op->format == F16) read_block(F16, op, column, block, numbers);
                if (op->format == BF16) read_block(BF16, op, column, block, numbers);
                if (op->bits == 4) fit_block(4, op, column, block, numbers);
                if (op->bits == 8) fit_block(8, op, column, block, numbers);
            }
}
