// Softmax, of a router's few scores. Grid (rows); a warp takes one.
#include "common.cuh"

KERNEL(WARP) softmax(Step step, View x, View out) {
    const int row = blockIdx.x;
    if (is_idle(step, row)) return;
    const float *scores = row_of(x, row);
    float top = minus_infinity(), mass = 0;
    UNROLLED_BY(8) for (int i = threadIdx.x; i < x.width; i += WARP) top = fmaxf(top, scores[i]);
    top = lane_max(top);
    for (int i = threadIdx.x; i < x.width; i += WARP) mass += expf(scores[i] - top);
    mass = lane_sum(mass);
    for (int i = threadIdx.x; i < x.width; i += WARP) row_of(out, row)[i] = expf(scores[i] - top) / mass;
}
