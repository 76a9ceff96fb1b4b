// Linear, as two kernels. The first normalises the rows and lays them out as tiles; the second
// multiplies every tile by a few panels, so that each weight is read from memory once a step.
#include "linear.h"

#include "vector_math.h"

enum { TASKS_PER_THREAD = 4 };

typedef struct {
    rows_view x, out, residual;  // residual.data may be null
    row_norm norm;
    const char *panels;  // when gated, each has PANEL / 2 gate columns, then their up columns
    const float *bias;   // may be null
    char *staged;        // room for the rows and the width, both rounded up to whole tiles
    int32_t format, gated, activation;
} linear_args;

static int panel_outputs(const linear_args *op) { return op->gated ? PANEL / 2 : PANEL; }
static int panel_count(const linear_args *op) { return ceil_div(op->out.width, panel_outputs(op)); }

static char *staged_tile(const linear_args *op, int first_row) {
    return op->staged + first_row / TILE_ROWS * staged_tile_bytes(op->x.width);
}

static int count_tiles(const void *args, const step *step) { return ceil_div(step->rows, TILE_ROWS); }

static void stage_tile(const void *args, const step *step, int task) {
    const linear_args *op = args;
    const int first = task * TILE_ROWS;
    for (int r = 0; r < min(TILE_ROWS, step->rows - first); r++)
        stage_row(op->format, row_of(op->x, first + r), op->x.width, &op->norm, staged_tile(op, first), r);
}

static void finish_tile(const linear_args *op, const tile *products, int first_row, int rows, int panel) {
    const int first_column = panel * panel_outputs(op);
    const int columns = min(panel_outputs(op), op->out.width - first_column);
    for (int r = 0; r < rows; r++) {
        for (int i = 0; i < columns; i += LANES) {
            const int column = first_column + i, left = columns - i;
            vec y = load(&products->at[r][i]);
            if (op->bias) y += load_some(op->bias + column, left);
            y = activate(op->activation, y);
            if (op->gated) y *= load(&products->at[r][PANEL / 2 + i]);
            if (op->residual.data) y += load_some(row_of(op->residual, first_row + r) + column, left);
            store_some(row_of(op->out, first_row + r) + column, y, left);
        }
    }
}

static int count_panel_runs(const void *args, const step *step) {
    return min(panel_count(args), TASKS_PER_THREAD * step->threads);
}

// Runs taper: long ones keep the memory streaming, and short last ones let the threads end together.
static int first_panel(const linear_args *op, const step *step, int task) {
    const int64_t tasks = count_panel_runs(op, step), spare = panel_count(op) - tasks, left = tasks - task;
    return task + spare - spare * left * left / (tasks * tasks);
}

static void multiply_panels(const void *args, const step *step, int task) {
    const linear_args *op = args;
    const int end = first_panel(op, step, task + 1);
    for (int panel = first_panel(op, step, task); panel < end; panel++) {
        const char *weights = op->panels + panel * panel_bytes(op->format, op->x.width);
        for (int row = 0; row < step->rows; row += TILE_ROWS) {
            const int rows = min(TILE_ROWS, step->rows - row);
            tile products;
            multiply_panel(op->format, rows, staged_tile(op, row), weights, op->x.width, &products);
            finish_tile(op, &products, row, rows, panel);
        }
    }
}

EXPORT const int gr_tile_rows = TILE_ROWS;
EXPORT const kernel gr_stage_rows = {count_tiles, stage_tile};
EXPORT const kernel gr_linear = {count_panel_runs, multiply_panels};
