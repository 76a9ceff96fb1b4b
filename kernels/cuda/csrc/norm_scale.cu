// NormScale. Grid (rows, runs of norm.size columns), with a warp for each.
#include "norm.cuh"

KERNEL(32) norm_scale(Step step, View x, Norm norm, View out) {
    const int row = blockIdx.x, run = blockIdx.y;
    if (is_idle(step, row)) return;
    const Moments moments = moments_of(row_of(x, row) + run * norm.size, norm);
    if (threadIdx.x == 0) row_of(out, row)[run] = moments.scale;
}
