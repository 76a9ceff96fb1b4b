// Linear on tensor cores.
//
// Grid (row groups x line groups), rows fastest: blocks that read the same weights run together.
#include "gemm.cuh"

KERNEL(WARPS * WARP, 1) gemm(Step step, Linear op, int row_groups) {
    const int first_row = blockIdx.x % row_groups * TILE_ROWS;
    if (first_row >= step.rows) return;
    multiply_tile(op, step.rows - first_row, blockIdx.x / row_groups * TILE_PAIRS,
                  [&](int down) { return Place{first_row + down}; });
}
