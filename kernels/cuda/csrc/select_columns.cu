// Select. Grid (column groups, rows).
#include "common.cuh"

KERNEL(256) select_columns(Step step, View x, const int *columns, View out) {
    const int column = blockIdx.x * blockDim.x + threadIdx.x, row = blockIdx.y;
    if (column < out.width && !is_idle(step, row)) row_of(out, row)[column] = row_of(x, row)[columns[column]];
}
