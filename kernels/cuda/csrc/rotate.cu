// Rotate. Grid (rows, head groups); a warp takes one head.
#include "head.cuh"

constexpr int WARPS = 4;

KERNEL(WARPS * WARP) rotate(Step step, View x, Norm norm, Rotary rotary, View out) {
    const int row = blockIdx.x, first = (blockIdx.y * WARPS + threadIdx.x / WARP) * HEAD;
    if (is_idle(step, row) || first >= x.width) return;
    store_head<HEAD>(row_of(out, row) + first, rotated(row_of(x, row) + first, norm, rotary, row));
}
