// Rotate. Grid (rows, head groups); a warp takes one head.
#include "head.cuh"

constexpr int WARPS = 4;

KERNEL(WARPS * WARP) rotate(Step step, View x, View cos, View sin, int interleaved, Norm norm, View out) {
    const int row = blockIdx.x, first = (blockIdx.y * WARPS + threadIdx.x / WARP) * HEAD;
    if (is_idle(step, row) || first >= x.width) return;
    const Rotary angles = {row_of(cos, row), row_of(sin, row), cos.width, interleaved};
    store_head<HEAD>(row_of(out, row) + first, rotated(row_of(x, row) + first, norm, angles));
}
