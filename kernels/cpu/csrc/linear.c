// Linear, as two kernels. The first normalises the rows and lays them out as tiles; the second
// multiplies every tile by a few panels, so that each weight is read from memory once a step.
#include "linear.h"

#include "vector_math.h"

enum {
    STREAMS = 4,               // some cores fetch more from several places than from one, and some less
    CACHED_BYTES = 192 << 10,  // of panels, to stay in any second-level cache
};

typedef struct {
    rows_view x, out, residual;  // residual.data may be null
    row_norm norm;
    const char *panels;  // when gated, each has PANEL / 2 gate columns, then their up columns
    rows_view bias;      // its data may be null; when gated, the gate's and then the up's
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

// `columns` is a constant for all but a last, ragged panel.
INLINE void finish_columns(const linear_args *op, const tile *products, int first_row, int rows, int first_column,
                           int columns) {
    const linear_args own = *op;  // the compiler cannot tell that the stores leave it alone
    for (int r = 0; r < rows; r++) {
        _Pragma("GCC unroll 2") for (int i = 0; i < columns; i += LANES) {
            const int column = first_column + i, left = columns - i;
            vec y = load(&products->at[r][i]);
            if (own.bias.data) y += load_some(row_of(own.bias, first_row + r) + column, left);
            if (own.activation) y = activate(own.activation, y);
            if (own.gated) {
                vec up = load(&products->at[r][PANEL / 2 + i % (PANEL / 2)]);
                y *= own.bias.data ? up + load_some(row_of(own.bias, first_row + r) + own.out.width + column, left) : up;
            }
            if (own.residual.data) y += load_some(row_of(own.residual, first_row + r) + column, left);
            store_some(row_of(own.out, first_row + r) + column, y, left);
        }
    }
}

static void finish_tile(const linear_args *op, const tile *products, int first_row, int rows, int panel) {
    const int first_column = panel * panel_outputs(op);
    const int columns = min(panel_outputs(op), op->out.width - first_column);
    if (columns == PANEL)
        finish_columns(op, products, first_row, rows, first_column, PANEL);
    else if (columns == PANEL / 2)
        finish_columns(op, products, first_row, rows, first_column, PANEL / 2);
    else
        finish_columns(op, products, first_row, rows, first_column, columns);
}

// So that the lines which finish_tile needs arrive while the product is computed.
static void prefetch_results(const linear_args *op, int first_row, int rows, int panel) {
    for (int row = first_row; row < first_row + rows; row++) {
        for (int i = 0; i < panel_outputs(op); i += CACHE_LINE / sizeof(float)) {
            const int column = panel * panel_outputs(op) + i;
            __builtin_prefetch(row_of(op->out, row) + column, 1);
            if (op->residual.data) __builtin_prefetch(row_of(op->residual, row) + column);
        }
    }
}

static int count_panel_runs(const void *args, const step *step) {
    return min(panel_count(args), (waits_for_memory(step) ? 2 : 6) * step->threads);
}

// Runs taper: long ones keep the memory streaming, and short last ones let the threads end together.
static int first_panel(const linear_args *op, const step *step, int task) {
    const int64_t tasks = count_panel_runs(op, step), spare = panel_count(op) - tasks, left = tasks - task;
    return task + spare - spare * left * left / (tasks * tasks);
}

static const char *panel_at(const linear_args *op, int panel) {
    return op->panels + panel * panel_bytes(op->format, op->x.width);
}

// Cuts the run into STREAMS parts, and takes a block from each in turn.
static void stream_panels(const linear_args *op, int rows, int ahead, int first, int end) {
    const int part = ceil_div(end - first, STREAMS), blocks = ceil_div(op->x.width, BLOCK);
    for (int lead = first; lead < first + part; lead++) {
        const int streams = ceil_div(end - lead, part);
        tile products[STREAMS];
        for (int block = 0; block < blocks; block++)
            for (int s = 0; s < streams; s++)
                multiply_blocks(op->format, rows, op->staged, panel_at(op, lead + s * part), block, 1, ahead, &products[s]);
        for (int s = 0; s < streams; s++) {
            if (op->format == I16) scale_sums(rows, (const float *)op->staged, (const float *)panel_at(op, lead + s * part), &products[s]);
            finish_tile(op, &products[s], 0, rows, lead + s * part);
        }
    }
}

// Takes all the tiles past a few panels, which stay in the cache, and then past the next few.
static void sweep_panels(const linear_args *op, int rows, int ahead, int first, int end) {
    const int cached = max(1, CACHED_BYTES / panel_bytes(op->format, op->x.width));
    for (; first < end; first += cached) {
        for (int row = 0; row < rows; row += TILE_ROWS) {
            for (int panel = first; panel < min(first + cached, end); panel++) {
                const int height = min(TILE_ROWS, rows - row);
                tile products;
                prefetch_results(op, row, height, panel);
                multiply_panel(op->format, height, staged_tile(op, row), panel_at(op, panel), op->x.width, ahead, &products);
                finish_tile(op, &products, row, height, panel);
            }
        }
    }
}

static void multiply_panels(const void *args, const step *step, int task) {
    const int first = first_panel(args, step, task), end = first_panel(args, step, task + 1);
    (step->in_streams ? stream_panels : sweep_panels)(args, step->rows, bytes_ahead(step), first, end);
}

EXPORT const int gr_tile_rows = TILE_ROWS;
EXPORT const kernel gr_stage_rows = {count_tiles, stage_tile};
EXPORT const kernel gr_linear = {count_panel_runs, multiply_panels};
