// Select. Grid (rows, column groups).
#include "common.cuh"

KERNEL(256) select_columns(Step step, View x, const int *columns, View out) {
    const int column = blockIdx.y * blockDim.x + threadIdx.x, row = blockIdx.x;
    if (column < out.width && !is_idle(step, row)) row_of(out, row)[column] = row_of(x, row)[columns[column]];
}
