// Linear in float32 arithmetic. Grid (pair groups, row groups).
#include "gemv.cuh"

KERNEL(MAX_WARPS * WARP, RESIDENT_BLOCKS) gemv(Step step, Linear op) {
    if (const int first_row = blockIdx.y * ROWS; first_row < step.rows) multiply_rows(op, first_row, step.rows);
}
