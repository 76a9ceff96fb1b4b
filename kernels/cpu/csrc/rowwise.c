// The small operations: Normalize, NormScale, Rotate, Select, Map, Gather and CumSum.
#include "rotary.h"
#include "row_tasks.h"

static int one_task(const void *args, const step *step) { return 1; }

typedef struct {
    rows_view x, out;
    row_norm norm;
    rows_view residual;  // its data may be null
} normalize_args;

static void normalize(const void *args, const step *step, int task) {
    const normalize_args *op = args;
    const int width = op->x.width;
    FOR_TASK_ROWS(row) {
        float *out = row_of(op->out, row);
        for (int i = 0; i < width; i += op->norm.size) normalize_row(row_of(op->x, row) + i, &op->norm, out + i);
        for (int i = 0; op->residual.data && i < width; i += LANES)
            store_some(out + i, load_some(out + i, width - i) + load_some(row_of(op->residual, row) + i, width - i), width - i);
    }
}

static void norm_scale(const void *args, const step *step, int task) {
    const normalize_args *op = args;
    FOR_TASK_ROWS(row) {
        for (int run = 0; run < op->out.width; run++)
            row_of(op->out, row)[run] = moments_of(row_of(op->x, row) + run * op->norm.size, &op->norm).scale;
    }
}

typedef struct {
    rows_view x, cos, sin, out;
    row_norm norm;
    int32_t head_size, interleaved;
} rotate_args;

static void rotate(const void *args, const step *step, int task) {
    const rotate_args *op = args;
    FOR_TASK_ROWS(row) {
        for (int i = 0; i < op->x.width; i += op->head_size)
            rotate_head(row_of(op->x, row) + i, op->head_size, &op->norm, row_of(op->cos, row), row_of(op->sin, row),
                        op->cos.width, op->interleaved, row_of(op->out, row) + i);
    }
}

typedef struct {
    rows_view x, out;
    const int32_t *columns;
} select_args;

static void select_columns(const void *args, const step *step, int task) {
    const select_args *op = args;
    FOR_TASK_ROWS(row) {
        for (int i = 0; i < op->out.width; i++) row_of(op->out, row)[i] = row_of(op->x, row)[op->columns[i]];
    }
}

enum { COPY, SIGMOID, SILU, ADD, SUB, MUL, DIV, EQUAL, WHERE, GELU, GELU_TANH, TANH, SOFTPLUS, MAXIMUM, MINIMUM, COS, SIN, FLOOR, LOG, CLIP };

typedef struct {
    rows_view a, b, c, out;  // operands that the function lacks have width 0
    int32_t function;
} map_args;

INLINE vec operand(rows_view view, int row, int column) {
    if (view.width > 1) return load_some(row_of(view, row) + column, view.width - column);
    return splat(view.width ? *row_of(view, row) : 0);
}

// Rotary angles reach millions of radians, which only libm's exact reduction brings back to one turn.
INLINE vec each_lane(float (*function)(float), vec x) {
    for (int i = 0; i < LANES; i++) x[i] = function(x[i]);
    return x;
}

INLINE vec apply(int function, vec a, vec b, vec c) {
    switch (function) {
        case SIGMOID: return sigmoid(a);
        case SILU: return silu(a);
        case ADD: return a + b;
        case SUB: return a - b;
        case MUL: return a * b;
        case DIV: return a / b;
        case EQUAL: return blend(a == b, splat(1), splat(0));
        case WHERE: return blend(a != 0, b, c);
        case GELU: return gelu(a);
        case GELU_TANH: return gelu_tanh(a);
        case TANH: return hyperbolic_tangent(a);
        case SOFTPLUS: return softplus(a);
        case MAXIMUM: return larger(a, b);
        case MINIMUM: return smaller(a, b);
        case CLIP: return smaller(larger(a, b), c);
        case COS: return each_lane(cosf, a);
        case SIN: return each_lane(sinf, a);
        case FLOOR: return each_lane(floorf, a);
        case LOG: return each_lane(logf, a);
        default: return a;
    }
}

static void map(const void *args, const step *step, int task) {
    const map_args *op = args;
    FOR_TASK_ROWS(row) {
        for (int i = 0; i < op->out.width; i += LANES) {
            vec y = apply(op->function, operand(op->a, row, i), operand(op->b, row, i), operand(op->c, row, i));
            store_some(row_of(op->out, row) + i, y, op->out.width - i);
        }
    }
}

typedef struct {
    rows_view index, out;
    const char *table;
    const float *scales;   // [entries][blocks], for a quantised table
    const uint8_t *zeros;  // likewise
    int64_t entry_stride, column_stride;  // in bytes; a head's weight serves as a table where it lies
    int32_t entries, format;
} gather_args;

static void widen(const char *from, number_format format, int width, float *out) {
    if (format == F32) {
        memcpy(out, from, width * sizeof *out);
        return;
    }
    for (int i = 0; i < width; i += LANES) {
        hvec halves = {0};
        if (width - i >= LANES)
            halves = load_halves(from + 2 * i);
        else
            memcpy(&halves, from + 2 * i, 2 * (width - i));
        store_some(out + i, format == F16 ? from_f16(halves) : from_bf16(halves), width - i);
    }
}

static void widen_entry(const gather_args *op, int64_t entry, int width, float *out) {
    const char *from = op->table + entry * op->entry_stride;
    const int run = op->column_stride == format_bytes(op->format) ? width : 1;
    for (int i = 0; i < width; i += run) widen(from + i * op->column_stride, op->format, run, out + i);
}

static void widen_blocks(const gather_args *op, size_t entry, int width, float *out) {
    const size_t first = entry * ceil_div(width, BLOCK) * BLOCK;
    const uint8_t *codes = (const uint8_t *)op->table;
    for (size_t i = first; i < first + width; i++) {
        const int code = op->format == Q8 ? codes[i] : codes[i / 2] >> i % 2 * 4 & 15;
        *out++ = (code - op->zeros[i / BLOCK]) * op->scales[i / BLOCK];
    }
}

static void gather(const void *args, const step *step, int task) {
    const gather_args *op = args;
    const int width = op->out.width / op->index.width;
    FOR_TASK_ROWS(row) {
        for (int n = 0; n < op->index.width; n++) {
            double index = row_of(op->index, row)[n];
            float *out = row_of(op->out, row) + n * width;
            if (index < 0) index += op->entries;
            if (!(index >= 0 && index < op->entries))
                for (int i = 0; i < width; i++) out[i] = NAN;
            else if (is_quantized(op->format))
                widen_blocks(op, index, width, out);
            else
                widen_entry(op, index, width, out);
        }
    }
}

typedef struct {
    rows_view x, out;
} cumsum_args;

static void cumsum(const void *args, const step *step, int task) {
    const cumsum_args *op = args;
    float total = 0;
    for (int row = 0; row < step->rows; row++) {
        if (segment_of(step, row)->first_row == row) total = 0;
        total += *row_of(op->x, row);
        *row_of(op->out, row) = total;
    }
}

EXPORT const kernel gr_normalize = {count_row_runs, normalize};
EXPORT const kernel gr_norm_scale = {count_row_runs, norm_scale};
EXPORT const kernel gr_rotate = {count_row_runs, rotate};
EXPORT const kernel gr_select = {count_row_runs, select_columns};
EXPORT const kernel gr_map = {count_row_runs, map};
EXPORT const kernel gr_gather = {count_row_runs, gather};
EXPORT const kernel gr_cumsum = {one_task, cumsum};
