// Normalize. Grid (rows, runs of norm.size columns); a warp takes one run.
#include "common.cuh"

KERNEL(WARP) normalize(Step step, View x, Norm norm, View out) {
    const int row = blockIdx.x, first = blockIdx.y * norm.size;
    if (is_idle(step, row)) return;
    const float *run = row_of(x, row) + first;
    float squares = 0;
    for (int i = threadIdx.x; i < norm.size; i += WARP) squares += run[i] * run[i];
    const float scale = rsqrtf(lane_sum(squares) / norm.size + norm.epsilon);
    for (int i = threadIdx.x; i < norm.size; i += WARP) row_of(out, row)[first + i] = run[i] * scale * norm.weight[i];
}
