// LowRank, as two kernels: down to the rank, and up again. low_rank.py lays out the factors.
//
// Rows that have the same adapter are multiplied together, so that a step reads its factors once.
// Each lane sums one output in order of depth, so a row's bits do not depend on its group.
#include "tile.h"

enum { STRIP = 16, STRIP_VECTORS = STRIP / LANES, WINDOW_ROWS = 64 };

typedef struct {
    int64_t down, up;
    int32_t rank, first, width;
    float scale;
} piece;

typedef struct {
    rows_view x, out, bias, low;  // bias.data may be null
    const char *packed;
    int32_t parts, format;
} low_rank_args;

typedef struct {
    int adapter, count, rows[TILE_ROWS];
} group;

static int adapter_of(const step *step, int row) { return segment_of(step, origin_of(step, row))->adapter; }

// A task is one thread's share of a window of rows.
static int count_shares(const void *args, const step *step) { return ceil_div(step->rows, WINDOW_ROWS) * step->threads; }

static uint64_t rows_in_window(const step *step, int start) { return UINT64_MAX >> max(0, start + WINDOW_ROWS - step->rows); }

// Takes the first of the rows that are `left`, and up to a tile's worth of others with its adapter.
static group next_group(const step *step, int start, uint64_t *left) {
    group found = {.adapter = adapter_of(step, start + __builtin_ctzll(*left))};
    for (uint64_t rest = *left; rest && found.count < TILE_ROWS; rest &= rest - 1) {
        const int place = __builtin_ctzll(rest);
        if (adapter_of(step, start + place) != found.adapter) continue;
        found.rows[found.count++] = start + place;
        *left ^= (uint64_t)1 << place;
    }
    return found;
}

static const piece *piece_of(const low_rank_args *op, const group *group, int part) {
    return (const piece *)op->packed + group->adapter * op->parts + part;
}

static rows_view low_rows(const low_rank_args *op, int part) {
    return (rows_view){op->low.data + part * (op->low.width / op->parts), op->low.stride, 0};
}

typedef vec strip_sums[TILE_ROWS][STRIP_VECTORS];

// sums = the group's rows of `left` @ one strip of the matrix
INLINE void multiply_strip(number_format format, int height, const group *group, rows_view left, const char *matrix,
                           int strip, int depth, strip_sums sums) {
    const int bytes = format_bytes(format);
    const char *numbers = matrix + (size_t)strip * depth * STRIP * bytes;
    const float *rows[TILE_ROWS];
    UNROLLED for (int r = 0; r < height; r++) {
        rows[r] = row_of(left, group->rows[r]);
        UNROLLED for (int v = 0; v < STRIP_VECTORS; v++) sums[r][v] = (vec){0};
    }
    for (int k = 0; k < depth; k++, numbers += STRIP * bytes) {
        __builtin_prefetch(numbers + 2 * FAR_BYTES);
        UNROLLED for (int v = 0; v < STRIP_VECTORS; v++) {
            const char *own = numbers + v * LANES * bytes;
            const vec weights = format == F32 ? load(own) : from_f16(load_halves(own));
            UNROLLED for (int r = 0; r < height; r++) sums[r][v] = fmadd(splat(rows[r][k]), weights, sums[r][v]);
        }
    }
}

INLINE void lower_strip(number_format format, int height, const low_rank_args *op, const group *group, int part, int strip) {
    strip_sums sums;
    multiply_strip(format, height, group, op->x, op->packed + piece_of(op, group, part)->down, strip, op->x.width, sums);
    UNROLLED for (int r = 0; r < height; r++)
        UNROLLED for (int v = 0; v < STRIP_VECTORS; v++)
            store(row_of(low_rows(op, part), group->rows[r]) + strip * STRIP + v * LANES, sums[r][v]);
}

INLINE void raise_strips(number_format format, int height, const low_rank_args *op, const group *group, int part, int first, int end) {
    const piece own = *piece_of(op, group, part);
    const rows_view low = low_rows(op, part), out = op->out, bias = op->bias;
    for (int strip = first; strip < end; strip++) {
        strip_sums sums;
        multiply_strip(format, height, group, low, op->packed + own.up, strip, own.rank, sums);
        UNROLLED for (int v = 0; v < STRIP_VECTORS; v++) {
            const int column = strip * STRIP + v * LANES, left = own.width - column;
            if (left <= 0) break;
            const vec added = bias.data ? load_some(bias.data + own.first + column, left) : splat(-0.f);
            UNROLLED for (int r = 0; r < height; r++)
                store_some(row_of(out, group->rows[r]) + own.first + column, fmadd(sums[r][v], splat(own.scale), added), left);
        }
    }
}

#define SPECIALIZED(function, op, group, ...)                                              \
    if ((op)->format == F32) {                                                             \
        WITH_CONSTANT_HEIGHT((group)->count, function(F32, HEIGHT, op, group, __VA_ARGS__)) \
    } else {                                                                               \
        WITH_CONSTANT_HEIGHT((group)->count, function(F16, HEIGHT, op, group, __VA_ARGS__)) \
    }

// A piece has only a strip or two, so threads take those by turns.
static void lower_share(const void *args, const step *step, int task) {
    const low_rank_args *op = args;
    const int start = task / step->threads * WINDOW_ROWS;
    int turn = task;
    for (uint64_t left = rows_in_window(step, start); left;) {
        const group own = next_group(step, start, &left);
        for (int part = 0; part < op->parts; part++)
            for (int strip = 0; strip * STRIP < piece_of(op, &own, part)->rank; strip++)
                if (turn++ % step->threads == 0) { SPECIALIZED(lower_strip, op, &own, part, strip) }
    }
}

static void raise_share(const void *args, const step *step, int task) {
    const low_rank_args *op = args;
    const int start = task / step->threads * WINDOW_ROWS, share = task % step->threads;
    for (uint64_t left = rows_in_window(step, start); left;) {
        const group own = next_group(step, start, &left);
        for (int part = 0; part < op->parts; part++) {
            const int strips = ceil_div(piece_of(op, &own, part)->width, STRIP);
            SPECIALIZED(raise_strips, op, &own, part, strips * share / step->threads, strips * (share + 1) / step->threads)
        }
    }
}

EXPORT const kernel gr_low_rank_down = {count_shares, lower_share};
EXPORT const kernel gr_low_rank_up = {count_shares, raise_share};
