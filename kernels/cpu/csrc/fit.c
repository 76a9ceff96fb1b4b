// Fitting blocks of codes to a matrix (see quantize.py, and reference/fitting.py for the same in NumPy).
//
// Each lane has a column of its own, and no product is fused, so every build gives the same codes.
#include "columns.h"
#include "vector_math.h"

#define TINY 1e-30f

typedef struct {
    matrix_view matrix;
    int32_t bits;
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

INLINE vec step_of(vec x, grid grid, float top_code) {
    return nearest(within(x * (1 / grid.scale), -grid.zero, top_code - grid.zero));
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
    for (int lane = 0; lane < min(LANES, op->matrix.columns - first_column); lane++) {
        const int64_t at = (int64_t)(first_column + lane) * ceil_div(op->matrix.depth, BLOCK) + block;
        op->scales[at] = stored[lane];
        op->zeros[at] = best.zero[lane];
        for (int word = 0; word < bits; word++) {
            const uint32_t codes = words[word][lane];
            memcpy(op->codes + (at * bits + word) * sizeof codes, &codes, sizeof codes);
        }
    }
}

EXPORT void gr_fit(const fit_args *op) {
    const matrix_view *matrix = &op->matrix;
    // So many columns go down together that, whichever way the matrix lies, a cache line is fetched once.
    const int band = matrix->depth_stride < matrix->column_stride ? LANES : 256;
    for (int first = 0; first < matrix->columns; first += band)
        for (int block = 0; block * BLOCK < matrix->depth; block++)
            for (int column = first; column < min(first + band, matrix->columns); column += LANES) {
                vec numbers[BLOCK];
                read_block(matrix, column, block, numbers);
                for (int i = 0; i < BLOCK; i++) numbers[i] *= op->gains[block * BLOCK + i];
                if (op->bits == 4) fit_block(4, op, column, block, numbers);
                if (op->bits == 8) fit_block(8, op, column, block, numbers);
            }
}
