// For kernels that treat each row by itself: a task is a run of rows.
#pragma once

#include "vector_math.h"

enum { TASK_ROWS = 16 };

#define FOR_TASK_ROWS(row) for (int row = task * TASK_ROWS; row < min((task + 1) * TASK_ROWS, step->rows); row++)

static inline int count_row_runs(const void *args, const step *step) { return ceil_div(step->rows, TASK_ROWS); }
