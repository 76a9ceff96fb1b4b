// What linear.c and amx_linear.c share: the arguments of Linear, and all that follows a product.
#pragma once

#include "low_rank.h"
#include "vector_math.h"

typedef struct {
    rows_view x, out, residual;  // residual.data may be null
    row_norm norm;
    const char *panels;  // when gated, each has PANEL / 2 gate columns, then their up columns
    const float *bias;   // may be null; when gated, the gate's and then the up's
    char *staged;        // room for the rows and the width, both rounded up to whole tiles
    int32_t format, gated, activation;
    low_rank adapters;
} linear_args;

static inline int panel_outputs(const linear_args *op) { return op->gated ? PANEL / 2 : PANEL; }
static inline int panel_count(const linear_args *op) { return ceil_div(op->out.width, panel_outputs(op)); }

// Runs taper: long ones keep the memory streaming, and short last ones let the threads end together.
static inline int first_panel(const linear_args *op, int runs, int run) {
    const int64_t spare = panel_count(op) - runs, left = runs - run;
    return run + spare - spare * left * left / ((int64_t)runs * runs);
}

#define FOR_EACH_VECTOR _Pragma("GCC unroll 8") for (int v = 0, i = 0; v < PANEL_VECTORS && i < columns; v++, i += LANES)

// `columns` is a constant for all but a last, ragged panel. A row's vectors take each step together, to hide its latency.
INLINE void finish_columns(const linear_args *op, const tile *products, int first_row, int rows, int first_column,
                           int columns) {
    const linear_args own = *op;  // the compiler cannot tell that the stores leave it alone
    const float *bias = own.bias ? own.bias + first_column : NULL;
    for (int r = 0, row = first_row; r < rows; r++, row++) {
        vec y[PANEL_VECTORS] = {0};
        FOR_EACH_VECTOR y[v] = load(&products->at[r][i]);
        if (bias) FOR_EACH_VECTOR y[v] += load_some(bias + i, columns - i);
        if (own.activation == ACTIVATE_SILU)
            FOR_EACH_VECTOR y[v] = silu(y[v]);
        else if (own.activation == ACTIVATE_GELU_TANH)
            FOR_EACH_VECTOR y[v] = gelu_tanh(y[v]);
        else if (own.activation)
            FOR_EACH_VECTOR y[v] = activate(own.activation, y[v]);
        if (own.gated && columns <= PANEL / 2) {
            FOR_EACH_VECTOR {
                const vec up = load(&products->at[r][PANEL / 2 + i % (PANEL / 2)]);
                y[v] *= bias ? up + load_some(bias + own.out.width + i, columns - i) : up;
            }
        }
        if (own.residual.data) FOR_EACH_VECTOR y[v] += load_some(row_of(own.residual, row) + first_column + i, columns - i);
        FOR_EACH_VECTOR store_some(row_of(own.out, row) + first_column + i, y[v], columns - i);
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
static inline void prefetch_results(const linear_args *op, int first_row, int rows, int panel) {
    for (int row = first_row; row < first_row + rows; row++) {
        for (int i = 0; i < panel_outputs(op); i += CACHE_LINE / sizeof(float)) {
            const int column = panel * panel_outputs(op) + i;
            __builtin_prefetch(row_of(op->out, row) + column, 1);
            if (op->residual.data) __builtin_prefetch(row_of(op->residual, row) + column);
        }
    }
}
