// LowRank, and the way up again, which Linear takes for each panel while its sums are at hand.
//
// Rows that have the same adapter are multiplied together, so that a step reads its factors once.
// Each lane sums one output in order of depth, so a row's bits do not depend on its group.
#include "low_rank.h"

enum { STRIP_VECTORS = STRIP / LANES, WINDOW_ROWS = 64, AHEAD_BYTES = 2048 };

typedef struct {
    rows_view x;
    low_rank adapters;
} low_rank_args;

static int strips_down(const low_rank *adapters) { return adapters->low.width / STRIP; }

INLINE void add_rows(number_format format, int height, const row_group *group, const char *line, strip strip, int ahead, float *out) {
    const int bytes = format_bytes(format);
    vec sums[TILE_ROWS][STRIP_VECTORS] = {0};
    for (int k = strip.first; k < strip.first + strip.depth; k++, line += STRIP * bytes) {
        if (ahead) __builtin_prefetch(line + ahead);
        vec weights[STRIP_VECTORS];
        UNROLLED for (int v = 0; v < STRIP_VECTORS; v++)
            weights[v] = format == F32 ? load(line + v * LANES * bytes) : from_f16(load_halves(line + v * LANES * bytes));
        UNROLLED for (int r = 0; r < height; r++)
            UNROLLED for (int v = 0; v < STRIP_VECTORS; v++) sums[r][v] = fmadd(splat(group->in[r][k]), weights[v], sums[r][v]);
    }
    UNROLLED for (int r = 0; r < height; r++) {
        float *own = out + group->out[r];
        UNROLLED for (int v = 0; v < STRIP_VECTORS; v++) store(own + v * LANES, fmadd(sums[r][v], splat(strip.scale), load(own + v * LANES)));
    }
}

// The group's rows of `out` += its inputs @ one of its strips
INLINE void add_strip(const low_rank *adapters, const row_group *group, int number, int ahead, float *out) {
    const strip own = group->strips[number];
    if (!own.depth) return;
    if (adapters->format == F32) {
        WITH_CONSTANT_HEIGHT(group->count, add_rows(F32, HEIGHT, group, adapters->packed + own.at, own, ahead, out))
    } else {
        WITH_CONSTANT_HEIGHT(group->count, add_rows(F16, HEIGHT, group, adapters->packed + own.at, own, ahead, out))
    }
}

// Takes the first of the rows that are `left`, and the next few with its adapter. `own` has each row's.
static void next_group(const low_rank *adapters, const int *own, uint64_t *left, rows_view in, int64_t out_stride, row_group *group) {
    const int adapter = own[__builtin_ctzll(*left)];
    group->strips = (const strip *)adapters->packed + (size_t)adapter * adapters->strips;
    group->count = 0;
    for (uint64_t rest = *left; rest && group->count < TILE_ROWS; rest &= rest - 1) {
        const int row = __builtin_ctzll(rest);
        if (own[row] != adapter) continue;
        group->in[group->count] = row_of(in, row);
        group->out[group->count++] = row * out_stride;
        *left ^= (uint64_t)1 << row;
    }
}

static rows_view from_row(rows_view view, int row) { return (rows_view){row_of(view, row), view.stride, view.width}; }

void find_adapted(const low_rank *adapters, int first_row, int rows, adapted_rows *found) {
    found->adapters = adapters, found->count = 0;
    if (!adapters->packed) return;
    const rows_view low = from_row(adapters->low, first_row);
    int own[FEW_ROWS];
    uint64_t left = 0;
    for (int r = 0; r < rows; r++) {
        own[r] = row_of(low, r)[low.width - 1];
        left |= (uint64_t)(own[r] != 0) << r;
    }
    while (left) {
        row_group *group = &found->groups[found->count++];
        next_group(adapters, own, &left, low, PANEL, group);
        group->strips += strips_down(adapters);
    }
}

void add_low_rank(const adapted_rows *rows, int panel, tile *sums) {
    for (const row_group *group = rows->groups; group < rows->groups + rows->count; group++) {
        __builtin_prefetch(group->strips + 2 * panel + 5);  // the table too comes from memory
        for (int half = 0; half < 2; half++) add_strip(rows->adapters, group, 2 * panel + half, 0, (float *)sums + half * STRIP);
    }
}

// A task is one thread's share of a window of rows. An adapter has few strips, so threads take those by turns.
static int count_shares(const void *args, const step *step) { return ceil_div(step->rows, WINDOW_ROWS) * step->threads; }

static void lower_share(const void *args, const step *step, int task) {
    const low_rank_args *op = args;
    const int first = task / step->threads * WINDOW_ROWS, rows = min(WINDOW_ROWS, step->rows - first);
    const rows_view x = from_row(op->x, first), low = from_row(op->adapters.low, first);
    int own[WINDOW_ROWS], turn = task;
    for (int r = 0; r < rows; r++) own[r] = segment_of(step, origin_of(step, first + r))->adapter;
    for (uint64_t left = UINT64_MAX >> (WINDOW_ROWS - rows); left;) {
        const int adapter = own[__builtin_ctzll(left)];
        row_group group;
        next_group(&op->adapters, own, &left, x, low.stride, &group);
        for (int number = 0; number < strips_down(&op->adapters); number++) {
            if (turn++ % step->threads) continue;
            for (int r = 0; r < group.count; r++) {
                memset(low.data + group.out[r] + number * STRIP, 0, STRIP * sizeof(float));
                if (number == 0) low.data[group.out[r] + low.width - 1] = adapter;
            }
            add_strip(&op->adapters, &group, number, AHEAD_BYTES, low.data + number * STRIP);
        }
    }
}

EXPORT const kernel gr_low_rank = {count_shares, lower_share};
