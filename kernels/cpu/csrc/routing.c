// The small operations around a mixture's experts: TopK, Softmax and Mix.
#include "row_tasks.h"

typedef struct {
    rows_view x, out;
} unary_args;

// An insertion sort that keeps only the best. Most numbers fail its first comparison.
static void top_k(const void *args, const step *step, int task) {
    const unary_args *op = args;
    const int count = op->out.width / 2;
    FOR_TASK_ROWS(row) {
        float *values = row_of(op->out, row), *columns = values + count;
        for (int column = 0; column < op->x.width; column++) {
            const float given = row_of(op->x, row)[column], value = given == given ? given : -INFINITY;
            int place = min(column, count);
            for (; place > 0 && value > values[place - 1]; place--)
                if (place < count) values[place] = values[place - 1], columns[place] = columns[place - 1];
            if (place < count) values[place] = value, columns[place] = column;
        }
    }
}

static void softmax(const void *args, const step *step, int task) {
    const unary_args *op = args;
    const int width = op->x.width;
    FOR_TASK_ROWS(row) {
        const float *x = row_of(op->x, row);
        float *out = row_of(op->out, row);
        vec tops = splat(-INFINITY), totals = {0};
        for (int i = 0; i < width; i += LANES) tops = larger(load_or(x + i, width - i, -INFINITY), tops);
        const float top = lane_max(tops);
        for (int i = 0; i < width; i += LANES) {
            vec weights = exponential(load_or(x + i, width - i, -INFINITY) - top);
            store_some(out + i, weights, width - i);
            totals += weights;
        }
        const float total = lane_sum(totals);
        for (int i = 0; i < width; i += LANES) store_some(out + i, load_some(out + i, width - i) / total, width - i);
    }
}

typedef struct {
    rows_view parts, weights, residual, out;  // residual.data may be null
    int32_t sums;
} mix_args;

static void mix(const void *args, const step *step, int task) {
    const mix_args *op = args;
    const int width = op->out.width / op->sums, count = op->weights.width / op->sums;
    FOR_TASK_ROWS(row) {
        for (int sum = 0; sum < op->sums; sum++) {
            const float *parts = row_of(op->parts, row), *weights = row_of(op->weights, row) + sum * count;
            for (int i = 0; i < width; i += LANES) {
                const int column = sum * width + i;
                vec y = op->residual.data ? load_some(row_of(op->residual, row) + column, width - i) : (vec){0};
                for (int part = 0; part < count; part++)
                    y = fmadd(splat(weights[part]), load_some(parts + part * width + i, width - i), y);
                store_some(row_of(op->out, row) + column, y, width - i);
            }
        }
    }
}

EXPORT const kernel gr_top_k = {count_row_runs, top_k};
EXPORT const kernel gr_softmax = {count_row_runs, softmax};
EXPORT const kernel gr_mix = {count_row_runs, mix};
