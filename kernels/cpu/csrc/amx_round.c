// Rounding both sides of a product for amx.h: rows as they are used, and weights when they are packed.
//
// For integers, both sides first take the same rotation along the whole depth, which leaves their product as it was:
// a fixed sign for each depth, and then a mixing along each prime factor of the depth.
#include "amx.h"
#include "columns.h"
#include "dots.h"
#include "vector_math.h"

#if defined(GR_AMX)

// In their top bits, the signs of LANES depths. Without them a row's mean would gather in one place.
INLINE uvec signs_of(int vector) {
    uint32_t hash = (vector + 1) * 0x9e3779b1u;
    hash = (hash ^ hash >> 15) * 0x85ebca6bu;
    return (hash + (uvec){0}) << (uvec)lane_numbers() & 0x80000000;
}

// Hadamard's transform of four vectors. It doubles lengths.
INLINE void mix_four(vec *x, int stride) {
    const vec a = x[0] + x[stride], b = x[0] - x[stride], c = x[2 * stride] + x[3 * stride], d = x[2 * stride] - x[3 * stride];
    x[0] = a + c, x[stride] = b + d, x[2 * stride] = a - c, x[3 * stride] = b - d;
}

INLINE void mix_two(vec *x, int stride) {
    const vec a = x[0], b = x[stride];
    x[0] = a + b, x[stride] = a - b;
}

// An odd number has no such transform, but a reflection mixes a few nearly as well.
INLINE void reflect(vec *x, int stride, int count) {
    vec sum = x[0];
    for (int i = 1; i < count; i++) sum += x[i * stride];
    for (int i = 0; i < count; i++) x[i * stride] = fmadd(sum, splat(-2.f / count), x[i * stride]);
}

#define FOR_EACH_SET(size) \
    for (vec *group = x; group < x + count; group += (size) * stride) \
        for (vec *set = group; set < group + stride; set++)

// Mixes `count` vectors, lane by lane. Runs of `stride` are mixed already.
static void mix(vec *x, int count, int stride) {
    for (; count / stride % 4 == 0; stride *= 4) FOR_EACH_SET(4) mix_four(set, stride);
    for (; count / stride % 2 == 0; stride *= 2) FOR_EACH_SET(2) mix_two(set, stride);
    for (; count / stride % 3 == 0; stride *= 3) FOR_EACH_SET(3) reflect(set, stride, 3);
    for (int prime = 5; stride < count; prime += 2)
        for (; count / stride % prime == 0; stride *= prime) FOR_EACH_SET(prime) reflect(set, stride, prime);
}

INLINE vec mix_lanes(vec x) {
    UNROLLED for (int distance = 1; distance < LANES; distance *= 2)
        x = fmadd(x, blend((lane_numbers() & distance) != 0, splat(-1), splat(1)), swap_lanes(x, distance));
    return x;
}

// As integers, in which NaN and infinity are the largest, so that they reach the result through a scale.
INLINE vec larger_magnitude(vec x, vec top) { return (vec)_mm512_max_epi32((__m512i)((uvec)x & 0x7fffffff), (__m512i)top); }

INLINE void store_bytes(char *to, const vec x[4], float factor, ivec *sums) {
    __m512i codes[4];
    UNROLLED for (int v = 0; v < 4; v++) codes[v] = (__m512i)((uvec)fmadd(x[v], splat(factor), splat(ROUNDER)) - (uvec)splat(ROUNDER));
    const __m512i packed = _mm512_packs_epi16(_mm512_packs_epi32(codes[0], codes[1]), _mm512_packs_epi32(codes[2], codes[3]));
    const ivec order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};  // packing goes by quarters
    const ivec bytes = (ivec)_mm512_permutexvar_epi32((__m512i)order, packed);
    memcpy(to, &bytes, sizeof bytes);
    *sums = dot_bytes(*sums, (ivec){0} + 0x01010101, bytes);
}

static void stage_bytes(const float *x, const float *next, int depth, const row_norm *norm, row_moments moments, amx_row *row) {
    const int count = 4 * amx_blocks(Q8_AMX, depth);
    vec numbers[count], tops[4] = {0};
    for (int first = 0; first < count; first += 4) {
        vec four[4];
        UNROLLED for (int v = 0; v < 4; v++) {
            const int i = (first + v) * LANES;
            __builtin_prefetch(next + i, 0, 2);
            four[v] = mix_lanes((vec)((uvec)prepared(x, i, depth, norm, moments) ^ signs_of(first + v)));
        }
        mix_four(four, 1);
        UNROLLED for (int v = 0; v < 4; v++) numbers[first + v] = four[v];
    }
    mix(numbers, count, 4);

    for (int first = 0; first < count; first += 4)
        UNROLLED for (int v = 0; v < 4; v++) tops[v] = larger_magnitude(numbers[first + v], tops[v]);
    vec top = splat(0x1p-100f);
    UNROLLED for (int v = 0; v < 4; v++) top = larger_magnitude(tops[v], top);
    UNROLLED for (int half = LANES / 2; half; half /= 2) top = larger_magnitude(swap_lanes(top, half), top);
    const float scale = top[0] / INT8_MAX;

    ivec sums = {0};
    for (int first = 0; first < count; first += 4) store_bytes(row->lines[first / 4], numbers + first, 1 / scale, &sums);
    UNROLLED for (int half = LANES / 2; half; half /= 2) sums += (ivec)swap_lanes((vec)sums, half);
    row->scale = scale, row->excess = (uint32_t)sums[0] * AMX_ZERO;
}

void amx_stage(number_format format, const float *x, const float *next, int depth, const row_norm *norm, amx_row *row) {
    const row_norm own = *norm;  // the compiler cannot tell that the stores leave it alone
    const row_moments moments = own.weight ? moments_of(x, &own) : (row_moments){0};
    if (format != BF16_DOT) {
        stage_bytes(x, next, depth, &own, moments, row);
        return;
    }
    for (int i = 0; i < depth; i += BLOCK) {
        UNROLLED for (int v = 0; v < BLOCK; v += LANES) __builtin_prefetch(next + i + v, 0, 2);
        store_bf16(row->lines[i / BLOCK], prepared(x, i, depth, &own, moments), prepared(x, i + LANES, depth, &own, moments));
    }
}

// Weights have a column in each lane.

INLINE uvec as_integers(vec x) { return (uvec)fmadd(x, splat(1), splat(ROUNDER)) & 0xff; }

// Leaves the columns' rotated numbers in the range of the codes, and returns their scales.
static vec rotate_columns(const matrix_view *matrix, const float *gains, int column, int count, vec *x) {
    for (int first = 0; first < count; first += BLOCK) read_block(matrix, column, first / BLOCK, x + first);
    const float shrink = 1.f / (count & -count);  // for what Hadamard's transforms add on both sides
    for (int first = 0; first < count; first += LANES) {
        const vec factors = (vec)((uvec)(load(gains + first) * shrink) ^ signs_of(first / LANES));
        for (int i = 0; i < LANES; i++) x[first + i] *= factors[i];
    }
    mix(x, count, 1);
    vec top = splat(0x1p-100f);
    for (int i = 0; i < count; i++) top = larger_magnitude(x[i], top);
    const vec scales = top / INT8_MAX, factors = 1 / scales;
    for (int i = 0; i < count; i++) x[i] = fmadd(x[i], factors, splat(AMX_ZERO));
    return scales;
}

static void round_to_bytes(const vec *x, int place, amx_block *block) {
    for (int line = 0; line < AMX_LINES; line++) {
        uvec codes = {0};
        UNROLLED for (int i = 0; i < 4; i++) codes |= as_integers(x[4 * line + i]) << 8 * i;
        memcpy(block->lines[line][place], &codes, sizeof codes);
    }
}

typedef struct {
    vec step, lowest;
} grid;

// Where a half of the lanes has its `i`th number.
INLINE int depth_of(int i) { return i / 2 * 4 + i % 2; }
INLINE vec nibble_of(vec x, grid grid) { return nearest(within((x - grid.lowest) * (1 / grid.step), splat(0), splat(15))); }
INLINE vec lowest_near(vec wanted, vec step) { return nearest(within(wanted, splat(0), 255 - 15 * step)); }

// Tries the steps around that which spans the numbers, each at a few places, which it then moves by their mean error.
static grid best_grid(const vec *x) {
    vec low = x[0], high = x[0], least = splat(INFINITY);
    for (int i = 1; i < BLOCK; i++) low = smaller(x[depth_of(i)], low), high = larger(x[depth_of(i)], high);
    grid best = {splat(1), splat(0)};
    for (int trial = 0; trial < 9; trial++) {
        grid tried = {.step = within(nearest((high - low) / 15.5f) + (float)(trial / 3 - 1), splat(1), splat(17))};
        tried.lowest = lowest_near((high + low) / 2 - tried.step * (7.5f + (trial % 3 - 1) / 3.f), tried.step);
        vec sum = {0}, squares = {0};
        for (int i = 0; i < BLOCK; i++) {
            const vec error = fmadd(nibble_of(x[depth_of(i)], tried), -tried.step, x[depth_of(i)] - tried.lowest);
            sum += error, squares = fmadd(error, error, squares);
        }
        const vec move = lowest_near(tried.lowest + sum / BLOCK, tried.step) - tried.lowest;
        squares += move * (move * BLOCK - 2 * sum);
        const ivec is_better = squares < least;
        least = blend(is_better, squares, least);
        best = (grid){blend(is_better, tried.step, best.step), blend(is_better, tried.lowest + move, best.lowest)};
    }
    return best;
}

static void round_to_nibbles(const vec *x, int place, amx_nibbles *block) {
    uvec grids = {0}, lines[AMX_LINES / 2] = {0};
    for (int half = 0; half < 2; half++, x += 2) {
        const grid best = best_grid(x);
        grids |= (as_integers(best.step) | as_integers(best.lowest) << 8) << 16 * half;
        for (int i = 0; i < BLOCK; i++)
            lines[i / 2 % 8] |= as_integers(nibble_of(x[depth_of(i)], best)) << (16 * half + i % 2 * 8 + i / 16 * 4);
    }
    memcpy(block->grids[place], &grids, sizeof grids);
    for (int line = 0; line < AMX_LINES / 2; line++) memcpy(block->lines[line][place], &lines[line], sizeof(uvec));
}

// The matrix is whole panels wide and whole blocks deep. Each depth's weights are first multiplied by its gain.
// `room` is for a vector at each depth, and one more.
EXPORT void gr_round_for_amx(const matrix_view *matrix, const float *gains, number_format format, char *room, char *panels) {
    vec *scratch = (vec *)(room + -(uintptr_t)room % sizeof(vec));
    const int blocks = amx_blocks(format, matrix->depth);
    for (int column = 0; column < matrix->columns; column += LANES) {
        char *panel = panels + column / PANEL * amx_panel_bytes(format, matrix->depth);
        store((float *)panel + column % PANEL, rotate_columns(matrix, gains, column, matrix->depth, scratch));
        for (int b = 0; b < blocks; b++) {
            void *block = panel + amx_offset(format, b);
            if (format == Q8_AMX)
                round_to_bytes(scratch + b * 2 * BLOCK, column % PANEL, block);
            else
                round_to_nibbles(scratch + b * 2 * BLOCK, column % PANEL, block);
        }
    }
}

#endif
